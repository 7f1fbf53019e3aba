"""The line that explains a wait for the compiler."""

import io
import sys
import time
import warnings

import jax
import numpy as np
import pytest

from jaxreg.core.precision import with_x64
from jaxreg.core.results import Result, warn_unless_ok
from jaxreg.core.status import Status
from jaxreg.runtime import compilation_notice
from jaxreg.runtime.compilation_notice import MESSAGE, NOTEBOOK_CODES, TERMINAL_CODES


class Terminal(io.StringIO):
    def isatty(self):
        return True


class NotebookStream(io.StringIO):
    __module__ = "ipykernel.iostream"


def make_slowly_compiling_function(stream, timeout):
    """Its tracing lasts until `stream` shows the notice, or for `timeout` seconds."""

    @jax.jit
    def increment(x):
        deadline = time.monotonic() + timeout
        while MESSAGE not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        return x + 1

    return increment


@pytest.fixture(autouse=True)
def shorten_delay(monkeypatch):
    monkeypatch.setattr(compilation_notice, "DISPLAY_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(compilation_notice, "MAX_GAP_SECONDS", 60)
    monkeypatch.setenv("TERM", "xterm")


@pytest.mark.parametrize(
    ("stream_type", "codes"), [(Terminal, TERMINAL_CODES), (NotebookStream, NOTEBOOK_CODES)]
)
def test_notice_is_shown_once_and_erased(stream_type, codes, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := stream_type())
    call = with_x64(make_slowly_compiling_function(stream, timeout=30))
    for _ in range(2):
        assert call(1) == 2
        assert stream.getvalue() == codes.show + codes.erase


def test_notice_is_erased_before_a_warning(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Terminal())
    monkeypatch.setattr(warnings, "warn", lambda *_, **__: stream.write("warning"))

    @with_x64
    def fit_and_warn():
        make_slowly_compiling_function(stream, timeout=30)(1)
        warn_unless_ok(Result(status=np.int32(Status.MAX_STEPS)))

    fit_and_warn()
    assert stream.getvalue() == TERMINAL_CODES.show + TERMINAL_CODES.erase + "warning"


@pytest.mark.parametrize(
    ("stream_type", "wrap", "delay"),
    [(io.StringIO, with_x64, 0.01), (Terminal, lambda f: f, 0.01), (Terminal, with_x64, 60)],
    ids=["redirected", "the caller's own program", "short"],
)
def test_notice_is_not_shown(stream_type, wrap, delay, monkeypatch):
    monkeypatch.setattr(compilation_notice, "DISPLAY_DELAY_SECONDS", delay)
    monkeypatch.setattr(sys, "stderr", stream := stream_type())
    assert wrap(make_slowly_compiling_function(stream, timeout=0.2))(1) == 2
    assert stream.getvalue() == ""
