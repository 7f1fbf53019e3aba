"""`jaxreg fit` on each file format, compared with statsmodels."""

import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import jaxreg
from jaxreg.io.readers import delimited, typed
from tests.io.sample_files import (
    CSV,
    DATA,
    FORMULA,
    TOTALS,
    WRITERS,
    write_workbook,
)


@pytest.fixture(params=[256, delimited.BLOCK_BYTES], ids=["many blocks", "one block"])
def block_bytes(request, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", request.param)


def fit_file(run_cli, *arguments):
    exit_code, output, errors = run_cli("fit", *arguments, "--json")
    assert (exit_code, errors) == (0, "")
    return json.loads(output)


@pytest.mark.parametrize("name", ["gzip", "xz", "zip", "feather", "stata 118", "json lines"])
def test_truncated_file_prints_one_error_line(run_cli, name):
    WRITERS[name](Path("t"))
    Path("t").write_bytes(Path("t").read_bytes()[:503])
    exit_code, output, errors = run_cli("fit", "t", FORMULA)
    assert (exit_code, output, errors.count("\n")) == (1, "", 1)
    assert "--encoding" not in errors


@pytest.mark.parametrize("suffix", ["csv", "semicolons", "xlsx", "parquet"])
@pytest.mark.parametrize(
    "formula",
    ["y ~ C(code)", "y ~ C(dose)", "y ~ C(year, Treatment(10))", "y ~ x:flag + I(dept == '10')"],
)
def test_file_gives_the_model_of_its_frame(run_cli, suffix, formula):
    data = DATA.assign(
        code=np.resize(["0117", "117", "250.1", "250.10"], 100),
        dose=np.resize([0.5, 2, 10, 1], 100),
        year=np.resize([9, 10, 100, 2], 100),
        flag=np.resize([True, False, False], 100),
        dept=np.resize(["10", "20", "010"], 100),
    )
    writers = {"csv": data.to_csv, "xlsx": data.to_excel, "parquet": data.to_parquet}
    writers["semicolons"] = lambda path: data.to_csv(path, sep=";", decimal=",")
    writers[suffix](f"t.{suffix}")
    actual = fit_file(run_cli, f"t.{suffix}", formula)["params"]
    expected = jaxreg.fit(formula, data)
    assert tuple(actual) == tuple(expected.param_names)
    assert list(actual.values()) == pytest.approx(expected.params, rel=1e-12)
    reference = smf.ols(formula, data).fit().params
    assert sorted(actual.values()) == pytest.approx(sorted(reference), rel=1e-9)


@pytest.mark.parametrize(
    "labels",
    [
        [f"{i % 20 + 1:02}" for i in range(99)] + ["2A"],
        [str(2**60 + i % 20) for i in range(99)] + [None],
        ["Zürich", "Bern", "Genf", "Chur"] * 24 + ["Zu\u0308rich", "Bern", "Genf", "Chur"],
    ],
    ids=["late letter", "large integers", "normal forms"],
)
def test_clusters_match_statsmodels(run_cli, block_bytes, labels):
    data = DATA.assign(site=labels)
    data.to_csv("t.csv", index=False)
    data = data.dropna()
    groups = pd.factorize(data.site.str.normalize("NFC"))[0]
    expected = smf.ols("y ~ x", data).fit(cov_type="cluster", cov_kwds={"groups": groups})
    actual = fit_file(run_cli, "t.csv", "y ~ x", "--groups", "site")
    assert actual["stderr"] == pytest.approx(expected.bse.to_dict(), rel=1e-9)


@pytest.mark.parametrize(
    ("formula", "labels"),
    [
        ("y ~ C(site)", ["01", "02", "1"] * 33 + ["2A"]),
        ("y ~ site", [None] * 40 + ["a", "b", "c", "d"] * 15),
        ("y ~ site", ["none"] * 40 + ["a", "b", "c"] * 20),
        ("y ~ site", ["01"] * 40 + ["a", "b", "c"] * 20),
    ],
    ids=["late letter", "leading gaps", "leading markers", "leading numbers"],
)
@pytest.mark.parametrize("options", [[], ["--stream"]], ids=["whole", "streamed"])
def test_type_does_not_depend_on_the_first_block(run_cli, block_bytes, formula, labels, options):
    data = DATA.assign(site=labels)
    data.to_csv("t.csv", index=False)
    actual = fit_file(run_cli, "t.csv", formula, *options)["params"]
    assert actual == pytest.approx(smf.ols(formula, data).fit().params.to_dict(), rel=1e-9)


@pytest.mark.parametrize("options", [[], ["--stream"]], ids=["whole", "streamed"])
def test_dot_expands_to_file_columns(run_cli, options):
    DATA.assign(note="1 EUR", W=2).rename(columns={"y": "Y"}).to_csv("t.csv")
    actual = fit_file(run_cli, "t.csv", "y ~ . - note", "--weights", "w", *options)["params"]
    assert actual == pytest.approx(smf.ols(FORMULA, DATA).fit().params.to_dict(), rel=1e-9)
    assert "'noet'" in run_cli("fit", "t.csv", "y ~ . - noet", *options)[2]


def test_streamed_parquet_keeps_the_order_of_categories(run_cli, monkeypatch):
    kinds = pd.Categorical(DATA.kind, ["cat", "ant", "bee"], ordered=True)
    data = DATA.assign(kind=kinds).sort_values("kind", ascending=False)
    data.to_parquet("t.parquet", row_group_size=30)
    monkeypatch.setattr(typed, "BATCH_ROWS", 30)
    expected = smf.ols(FORMULA, data).fit().params.to_dict()
    for options in ([], ["--stream"]):
        actual = fit_file(run_cli, "t.parquet", FORMULA, *options)["params"]
        assert actual == pytest.approx(expected, rel=1e-9)


def test_totals_options_in_commands(run_cli):
    Path("t.csv").write_text(f"{CSV}Total,{TOTALS}")
    expected = smf.ols("y ~ x", DATA).fit().params.to_dict()
    for options in ([], ["--stream"]):
        assert "line 102" in run_cli("fit", "t.csv", "y ~ x", *options)[2]
        actual = fit_file(run_cli, "t.csv", "y ~ x", "--totals", "skip", *options)["params"]
        assert actual == pytest.approx(expected, rel=1e-9)
    assert fit_file(run_cli, "t.csv", "y ~ x", "--totals", "keep")["n_rows"] == 101


def test_na_values_replace_the_default_markers(run_cli):
    data = DATA.replace("bee", "NA").astype({"x": object})
    data.loc[[3, 5], "x"] = ["***", "-999.0"]
    data.to_csv("t.csv", index=False)
    actual = fit_file(run_cli, "t.csv", FORMULA, "--na-values", "***,-999")
    expected = smf.ols(FORMULA, data.drop([3, 5]).astype({"x": float})).fit()
    assert actual["params"] == pytest.approx(expected.params.to_dict(), rel=1e-9)
    assert "one number or two" in run_cli("fit", "t.csv", FORMULA, "--na-values", "-9,99")[2]


def test_workbook_durations_need_days(run_cli):
    rows = [[datetime.timedelta(hours=18 * i), 3 * i + 1] for i in range(1, 6)]
    path = write_workbook([["x", "y"], *rows])
    assert "days(x)" in run_cli("fit", path, "y ~ x")[2]
    assert fit_file(run_cli, path, "y ~ days(x)")["params"]["days(x)"] == pytest.approx(4)


def test_dates_with_dots_are_reported_as_dates(run_cli):
    Path("t.csv").write_text("x,y\n30.01.2020,1\n31.01.2020,2\n")
    assert "holds dates" in run_cli("fit", "t.csv", "y ~ x")[2]
