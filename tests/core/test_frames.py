"""Data frames as plain arguments."""

import datetime
from functools import partial

import jax
import pandas as pd
import pytest

import jaxreg
from tests.support import assert_allclose, make_regression_data

X, Y = make_regression_data()
FRAME, SERIES = pd.DataFrame(X, columns=list("abc")), pd.Series(Y)
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "function",
    [
        jaxreg.ols,
        jaxreg.mle,
        jaxreg.compare,
        jaxreg.classification_tree,
        partial(jaxreg.regression_forest, key=KEY),
        partial(jaxreg.cross_validate, jaxreg.ols, key=KEY),
        lambda X, y: jaxreg.ols_stream([(X, y)]),
        lambda X, y: jaxreg.ols(X, Y, cov="cluster", groups=y),
        lambda X, y: jaxreg.ols(X, Y).diagnostics(X, y),
    ],
)
def test_reordered_index_raises(function):
    with pytest.raises(ValueError, match=r"index of (y|groups) .* index of X in a different order"):
        function(FRAME, SERIES.sort_values())


def test_rows_dropped_separately_raise():
    with pytest.raises(ValueError, match="different order"):
        jaxreg.ols(FRAME.drop(90), SERIES.drop(5))


def test_equal_or_unrelated_indexes_pair_by_position():
    expected = jaxreg.ols(X, Y).params
    assert_allclose(jaxreg.ols(FRAME[::-1], SERIES[::-1]).params, expected)
    assert_allclose(jaxreg.ols(FRAME.set_axis(range(1, 101)), SERIES).params, expected)


def test_pandas_na_is_a_missing_value():
    nullable = FRAME.round().astype("Int64").mask(FRAME < 0)
    expected = jaxreg.regression_tree(nullable.astype(float), Y, max_depth=3)
    assert jaxreg.regression_tree(nullable, Y, max_depth=3).to_text() == expected.to_text()


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_date_columns_raise(library):
    module = pytest.importorskip(library)
    columns = {"x": Y, "day": [datetime.date(2020, 1, 1 + i % 9) for i in range(100)]}
    frame = module.DataFrame(columns) if library == "polars" else module.table(columns)
    with pytest.raises(TypeError, match="'day' is Date"):
        jaxreg.ols(frame, Y)
