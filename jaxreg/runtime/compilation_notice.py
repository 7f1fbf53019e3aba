"""A transient line on a terminal or in a notebook, while a call waits for the compiler."""

import os
import sys
import threading
import time
from typing import NamedTuple, TextIO

import jax

MESSAGE = "jaxreg: compiling; later calls of a similar shape will reuse the result"
DISPLAY_DELAY_SECONDS = 1.0
POLL_INTERVAL_SECONDS = 0.1
MAX_GAP_SECONDS = 0.5  # the line persists through shorter gaps between the programs of a call
COMPILE_EVENT_PREFIX = "/jax/core/compile/"  # tracing, lowering, and XLA's compilation


class LineCodes(NamedTuple):
    """The text to write to show the line, and to erase it."""

    show: str
    erase: str


# With wrapping off, write after the cursor and then restore it, so a partial line stays intact.
TERMINAL_CODES = LineCodes(show=f"\x1b7\x1b[?7l{MESSAGE}\x1b[?7h\x1b8", erase="\x1b[K")
NOTEBOOK_CODES = LineCodes(show=f"\r{MESSAGE}\r", erase=f"\r{' ' * len(MESSAGE)}\r")


class CompilationNotice:
    """A context manager around each public call. It is reentrant and shared between threads.

    A call that compiles nothing only updates a counter.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_call_count = 0
        self._open_event_count = 0
        self._last_event_time = 0.0
        self._display: tuple[threading.Thread, threading.Event] | None = None
        # JAX records a scalar when an event starts, and a duration when it ends.
        jax.monitoring.register_scalar_listener(self._on_event_start)
        jax.monitoring.register_event_duration_secs_listener(self._on_event_end)

    def __enter__(self) -> None:
        with self._lock:
            self._active_call_count += 1

    def __exit__(self, *_exception: object) -> None:
        with self._lock:
            self._active_call_count -= 1
            if self._active_call_count or self._display is None:
                return
        self.erase_line()

    def erase_line(self) -> None:
        """Wait until the line is erased, so that other output can follow."""
        with self._lock:
            display, self._display = self._display, None
        if display is not None:
            thread, stop_event = display
            stop_event.set()
            thread.join()

    def _on_event_start(self, event: str, *_args: object, **_kwargs: object) -> None:
        if not event.startswith(COMPILE_EVENT_PREFIX):
            return
        with self._lock:
            self._open_event_count += 1
            if not self._active_call_count or self._display is not None:
                return
            if codes := _select_line_codes(sys.stderr):
                stop_event = threading.Event()
                arguments = sys.stderr, codes, stop_event
                thread = threading.Thread(target=self._display_line, args=arguments, daemon=True)
                self._display = thread, stop_event
                thread.start()

    def _on_event_end(self, event: str, *_args: object, **_kwargs: object) -> None:
        if event.startswith(COMPILE_EVENT_PREFIX):
            with self._lock:
                # An event may have started before this listener was registered.
                self._open_event_count = max(self._open_event_count - 1, 0)
                self._last_event_time = time.monotonic()

    def _is_compiling(self) -> bool:
        idle_seconds = time.monotonic() - self._last_event_time
        return self._open_event_count > 0 or idle_seconds < MAX_GAP_SECONDS

    def _display_line(self, stream: TextIO, codes: LineCodes, stop_event: threading.Event) -> None:
        is_visible = False
        is_stopped = stop_event.wait(DISPLAY_DELAY_SECONDS)
        while is_visible or not is_stopped:
            should_show = not is_stopped and self._is_compiling()
            if should_show != is_visible:
                print(codes.show if should_show else codes.erase, end="", file=stream, flush=True)
                is_visible = should_show
            is_stopped = stop_event.wait(POLL_INTERVAL_SECONDS)


def _select_line_codes(stream: TextIO | None) -> LineCodes | None:
    """None unless `stream` is interactive."""
    if type(stream).__module__.startswith("ipykernel"):
        return NOTEBOOK_CODES
    if stream is None or not hasattr(stream, "isatty") or getattr(stream, "closed", False):
        return None
    return TERMINAL_CODES if stream.isatty() and os.environ.get("TERM") != "dumb" else None


COMPILATION_NOTICE = CompilationNotice()
