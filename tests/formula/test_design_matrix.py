"""Generated formulas and frames, against the design matrices of patsy and formulaic."""

import formulaic
import numpy as np
import pandas as pd
import patsy
import polars as pl
import pyarrow as pa
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from jaxreg.formula import columns
from jaxreg.formula.arrays import evaluate_design
from jaxreg.formula.design import list_variables
from jaxreg.formula.fitting import prepare_data

ROW_COUNT = 150
# Each inner list uses one column, so that a formula is not collinear by construction.
COMMON_FACTORS = [
    ["x", "np.log(x)", "I(x ** 2)", "center(x)", "standardize(x)", "bs(x, df=4)"],
    ["z", "np.abs(z)", "I(z / 2 + 1)", "np.maximum(z, 0)"],
    ["kind", "C(kind, Sum)", "C(kind, Treatment('bee'))", "C(kind, levels=['cat', 'ant', 'bee'])"],
    ["C(code)", "C(code, Helmert)", "C(code, Diff)", "C(code, Poly)"],
    ["size"],
]
PATSY_FACTORS = [["flag"], ["I(u > 0)", "I((u > -1) & (u < 0.5))", "np.where(u > 0, u, 0)"]]
FORMULAIC_FACTORS = [["poly(u, 2)", "scale(u)", "cr(u, df=3, constraints='center')", "{u + 1}"]]
CONVERTERS = [lambda data: data, pa.table, lambda data: convert_to_polars(data)]


def convert_to_polars(data):
    return pl.from_pandas(data.astype({"size": str})).cast({"size": pl.Enum(["small", "large"])})


def make_frame(seed):
    rng = np.random.default_rng(seed)
    sizes = ["small", "large"]
    return pd.DataFrame(
        {
            **{name: rng.normal(size=ROW_COUNT) for name in "yzu"},
            "x": rng.uniform(1, 5, ROW_COUNT),
            "kind": rng.choice(["ant", "bee", "cat"], ROW_COUNT),
            "code": rng.choice([2, 9, 10], ROW_COUNT),
            "size": pd.Categorical(rng.choice(sizes, ROW_COUNT), sizes, ordered=True),
            "flag": rng.random(ROW_COUNT) < 0.5,
        }
    )


@st.composite
def draw_formula(draw, factor_groups):
    groups = draw(st.permutations(factor_groups))[: draw(st.integers(1, 5))]
    factors = [draw(st.sampled_from(group)) for group in groups]

    def combine_factors(parts):
        if len(parts) == 1:
            return parts[0]
        split = draw(st.integers(1, len(parts) - 1))
        symbol = draw(st.sampled_from("++*:/"))
        text = f"({combine_factors(parts[:split])} {symbol} {combine_factors(parts[split:])})"
        return f"({text} ** 2)" if symbol == "+" and draw(st.booleans()) else text

    extra = draw(st.sampled_from(["", f" + {factors[-1]}", f" + {factors[0]} - {factors[0]}"]))
    return f"y ~ {combine_factors(factors)}{extra}{draw(st.sampled_from(['', '', ' - 1', ' + 0']))}"


def build_matrix(formula, table, **options):
    design, (X, _, names), *_ = prepare_data(formula, table, False, options)
    ones = np.ones((len(X), int(design.intercept)))
    return design, pd.DataFrame(np.c_[ones, X], columns=["Intercept"] * design.intercept + [*names])


@settings(max_examples=80)
@given(
    draw_formula(COMMON_FACTORS + FORMULAIC_FACTORS),
    st.integers(0, 99),
    st.sampled_from(CONVERTERS),
)
def test_design_matrix_equals_formulaic(formula, seed, convert):
    data = make_frame(seed)
    expected = formulaic.model_matrix(formula, data).rhs
    design, actual = build_matrix(formula, convert(data))
    assert list(actual.columns) == list(expected.columns)
    np.testing.assert_allclose(actual, expected.to_numpy(float), rtol=1e-10, atol=1e-12)
    subset = columns.select_columns(
        convert(data[:7]), list_variables(design.responses + design.factors)
    )
    np.testing.assert_allclose(
        evaluate_design(design, subset).X,
        actual.iloc[:7, int(design.intercept) :],
        rtol=1e-10,
        atol=1e-12,
    )


@settings(max_examples=80)
@given(
    draw_formula(COMMON_FACTORS + PATSY_FACTORS), st.integers(0, 99), st.sampled_from(CONVERTERS)
)
def test_design_matrix_spans_the_same_space_as_patsy(formula, seed, convert):
    """patsy orders terms differently, so it may reduce the coding of another factor."""
    data = make_frame(seed)
    data.loc[seed, "kind"] = None
    used_rows = data.loc[patsy.dmatrices(formula, data, return_type="dataframe")[0].index]
    expected = np.asarray(patsy.dmatrices(formula, used_rows)[1])  # `center` omits dropped rows
    assume(expected.size)
    actual = build_matrix(formula, convert(data))[1].to_numpy()
    assert actual.shape == expected.shape
    ranks = {np.linalg.matrix_rank(m) for m in (actual, expected, np.c_[actual, expected])}
    assert len(ranks) == 1


@given(
    st.sampled_from(
        [
            "scale(x)",
            "scale(x, center=False, ddof=0)",
            "scale(x, center=2)",
            "center(x) + standardize(z)",
            "poly(center(x), 3)",
            "bs(x, df=6)",
            "bs(x, df=4, degree=1, lower_bound=2, extrapolation='clip')",
            "bs(x, knots=[2, 3])",
            "cr(x, df=4, constraints='center')",
            "cc(x, df=4, constraints='center')",
        ]
    ),
    st.integers(0, 99),
)
def test_counts_equal_repeated_rows(terms, seed):
    data = make_frame(seed)
    counts = np.random.default_rng(seed).integers(0, 5, ROW_COUNT)
    expected = formulaic.model_matrix(terms, data.loc[data.index.repeat(counts)].reset_index())
    actual = build_matrix(f"y ~ {terms}", data, counts=counts)[1].to_numpy()
    np.testing.assert_allclose(
        np.repeat(actual, counts[counts > 0], axis=0), expected, rtol=1e-10, atol=1e-12
    )
