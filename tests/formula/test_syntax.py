"""Every name, operator and argument of a formula changes the model or raises."""

import re
import unicodedata

import numpy as np
import pandas as pd
import pytest

import jaxreg
from jaxreg.formula.fitting import prepare_data
from jaxreg.formula.names import resolve_column_name
from jaxreg.formula.roles import find_label_columns
from tests.support import assert_allclose, make_frame


def build_arrays(formula, data, for_trees=False, **options):
    return prepare_data(formula, data, for_trees, options).arrays


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + x^2", "I(x**2)"),
        ("y ~ log(x) ** 2", "I(log(x) ** 2)"),
        ("y ~ (x + 1)^2", "I((x + 1)**2)"),
        ("y ~ x ** 0.5", "I(x ** 0.5)"),
        ("y ~ x * x", "I(x * x)"),
        ("y ~ x * z * x", "I(x * z * x)"),
        ("y ~ x:z:x", "I(x*z*x)"),
        ("y ~ kind + x - z", "I(x - z)"),
        ("y ~ -x", "I(-x)"),
        ("y ~ (x - 1) * z", "outside parentheses"),
        ("y ~ x / 2", "I(2 * x)"),
        ("y ~ x + 3", "I(2 * x)"),
        ("y ~ x > 2", "'>' is unexpected"),
        ("y ~ x | kind", "'|' is unexpected"),
        ("y ~ x z", "backticks"),
        ("y ~ ", "incomplete"),
        ("y ~ log(x", "never closed"),
        ("y - z ~ x", "I(y - z)"),
        ("y^2 ~ x", "I(y**2)"),
        ("-y ~ x", "I(-y)"),
        ("y + 1 ~ x", "I(y + 1)"),
        ("y / z ~ x", "I(y / z)"),
        ("y ~ . - kinds", "no column 'kinds'. Did you mean 'kind'"),
        ("y ~ . - log(x)", "removes the term 'log(x)'"),
        ("y ~ log(x, 2)", "I(log(x) / log(b))"),
        ("y ~ np.sqrt(x, z)", "sqrt takes 1 positional argument"),
        ("y ~ maximum(x, z, 0)", "maximum takes 2"),
        ("y ~ where(x > 2)", "where takes 3"),
        ("y ~ I(x, z)", "I takes 1"),
        ("y ~ I(x ^ 2)", "I(x ** 2)"),
        ("y ~ I(x > 2 and z > 0)", "&, | and ~"),
        ("y ~ I(x > 2 & z > 0)", "parentheses"),
        ("y ~ I(x > 2 & z)", "parentheses"),
        ("y ~ poly(x, z, degree=2)", "must be constants, but z is a name"),
        ("y ~ poly(x, 0)", "degree must be an integer of at least 1"),
        ("y ~ poly(round(x), 5)", "at least 6 distinct values"),
        ("y ~ bs(x, df=0)", "df must be an integer of at least 1"),
        ("y ~ bs(x, df=5, knots=[2])", "both `df` and `knots`"),
        ("y ~ bs(x, knots=[20])", "must lie between"),
        ("y ~ center(x, 3)", "too many positional arguments"),
        ("y ~ scale(x, centre=False)", "'centre'"),
        ("y ~ log(C(kind))", "one number for each row"),
        ("y ~ scale(poly(x, 2))", "one number for each row"),
        ("y ~ C(kind, 'bee')", "C(x, Treatment('b'))"),
        ("y ~ C(kind, Treatment(bee))", "put text in quotes"),
        ("y ~ C(kind, Treatment('dog'))", "reference level 'dog'"),
        ("y ~ C(kind, levels=['ant', 'bee'])", "not listed in levels"),
        ("y ~ x + C(Treatment)", "no column 'Treatment'"),
        ("y ~ C(log(z) > 0)", "is nan at row"),
        ("y ~ x + X", "Both 'x' and 'X'"),
    ],
)
def test_syntax_without_effect_raises(formula, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jaxreg.fit(formula, make_frame())


@pytest.mark.parametrize(
    ("formula", "message"),
    [("y ~ x:z", r"I\(x \* z\)"), ("y ~ x - 1", "no intercept"), ("y ~ C(kind, Sum)", "no coding")],
)
def test_linear_syntax_raises_for_trees(formula, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(formula, make_frame(), "tree")


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ . - kind - side", ("x", "z")),
        ("y ~ .-KIND-Q('side')", ("x", "z")),
        ("Y ~ (. - kind - side)^2", ("x", "z", "x:z")),
        ("y ~ . - kind - side + log(X)", ("X", "z", "log(X)")),
        ("y ~ x + z + x * z - z:x", ("x", "z")),
        ("y ~ z %in% x", ("x", "x:z")),
        ("y ~ exp(`x`) + I(kind == 'a)`')", ("exp(`x`)", "I(kind == 'a)`')[T.True]")),
        ("y ~ -1 + side", ("side[left]", "side[right]")),
        ("y ~ side + -1", ("side[left]", "side[right]")),
    ],
)
def test_term_names(formula, expected):
    assert build_arrays(formula, make_frame()).feature_names == expected


