"""Large arrays are read in place and by several threads, whatever their layout."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxreg
from jaxreg.runtime.placement import make_row_blocks
from jaxreg.runtime.xla_compat import is_vmap_tracer
from tests.support import add_intercept_column, assert_allclose, make_regression_data, make_weights

N, P = 70_001, 9


def copy_with_offset(X, elements):
    memory = np.empty(X.size + elements)
    memory[elements:] = X.ravel()
    return memory[elements:].reshape(X.shape)


LAYOUTS = {
    "column-major": np.asfortranarray,
    "column-major, sliced": lambda X: np.asfortranarray(np.vstack([X, X + np.nan]))[:N],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "sliced": lambda X: np.hstack([X, X[:, :2] + np.nan])[:, :P],
    **{f"offset {i}": lambda X, i=i: copy_with_offset(X, i) for i in (0, 1, 6, 7)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_fit(layout):
    (X, y), w = make_regression_data(N, P), make_weights(N)
    best = np.linalg.lstsq(add_intercept_column(X) * w[:, None] ** 0.5, y * w**0.5)[0]
    fit = jaxreg.ols(LAYOUTS[layout](X), y, weights=w)
    assert_allclose(fit.params, best, 1e-10)
    assert_allclose(fit.predict(LAYOUTS[layout](X)), add_intercept_column(X) @ best, atol=1e-10)


@pytest.mark.parametrize("row", [0, 40_000, N - 1])
def test_nan_is_located_in_any_block(row):
    X, y = make_regression_data(N, P)
    X[row, 4] = np.nan
    with pytest.raises(ValueError, match=f"row {row}, column 4"):
        jaxreg.ols(X, y, weights=make_weights(N))


def test_later_writes_do_not_reach_the_result():
    X, y = make_regression_data(N, P)
    fit = jaxreg.ols(X, y, weights=make_weights(N))
    predicted, expected = fit.predict(X), add_intercept_column(X) @ fit.params
    X[:] = 0
    assert_allclose(predicted, expected, atol=1e-10)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["alone", "inside jit"])
def test_vmap_over_a_large_numpy_batch_returns_each_fit_and_derivative(transform, x64):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(600, 500, 2)), rng.normal(size=(600, 500))

    def compute_slope(X, y, ridge):
        return jaxreg.ols(X, y, ridge=ridge, intercept=False).coef[0]

    fits = jax.vmap(jax.value_and_grad(compute_slope, 2), (0, 0, None))
    actual, derivative = transform(lambda ridge: fits(X, y, ridge))(3.0)
    inverse = np.linalg.inv(X.mT @ X + 3 * np.eye(2))
    best = inverse @ X.mT @ y[..., None]
    assert_allclose(actual, best[:, 0, 0], atol=1e-12)
    assert_allclose(derivative, -(inverse @ best)[:, 0, 0], atol=1e-14)


def test_large_input_with_a_single_block_of_rows_is_interpolated():
    X, y = make_regression_data(150, 3600)
    assert_allclose(jaxreg.ols(X, y).predict(X), y, atol=1e-8)


def test_concurrent_callers_each_get_their_own_result():
    X, y = make_regression_data()
    expected = add_intercept_column(X) @ np.linalg.lstsq(add_intercept_column(X), y)[0]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda k: jaxreg.ols(X, k * y).predict(X), range(1, 200)))
    assert_allclose(actual, np.outer(range(1, 200), expected), atol=1e-9)


def test_large_array_with_negative_strides_is_copied():
    X, y = (a[::-2] for a in make_regression_data(600_000, 1))
    assert_allclose(jaxreg.ols(X, y).params, np.linalg.lstsq(add_intercept_column(X), y)[0], 1e-10)


def sum_offsets(block):
    return block.weights @ block.columns["offset"]


@pytest.mark.parametrize("row_count", [100, N])
def test_named_column_reaches_each_block(row_count, x64):
    (X, y), weights = make_regression_data(row_count, P), make_weights(row_count)
    rows = make_row_blocks(X, None, weights=weights, offset=y)
    assert_allclose(rows.sum_blocks(sum_offsets), weights @ y)


def test_vmap_tracer_is_recognized():
    results = []
    for transform in (jax.vmap, jax.jit):
        transform(lambda x: results.append(is_vmap_tracer(x)) or x)(np.ones(2))
    assert results == [True, False]
