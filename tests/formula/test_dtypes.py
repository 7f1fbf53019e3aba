"""One table gives one model, whichever library or dtype holds it."""

import datetime
import decimal
import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf

import jaxreg
from jaxreg.formula.fitting import prepare_data
from tests.support import assert_allclose, make_frame

CONVERTERS = {
    "arrow": lambda table: table,
    "polars": pl.from_arrow,
    "pandas-arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "pandas-object": lambda table: pd.DataFrame(table.to_pydict(), dtype=object),
    "dict": pa.Table.to_pydict,
}
each_library = pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)


def make_table(**extra_columns):
    return pa.table(make_frame().to_dict("list") | extra_columns)


def build_arrays(formula, data):
    return prepare_data(formula, data, False, {}).arrays


@each_library
@pytest.mark.parametrize("arrow_type", [pa.int64(), pa.uint64(), pa.decimal128(38, 0)], ids=str)
def test_large_identifiers_stay_distinct(convert, arrow_type):
    groups = np.arange(100) % 9
    offset = {pa.int64(): 2**60, pa.uint64(): 2**63}.get(arrow_type, 10**30)
    values = [None, *(offset + int(group) for group in groups[1:])]
    table = convert(make_table(g=pa.array(values, arrow_type)))
    expected = smf.ols("y ~ x", make_frame()[1:]).fit(
        cov_type="cluster", cov_kwds={"groups": groups[1:]}
    )
    for option_value in ("g", table["g"]):
        assert_allclose(jaxreg.fit("y ~ x", table, groups=option_value).stderr, expected.bse)
    X, _, names = build_arrays(f"y ~ C(g) + I(g == {offset + 1})", table)
    assert names[0] == f"C(g)[T.{offset + 1}]" and len(names) == 9
    assert_allclose(X[:, -1], groups[1:] == 1)


def test_fractional_decimals_are_numbers():
    data = make_frame().assign(d=lambda f: [decimal.Decimal(str(value)) for value in f.x])
    assert_allclose(build_arrays("y ~ d", data).X[:, 0], data.x)


DAYS = np.datetime64("2020-02-20") + (np.arange(100) % 20).astype("timedelta64[D]")
DATE_COLUMNS = {
    "date32": pa.array(DAYS),
    "timestamp": pa.array(DAYS.astype("datetime64[us]")),
    "text": pa.array(DAYS.astype(str)),
}


@each_library
@pytest.mark.parametrize("dates", DATE_COLUMNS.values(), ids=DATE_COLUMNS)
def test_dates_need_days_or_levels(convert, dates):
    table = convert(make_table(d=dates))
    for formula in ("y ~ d", "y ~ .", "y ~ log(d)"):
        with pytest.raises(ValueError, match=r"holds dates.*days\(d\)"):
            jaxreg.fit(formula, table)
    X, _, names = build_arrays("y ~ days(d) + I(d >= '2020-03-01') + C(d)", table)
    assert_allclose(X[:, 0], DAYS.astype(int))
    assert_allclose(X[:, 1], np.datetime64("2020-03-01") <= DAYS)
    assert names[2] == "C(d)[T.2020-02-21]"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1970-01-02T12:00:00Z", "1970-01-02 18:00+06:00", "1970-01-01", None], [1.5, 1.5, 0]),
        (pd.to_datetime(["1970-01-02 09:00"]).tz_localize("Asia/Tokyo"), [1]),
        ([datetime.timedelta(hours=36)], [1.5]),
        (
            ["6:00:00", "1 day, 12:00:00", "-1 days +18:00:00", "36:00:00", None],
            [0.25, 1.5, -0.25, 1.5],
        ),
        ([datetime.date(1, 1, 1), datetime.date(9999, 12, 31)], [-719162, 2932896]),
        (pd.period_range("1970-02", periods=1, freq="M"), [31]),
    ],
)
def test_days_values(values, expected):
    assert_allclose(
        build_arrays("y ~ days(d)", {"y": np.ones(len(values)), "d": values}).X[:, 0], expected
    )


def test_days_rejects_durations_among_dates():
    with pytest.raises(ValueError, match="'12:00:00' at row 1"):
        jaxreg.fit("y ~ days(d)", {"y": [1, 2], "d": ["2020-01-01", "12:00:00"]})


@pytest.mark.parametrize("value", ["03/04/2020", "2020-02-30", 20200304])
def test_days_rejects_other_formats(value):
    with pytest.raises(ValueError, match=f"{value}'? at row 0, which is not a date"):
        jaxreg.fit("y ~ days(d)", make_frame().assign(d=value))


@pytest.mark.parametrize(
    "value",
    [
        "03/04/2020", "3-Apr-2020", datetime.time(12), "12:00:00", "Apr 3 2020", "April 3, 2020",
        "Fri, 03 Apr 2020 12:00", "03APR2020", "2020年4月3日", "1 day, 2:00:00", "2:00:00",
    ],
)  # fmt: skip
def test_other_dates_and_times_do_not_become_levels(value):
    with pytest.raises(ValueError, match="holds dates or times"):
        jaxreg.fit("y ~ d", make_frame().assign(d=value))


@pytest.mark.parametrize(
    "formula", ["y ~ x:flag", "y ~ x + flag", "y ~ flag - 1", "y ~ x:I(z > 0)", "y ~ C(flag):x"]
)
def test_booleans_match_statsmodels_from_every_spelling(formula):
    data = make_frame().assign(flag=lambda f: f.side == "left")
    expected = smf.ols(formula, data).fit()
    mixed = np.where(data.flag, np.where(data.z > 0, "TRUE", "true"), "False")
    tables = [data, pl.from_pandas(data), data.astype({"flag": str}), data.assign(flag=mixed)]
    for table in tables:
        model = jaxreg.fit(formula, table)
        assert_allclose(model.params, expected.params[model.param_names])
        for new_rows in (*tables, data.astype({"flag": int})):
            assert_allclose(model.predict(new_rows), expected.fittedvalues)


