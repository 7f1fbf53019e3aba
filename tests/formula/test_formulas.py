import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf

import jaxreg
from tests.support import assert_allclose, make_frame, make_weights


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + kind",
        "y ~ x * side",
        "y ~ kind * side + z",
        "y ~ kind:x",
        "y ~ kind + x - 1",
        "y ~ np.log(x) + I(z ** 2) + center(x)",
        "y ~ C(kind, Treatment(reference='bee')) + x",
        "y ~ C(kind, Sum) + x",
        "y ~ bs(x, df=4)",
        "np.sqrt(x) ~ y + z + I(z > 0)",
    ],
)
def test_formulas_match_statsmodels(formula):
    data = make_frame()
    new_rows = data[10:20]
    actual = jaxreg.fit(formula, data)
    expected = smf.ols(formula, data).fit()
    assert_allclose(np.sort(actual.params), np.sort(expected.params))
    assert_allclose(np.sort(actual.stderr), np.sort(expected.bse))
    assert_allclose(actual.predict(new_rows), expected.predict(new_rows))


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda f: pl.from_pandas(f).cast({"kind": pl.Categorical}),
        pa.table,
        lambda f: f.to_dict("list"),
    ],
)
def test_table_libraries_give_same_fit(convert):
    data = make_frame()
    data.loc[3, "x"] = data.loc[5, "kind"] = None
    actual = jaxreg.fit("y ~ .", convert(data))
    expected = jaxreg.fit("y ~ x + z + kind + side", data)
    assert actual.param_names == expected.param_names and actual.n_dropped == 2
    np.testing.assert_array_equal(actual.predict(convert(data)), expected.predict(data))


@pytest.mark.parametrize("convert", [lambda f: f, pl.from_pandas, pa.table])
def test_array_level_fit_records_column_names(convert):
    data = make_frame()
    X = convert(data[["x", "z"]])
    swapped = convert(data[["z", "x"]])
    for function in (jaxreg.ols, jaxreg.regression_tree):
        fit = function(X, data.y)
        assert fit.feature_names == ("x", "z")
        assert_allclose(fit.predict(swapped), fit.predict(X))


def test_column_names_allow_spaces_and_japanese():
    data = make_frame().rename(columns={"y": "価格", "x": "floor area", "z": "ｻｲｽﾞ"})
    model = jaxreg.fit("価格 ~ log(`floor area`) + I(ｻｲｽﾞ * 2)", data)
    assert_allclose(model.params, jaxreg.fit("y ~ log(x) + I(z * 2)", make_frame()).params)
    assert "floor area" in model.summary()


def test_weights_and_groups_are_aligned_with_rows():
    data = (
        make_frame().assign(w=make_weights(), g=np.arange(100) % 9).sample(frac=1, random_state=0)
    )
    data.loc[[3, 40], "x"] = np.nan
    complete_rows = data.dropna()
    expected = smf.wls("y ~ x", complete_rows, weights=complete_rows.w).fit(
        cov_type="cluster", cov_kwds={"groups": complete_rows.g}
    )
    for option_value in ("w", data.w.sort_index(), data.w.to_numpy()):
        actual = jaxreg.fit("y ~ x", data, weights=option_value, groups="g")
        assert_allclose(actual.stderr, expected.bse)
    assert "2 rows dropped" in actual.summary()


def test_predict_gives_one_value_for_each_row():
    data = make_frame()
    model = jaxreg.fit("y ~ scale(x) + kind", data)
    expected = model.predict(data)[:3]
    new_rows = data[:3][["kind", "x"]].copy()
    assert_allclose(model.predict(new_rows[:1]), expected[:1])
    assert_allclose(model.predict(new_rows.iloc[0]), expected[:1])
    new_rows.loc[0, "x"] = new_rows.loc[1, "kind"] = None
    np.testing.assert_array_equal(model.predict(new_rows), [np.nan, np.nan, expected[2]])


def test_trees_keep_missing_values_and_name_their_levels():
    data = make_frame()
    data.loc[:9, "x"] = np.nan
    model = jaxreg.fit("y ~ x + kind", data, model="tree", max_depth=3)
    assert model.n_rows == 100 and np.isfinite(model.predict(data)).all()
    assert "kind in {ant, cat}" in model.to_text() or "kind in {bee}" in model.to_text()


def test_text_response_is_classified():
    data = make_frame()
    assert (jaxreg.fit("side ~ x + z", data, model="tree").predict(data) == data.side).all()
    actual = jaxreg.fit("side ~ x + z", data, model="mle", likelihood="bernoulli")
    expected = smf.logit("r ~ x + z", data.assign(r=1.0 * (data.side == "right"))).fit(disp=0)
    assert_allclose(actual.params, expected.params, 1e-6)


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("y ~ kinds", {}, "no column 'kinds'. Did you mean 'kind'"),
        ("y ~ log(z)", {}, r"log\(z\) is nan at row"),
        ("kind ~ x", {}, "has 3 levels"),
        ("x + z", {}, "has a response"),
        ("y ~ x +* z", {}, "cannot be read"),
        ("y ~ x", {"x": np.nan}, "column 'x' is empty"),
        ("y ~ x", {"x": [*range(41), "oops", *range(58)]}, "'oops' at row 41"),
        ("y ~ x", {"x": pd.Timestamp("2020-01-01")}, "holds dates"),
        ("y ~ I(__import__('os').getpid() + x)", {}, "cannot call"),
    ],
)
def test_errors_name_the_cause(formula, change, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(formula, make_frame().assign(**change))


def test_errors_name_unseen_level_and_identifier_column():
    with pytest.raises(ValueError, match="level 'dog' at row 0"):
        jaxreg.fit("y ~ x + kind", make_frame()).predict({"x": [1], "kind": ["dog"]})
    with pytest.raises(ValueError, match=r"'name' has 3,000 different values.*identifier"):
        jaxreg.fit("y ~ .", make_frame(3000).assign(name=[f"n{i}" for i in range(3000)]))
