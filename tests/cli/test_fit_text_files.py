import json
import re

import pandas as pd
import pytest

import jaxreg
from tests.support import assert_allclose, make_frame

DATA = make_frame()
DATA.loc[4, "x"] = None
CSV = DATA.to_csv(index=False, lineterminator="\n")
FORMULA = "y ~ x + kind"
DECIMAL_COMMA_CSV = DATA.to_csv(index=False, sep=";", decimal=",", lineterminator="\n")
TEXT_VARIANTS = {
    "tabs": CSV.replace(",", "\t"),
    "semicolons and decimal commas": DECIMAL_COMMA_CSV,
    "quoted decimal commas": DATA.to_csv(index=False, decimal=","),
    "byte-order mark": "\ufeff" + CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "spaces": CSV.replace(",", ", "),
    "spaces and quotes": re.sub("([a-z]+)", r'"\1"', CSV).replace(",", ", "),
    "blank rows": "\n" + CSV.replace("\n", "\n\n", 3).replace("left\n", "left\n,,,,\n  \n", 1),
    "title": "Survey of 2020, by kind\n\n" + CSV,
    "padded title": "Survey;;;;\n;;;;\n" + DECIMAL_COMMA_CSV,
    **{
        marker: CSV.replace(",,", f",{marker},")
        for marker in ("NA", "n/a", "NULL", "#N/A", "-", ".")
    },
}


def fit_params(run_cli, *arguments):
    exit_code, output, errors = run_cli("fit", *arguments, "--json")
    assert (exit_code, errors) == (0, "")
    return list(json.loads(output)["params"].values())


@pytest.mark.parametrize("text", TEXT_VARIANTS.values(), ids=TEXT_VARIANTS)
def test_text_variant_gives_same_params(run_cli, tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert_allclose(fit_params(run_cli, "t.csv", FORMULA), jaxreg.fit(FORMULA, DATA).params, 1e-13)


def test_parquet_and_xlsx_give_same_params(run_cli):
    DATA.to_parquet("t.parquet")
    with pd.ExcelWriter("t.xlsx") as workbook:
        pd.DataFrame({"Notes": ["none"]}).to_excel(workbook, sheet_name="About")
        DATA.to_excel(workbook, sheet_name="Data", index=False, startrow=2, startcol=1)
    for name in ("t.parquet", "t.xlsx"):
        assert_allclose(fit_params(run_cli, name, FORMULA), jaxreg.fit(FORMULA, DATA).params, 1e-13)


def test_ambiguous_file_error_names_required_option(run_cli):
    DATA.replace("ant", "蟻").replace("bee", "蜂").to_csv("j.csv", encoding="shift_jis")
    assert "--encoding" in run_cli("fit", "j.csv", FORMULA)[2]
    assert len(fit_params(run_cli, "j.csv", FORMULA, "--encoding", "shift_jis")) == 4
    large = DATA.assign(y=(1000 * DATA.y).round())
    large.assign(y=large.y.map("{:,.0f}".format)).to_csv("t.csv", index=False)
    assert "--thousands" in run_cli("fit", "t.csv", FORMULA)[2]
    assert_allclose(
        fit_params(run_cli, "t.csv", FORMULA, "--thousands", ","), jaxreg.fit(FORMULA, large).params
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace(",,", ",unknown,"), "'unknown' at line 6"),
        (DECIMAL_COMMA_CSV.replace(";;", ";unknown;"), "'unknown' at line 6"),
        (DECIMAL_COMMA_CSV.replace(";;", ";1.234;"), "'1.234' at line 6"),
        ("y;x;kind\n1,5;1.234;a\n2,5;2.345;b\n", "--thousands"),
        ("y;x;kind\n1;1.234;a\n2;2.345;b\n", "--decimal"),
        (CSV + "1,2,3,4,5,6\n", "Line 102 has 6 cells"),
        ("y,x,x,kind\n1,2,3,a\n", "two columns named 'x'"),
        ("y,x,kind\n", "no rows"),
        (CSV.replace("bee", "Bee", 1), "Spell them alike"),
        (CSV.replace(",left", ',"left', 1), "never closed"),
        ("", "empty"),
    ],
    ids=range(11),
)
def test_invalid_file_prints_one_error_line_with_location(run_cli, tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    exit_code, output, errors = run_cli("fit", "t.csv", FORMULA)
    assert (exit_code, output, errors.count("\n")) == (1, "", 1) and message in errors
