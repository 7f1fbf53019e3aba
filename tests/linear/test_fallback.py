"""The fallback of `ols` compiles, and reads the rows, only when a fit needs it."""

import jax
import numpy as np
import pytest

import jaxreg
from jaxreg.linear.ols import fit_ols_cholesky
from jaxreg.runtime import block_sizes, executors
from tests.support import assert_allclose, make_regression_data

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="counts a CPU's programs")


def make_collinear_data():
    X, y = make_regression_data()
    X[:, 2] = X[:, 0] - X[:, 1]
    return X, y


@pytest.fixture
def pass_names(monkeypatch):
    """Make small data use the threaded executor, and record the function of each pass."""
    names = []
    reduce_blocks = executors.ThreadedExecutor.reduce_blocks

    def record_pass(executor, reducer, *args):
        names.append(reducer.function.__name__)
        return reduce_blocks(executor, reducer, *args)

    monkeypatch.setattr(block_sizes, "MAX_SMALL_ELEMENTS", 16)
    monkeypatch.setattr(block_sizes, "get_block_rows", lambda *_: 4)
    monkeypatch.setattr(executors.ThreadedExecutor, "reduce_blocks", record_pass)
    return names


def test_small_fit_compiles_one_program(compiled):
    X, y = make_regression_data(p=6)
    jax.clear_caches()
    assert jaxreg.ols(X, y, cov="hc2").ok
    assert len(compiled) == 1


def test_threaded_fit_makes_one_pass_and_one_more_for_the_sandwich(pass_names):
    jaxreg.ols(*make_regression_data(), cov="hc1")
    assert len(pass_names) == 2


def test_threaded_fallback_repeats_no_pass(pass_names):
    assert jaxreg.ols(*make_collinear_data(), cov="hc1").rank == 3
    assert len(pass_names) == len(set(pass_names)) == 4  # Gram, column statistics, QR, sandwich


def test_fast_variant_is_singular_only_if_the_fit_needs_a_fallback(x64):
    X, y = make_regression_data()
    fit = jax.jit(fit_ols_cholesky)
    assert_allclose(fit(X, y).params, jaxreg.ols(X, y).params)
    assert fit(*make_collinear_data()).status == jaxreg.Status.SINGULAR
    assert fit(X, X @ np.arange(3.0)).status == jaxreg.Status.SINGULAR  # needs refinement