def test_boolean_text_is_a_number_in_arithmetic_and_as_a_response():
    data = make_frame().assign(flag=lambda f: f.side == "left")
    text = data.assign(flag=np.where(data.flag, "TRUE", "FALSE"))
    X, y, _ = build_arrays("flag ~ I(x * flag) + I(flag == 'True') + I(flag == False)", text)
    assert_allclose(np.c_[X, y], np.c_[data.x * data.flag, data.flag, ~data.flag, data.flag])
    assert prepare_data("flag ~ x", text, True, {}).design.responses[0].levels == (False, True)


@pytest.mark.parametrize(
    ("numbers", "text"),
    [([2, 10, 117], ["2", "10.0", "0117"]), ([0.5, 1.0, 250.1], [".5", "1", "250.10"])],
)
def test_numeric_levels_match_their_text(numbers, text):
    index = np.arange(100) % 3
    tables = [make_frame().assign(code=np.array(values)[index]) for values in (numbers, text)]
    expected = make_frame().y.groupby(index).transform("mean")
    for table in tables:
        for new_rows in tables:
            assert_allclose(jaxreg.fit("y ~ C(code)", table).predict(new_rows), expected)
        X = build_arrays(f"y ~ I(code == '{text[1]}') + C(code, Treatment({numbers[2]}))", table).X
        assert_allclose(X[:, 0], index == 1)
        assert_allclose(X[:, 1:].sum(1), index != 2)


def test_number_that_matches_two_text_levels_raises():
    model = jaxreg.fit("y ~ C(code)", make_frame().assign(code=["0117", "117"] * 50))
    with pytest.raises(ValueError, match="117 at row 0, which matches several levels"):
        model.predict({"code": [117]})
    with pytest.raises(ValueError, match=r"'00117' at row 0, which the fit did not see"):
        model.predict({"code": ["00117"]})


def test_unicode_normal_forms_are_one_level():
    clean = make_frame().assign(kind=lambda f: f.kind.replace("bee", "café"))
    mixed = clean.copy()
    mixed.loc[(clean.kind == "café").idxmax(), "kind"] = unicodedata.normalize("NFD", "café")
    actual, expected = (jaxreg.fit("y ~ kind", table) for table in (mixed, clean))
    assert actual.param_names == expected.param_names
    assert_allclose(expected.predict(mixed), actual.predict(clean))
    assert prepare_data("y ~ x", mixed, False, {"groups": "kind"}).row_options["groups"].max() == 2


@pytest.mark.parametrize("library", ["arrow", "pandas-arrow", "polars"])
def test_ordered_dictionary_keeps_its_order(library):
    order = ["cat", "ant", "bee"]
    data = make_frame().assign(kind=lambda f: pd.Categorical(f.kind, order, ordered=True))
    table = CONVERTERS[library](pa.table(data))
    table = table.cast({"kind": pl.Enum(order)}) if library == "polars" else table
    assert build_arrays("y ~ kind", table).feature_names == ("kind[T.ant]", "kind[T.bee]")
    model = jaxreg.fit("y ~ I(kind > 'cat')", table)
    assert_allclose(
        model.predict(make_frame()), data.y.groupby(data.kind > "cat").transform("mean")
    )


def test_series_is_aligned_by_label_only_with_a_pandas_frame():
    data = make_frame().sample(frac=1, random_state=0)
    row_options = prepare_data(
        "y ~ z", pl.from_pandas(data), False, {"weights": data.x}
    ).row_options
    assert_allclose(row_options["weights"], data.x)


@pytest.mark.parametrize("value", [1j, [1, 2]])
def test_compound_values_raise(value):
    with pytest.raises(ValueError, match=r"'v' holds .* neither a real number nor a label"):
        jaxreg.fit("y ~ v", make_frame().assign(v=[value] * 100))


def test_polars_int128_is_exact():
    data = pl.DataFrame({"y": [1, 2], "g": pl.Series([2**100, 2**100 + 1], dtype=pl.Int128)})
    assert build_arrays("y ~ C(g)", data).feature_names == (f"C(g)[T.{2**100 + 1}]",)


def test_amounts_with_units_do_not_become_levels():
    with pytest.raises(ValueError, match="'10 EUR' at row 0, which is not a number"):
        jaxreg.fit("y ~ price", make_frame().assign(price=["10 EUR", "11 EUR"] * 50))


@pytest.mark.parametrize("flags", [[], ["--stream"]])
def test_csv_gives_the_model_of_its_frame(run_cli, flags):
    data = make_frame().assign(
        id=np.arange(100), code=[2, 10, 9, 9] * 25, flag=lambda f: f.side == "left", d=DAYS
    )[["y", "x", "id", "code", "flag", "d"]]
    data.to_csv("data.csv", index=False)
    formula = "y ~ . - id - code - d + C(code, Treatment(9)) + days(d)"
    assert run_cli("fit", "data.csv", formula, "--save", "model", *flags)[0] == 0
    actual = jaxreg.load("model")
    expected = jaxreg.fit(formula, data)
    assert actual.param_names == expected.param_names
    assert_allclose(actual.predict(data), expected.predict(data))
    jaxreg.save(expected, "model")
    predictions = run_cli("predict", "model", "data.csv")[1].split()[1:]
    assert_allclose(np.array(predictions, float), expected.predict(data))
    assert "no column 'typo'" in run_cli("fit", "data.csv", "y ~ . - typo", *flags)[2]
