"""Eager, jit, vmap, threaded and streamed fits agree with each other and with NumPy.

tests/devices/sharded.py checks sharded fits on the same data.
"""

from collections import Counter
from functools import partial, reduce

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings

import jaxreg
from jaxreg.linear import chunks, gram, streaming
from jaxreg.runtime import block_loops, block_sizes, executors
from tests.properties.designs import (
    SHAPES,
    assert_results_close,
    draw_dataset,
    get_results,
    solve_by_pseudoinverse,
)
from tests.support import add_intercept_column, index_batch

OLS_FIELDS = ("params", "stderr", "sigma", "r2", "df_resid", "rank", "n_rows", "status")
BATCH_SIZE = gram.MIN_SHARED_BATCH_SIZE


@pytest.fixture(autouse=True)
def run_on_cpu(x64):
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def call_counts(monkeypatch):
    """The number of calls of the function that identifies each execution mode."""
    counter = Counter()

    def count_calls(module, name):
        function = getattr(module, name)

        def call(*args, **kwargs):
            counter[name] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(module, name, call)

    count_calls(executors, "map_tasks")
    count_calls(gram, "_sum_for_batched_weights")
    count_calls(block_loops, "chunked_vmap")
    count_calls(streaming, "_merge_statistics")
    return counter


def run_in_threads(fit, *args):
    """Lower the size thresholds, so that the data takes several blocks on the thread pool."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block_sizes, "MAX_SMALL_ELEMENTS", 16)
        patch.setattr(block_sizes, "get_block_rows", lambda *_: 4)
        return fit(*args)


def run_in_batch(fit, data, axes):
    stacked = (
        a if axis is None else np.stack([a] * BATCH_SIZE)
        for a, axis in zip(data, axes, strict=True)
    )
    return index_batch(fit(*stacked), BATCH_SIZE - 1)


def fit_ols(X, y, weights, ridge):
    return get_results(jaxreg.ols(X, y, weights=weights, ridge=ridge), OLS_FIELDS)


@pytest.mark.parametrize("shape", SHAPES)
def test_ols_execution_modes_agree(shape, call_counts, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 0)
    axes = (None, None, 0, None) if shape == "tall" else (0, 0, 0, 0)
    jitted = jax.jit(fit_ols)
    batched = jax.jit(jax.vmap(fit_ols, axes))

    @given(draw_dataset(shape))
    def check_dataset(data):
        eager = fit_ols(*data)
        assert_results_close(eager["params"], solve_by_pseudoinverse(*data))
        assert_results_close(jitted(*data), eager)
        assert_results_close(run_in_batch(batched, data, axes), eager)
        assert_results_close(run_in_threads(fit_ols, *data), eager)
        batches = zip(*(np.array_split(a, 3) for a in data[:3]), strict=True)
        states = [jaxreg.OlsState.of([batch]) for batch in batches]
        streamed = reduce(jaxreg.OlsState.merge, states).fit(ridge=data.ridge)
        assert_results_close(get_results(streamed, OLS_FIELDS), eager)
        path = jaxreg.ridge_path(data.X, data.y, weights=data.weights, ridges=[data.ridge])
        assert_results_close(path.params[0], eager["params"])

    check_dataset()
    assert (
        call_counts["map_tasks"]
        and call_counts["_merge_statistics"]
        and call_counts["chunked_vmap"]
    )
    assert bool(call_counts["_sum_for_batched_weights"]) == (shape == "tall")


@pytest.mark.parametrize("cov", ["hc3", "cluster", "hac"])
def test_sandwich_execution_modes_agree(cov, call_counts):
    groups = np.arange(SHAPES["tall"][0]) % 9
    options = {"cluster": {"groups": groups}, "hac": {"lags": 5}}.get(cov, {})

    def compute_stderr(X, y, weights, ridge):
        return jaxreg.ols(X, y, weights=weights, cov=cov, **options).stderr

    @given(draw_dataset("tall", ("none", "zero weights")))
    def check_dataset(data):
        is_kept = data.weights > 0
        model = sm.WLS(
            data.y[is_kept, 1], add_intercept_column(data.X[is_kept]), data.weights[is_kept]
        )
        keywords = {"cluster": {"groups": groups[is_kept]}, "hac": {"maxlags": 5}}.get(cov)
        expected = model.fit(cov_type=cov, cov_kwds=keywords).bse
        assert_results_close(compute_stderr(*data)[1], expected)
        assert_results_close(run_in_threads(compute_stderr, *data)[1], expected)

    check_dataset()
    assert call_counts["map_tasks"]


def fit_mle(likelihood, X, y, weights, _ridge):
    fit = jaxreg.mle(X, y[:, 0] ** 2, weights=weights, likelihood=likelihood, cov="sandwich")
    return get_results(fit, ("params", "stderr", "loglik", "rank", "n_rows", "status"))


@pytest.mark.parametrize(
    ("likelihood", "family"),
    [("gaussian", sm.families.Gaussian()), ("poisson", sm.families.Poisson())],
)
def test_mle_execution_modes_agree(likelihood, family, call_counts):
    fit = partial(fit_mle, likelihood)
    axes = (0, 0, 0, None)
    batched = jax.jit(jax.vmap(fit, axes))

    @settings(max_examples=20)
    @given(draw_dataset("tall"))
    def check_dataset(data):
        eager = fit(*data)
        is_kept = data.weights > 0
        model = sm.GLM(
            data.y[is_kept, 0] ** 2,
            add_intercept_column(data.X[is_kept]),
            family,
            var_weights=data.weights[is_kept],
        )
        linear_predictor = add_intercept_column(data.X) @ model.fit(tol=1e-13).params
        expected = solve_by_pseudoinverse(data.X, linear_predictor[:, None], data.weights, 0)[0]
        assert_results_close(eager["params"], expected, 1e-6)
        assert_results_close(run_in_batch(batched, data, axes), eager, 1e-6)
        assert_results_close(run_in_threads(fit, *data), eager, 1e-6)

    check_dataset()
    assert call_counts["map_tasks"] and call_counts["chunked_vmap"]