def test_dot_omits_the_weights_with_or_without_subtraction():
    for formula in ("y ~ .", "y ~ . - x"):
        assert build_arrays(formula, make_frame()[["y", "x", "z"]], weights="X").feature_names == (
            "z",
        )


def test_column_shadows_builtin(tmp_path):
    data = make_frame()
    renamed = data.rename(columns={"z": "pi", "kind": "Treatment", "side": "Sum"})
    model = jaxreg.fit("y ~ I(x - pi) + C(Treatment, Treatment('bee')) + C(Sum, Sum)", renamed)
    expected = jaxreg.fit("y ~ I(x - z) + C(kind, Treatment('bee')) + C(side, Sum)", data)
    jaxreg.save(model, tmp_path / "model")
    assert_allclose(jaxreg.load(tmp_path / "model").predict(renamed), expected.predict(data))
    with pytest.raises(ValueError, match="no column 'pi'"):
        model.predict(renamed.drop(columns="pi"))
    assert_allclose(build_arrays("y ~ I(x - pi)", data).X[:, 0], data.x - np.pi)


@pytest.mark.parametrize(
    "term",
    [
        "I((a > 0) & (x > 0))",
        "I((a > 0) | (x > 0))",
        "I(~(a > 0))",
        "where(a > 0, 1, 0)",
        "where(x > 0, x, a)",
        "I(a ** 0)",
        "power(1, a)",
        "I(a != 1)",
        "C(where(a > 0, 'up', 'down'))",
        "I(label != 'ant')",
    ],
)
def test_missing_value_propagates(term):
    data = make_frame().assign(a=lambda f: f.z.mask(f.index < 3), label=lambda f: f.kind[3:])
    is_missing = np.isnan(build_arrays(f"y ~ {term}", data, for_trees=True).X[:, 0])
    np.testing.assert_array_equal(is_missing, data.index < 3)


def test_where_ignores_an_undefined_branch_that_is_not_taken():
    data = make_frame()
    expected = np.log(data.z.where(data.z > 0, 1))
    assert_allclose(build_arrays("y ~ where(z > 0, log(z), 0)", data).X[:, 0], expected)


def test_knots_are_sorted():
    expected = build_arrays("y ~ bs(x, knots=[2, 3])", make_frame()).X
    assert_allclose(build_arrays("y ~ bs(x, knots=[3, 2])", make_frame()).X, expected)


def test_formula_past_the_limits_raises():
    data = pd.DataFrame(np.ones((3, 601)), columns=["y", *(f"c{i}" for i in range(600))])
    total = " + ".join(data.columns[1:])
    assert build_arrays(f"y ~ {total}", data).X.shape == (3, 600)
    assert build_arrays(f"y ~ I({' + '.join(data.columns[1:191])})", data).X[0, 0] == 190
    for formula, message in [
        ("y ~ (.)**4", "more than 5,000 columns"),
        ("y ~ . * . * .", "more than 5,000 columns"),
        (f"y ~ I({total})", "more than 200 operations"),
        (f"y ~ I({'-' * 50_000}c0)", "more than 200 operations"),
        (f"y ~ {'(' * 600}c0{')' * 600}", "50 parentheses"),
        ("y ~ " + ":".join(f"C(c{i})" for i in range(30)), "Cross fewer categorical factors"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxreg.fit(formula, data.iloc[:, :41])


def test_names_match_up_to_case_and_normal_form():
    decomposed = unicodedata.normalize("NFD", "durée")
    assert resolve_column_name("Durée", ["y", decomposed]) == decomposed
    assert resolve_column_name("a", ["A", "a"]) == "a"
    assert resolve_column_name("ab", ["Ab", "aB"]) is None
    data = make_frame().rename(columns={"x": "durée", "z": "मूल्य"})
    assert_allclose(build_arrays(f"y ~ {decomposed} + मूल्य", data).X, make_frame()[["x", "z"]])


def test_find_label_columns():
    formula = "C(y) ~ C(a) + C(b) + log(b) + I(c == '10') + I('x' != d) + I(e == 10) + C(Sum, Sum)"
    names = ["y", "A", "b", "c", "d", "e", "Sum"]
    assert find_label_columns(formula, names) == {"y", "A", "c", "d", "Sum"}
    assert find_label_columns("y ~ . - b + C(b) + C(c)", names) == {"b"}


@pytest.mark.parametrize("contrast", ["Sum('ant')", "contr.sum(omit='ant')"])
def test_sum_contrast_rejects_arguments(contrast):
    with pytest.raises(ValueError, match=r"Sum takes no arguments.*levels="):
        jaxreg.fit(f"y ~ C(kind, {contrast})", make_frame())
