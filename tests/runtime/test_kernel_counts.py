"""Ceilings on the fused kernels that each call compiles, which set the time of a first call."""

import jax
import jax.extend
import numpy as np
import pytest

import jaxreg
from tests.support import make_regression_data

X, Y = make_regression_data(3000, 7)
CLASSES = 1.0 * (np.random.default_rng(0).random(len(Y)) < 1 / (1 + np.exp(Y.mean() - Y)))

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the counts are a CPU's")


def count_new_kernels(function):
    list_executables = jax.extend.backend.get_backend().live_executables
    existing = list_executables()
    function()
    new = [executable for executable in list_executables() if executable not in existing]
    return sum(executable.hlo_modules()[0].to_string().count(" fusion(") for executable in new)


def test_kernel_counts_stay_below_their_ceilings():
    """Each call may reuse the programs of the calls before it."""
    calls = {
        "ols": (105, lambda: jaxreg.ols(X, Y)),
        "pvalues": (28, lambda: jaxreg.ols(X, Y).pvalues),
        "predict_interval": (65, lambda: jaxreg.ols(X, Y).predict_interval(X)),
        "diagnostics": (240, lambda: jaxreg.ols(X, Y).diagnostics(X, Y)),
        "mle": (200, lambda: jaxreg.mle(X, Y)),
        "another optimizer": (65, lambda: jaxreg.mle(X, Y, optimizer="gd")),
        "logistic mle": (290, lambda: jaxreg.mle(X, CLASSES, likelihood="bernoulli")),
        "tree": (335, lambda: jaxreg.regression_tree(X, Y, max_depth=6)),
    }
    jax.clear_caches()
    counts = {name: count_new_kernels(call) for name, (_, call) in calls.items()}
    assert {name: count for name, count in counts.items() if not 0 < count <= calls[name][0]} == {}
