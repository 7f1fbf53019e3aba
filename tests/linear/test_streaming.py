"""`ols_stream` and `OlsState` give the fit of all the rows, for any partition into batches."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxreg
from jaxreg.linear import chunks
from tests.support import add_intercept_column, assert_allclose, make_regression_data, make_weights


@pytest.fixture(autouse=True, scope="module")
def use_short_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_ELEMENTS", 1)
        yield


def split_into_batches(boundaries, *arrays):
    return zip(*(np.split(a, sorted(boundaries)) for a in arrays), strict=True)


@given(st.lists(st.integers(0, 100), max_size=8))
def test_stream_equals_ols_for_any_batch_sizes(boundaries):
    X, y = make_regression_data()
    weights = make_weights()
    weights[20:70] = 0
    X[30] = np.nan
    actual = jaxreg.ols_stream(split_into_batches(boundaries, X, y, weights))
    expected = jaxreg.ols(X, y, weights=weights)
    for name in ("params", "stderr", "r2", "loglik", "n_rows", "df_resid"):
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-12)


@pytest.mark.parametrize("intercept", [True, False])
def test_merged_states_equal_ols(intercept):
    X, y = make_regression_data()
    X[50:] = 1e4 + 100 * X[50:]
    first, second = (
        jaxreg.OlsState.of([batch], intercept=intercept) for batch in split_into_batches([50], X, y)
    )
    expected = jaxreg.ols(X, y, ridge=2.0, intercept=intercept)
    assert_allclose(
        second.merge(first).fit(ridge=2.0).predict_interval(X), expected.predict_interval(X)
    )


def test_stream_is_as_accurate_as_householder_qr():
    x = np.arange(1000.0, 3000)
    X = np.column_stack([x, x**2, x**3])
    y = 1 + X.sum(1)  # exact in float64
    q, r = np.linalg.qr(add_intercept_column(X))
    error = np.abs(jaxreg.ols_stream([(X, y)]).params - 1).max()
    assert error < 3 * np.abs(np.linalg.solve(r, q.T @ y) - 1).max()


def test_stream_finds_rank_when_columns_are_constant_within_batches():
    X = np.repeat(np.eye(3), 64, 0)
    y = X @ [1.0, 2, 6] + np.tile([-1, 1], 96)
    fit = jaxreg.ols_stream(split_into_batches([64, 128], X, y))
    assert fit.rank == 3 and np.isnan(fit.stderr).all()
    assert_allclose(fit.predict(np.eye(3)), [1, 2, 6])


def test_stream_accepts_reused_buffers_and_reordered_columns():
    X, y = make_regression_data()

    def generate_batches():
        buffer = np.empty((10, 3))
        for i, (batch, target) in enumerate(split_into_batches(range(10, 100, 10), X, y)):
            buffer[:] = batch
            yield (
                pd.DataFrame(buffer, columns=[*"abc"], copy=False)[[*("cab" if i else "abc")]],
                target,
            )

    fit = jaxreg.ols_stream(generate_batches())
    assert_allclose(fit.params, jaxreg.ols(X, y).params)
    assert fit.feature_names == ("a", "b", "c")


def test_stream_errors_name_the_shape_and_global_row_index():
    X, y = make_regression_data()
    with pytest.raises(
        ValueError, match=r"expected .*X.shape\[1\]=3, y.shape\[1\]=1; got .*X.shape\[1\]=2"
    ):
        jaxreg.ols_stream([(X, y), (X[:, :2], y)])
    with pytest.raises(ValueError, match="no rows"):
        jaxreg.ols_stream([])
    X[77, 1] = np.inf
    with pytest.raises(ValueError, match="row 77, column 1"):
        jaxreg.ols_stream(split_into_batches([10, 50], X, y))
