"""Predictions for rows that the fit does not determine, and from models saved in format 1."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.formula.api as smf

import jaxreg
from tests.formula.format1_models import FORMULAS, make_new_rows, make_training_rows
from tests.support import assert_allclose, make_frame, make_weights

FORMAT1_DIRECTORY = Path(__file__).parent / "format1"


@pytest.mark.parametrize(
    "terms",
    ["cr(x, df=5)", "cc(x, df=5)", "bs(x, df=5, include_intercept=True)", "cr(x, df=5) - 1"],
)
def test_spline_has_full_rank_beside_the_intercept(terms):
    data = make_frame()
    model = jaxreg.fit(f"y ~ {terms}", data)
    expected = smf.ols(f"y ~ {terms} - 1", data).fit()
    assert model.rank == len(model.params) == 5 and np.isfinite(model.stderr).all()
    assert_allclose(model.predict(data), expected.fittedvalues)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"x": 9.0}, r"x is 9.0 at row 2, outside.*bs\(x"), ({"kind": "dog"}, "'dog' at row 2")],
)
def test_unseen_value_raises_or_gives_nan(change, message):
    model = jaxreg.fit("y ~ bs(x, df=3) + kind", make_frame())
    new_rows = make_frame()
    new_rows.loc[2, list(change)] = list(change.values())
    for method in (model.predict, model.predict_interval):
        with pytest.raises(ValueError, match=f'{message}.*on_unseen="nan"'):
            method(new_rows)
        expected = method(make_frame())
        expected[2] = np.nan
        np.testing.assert_array_equal(method(new_rows, on_unseen="nan"), expected)


def test_tree_sends_an_unseen_level_to_the_heavier_child():
    data = make_frame()
    data.loc[:4, ["kind", "y"]] = None, 50
    model = jaxreg.fit("y ~ kind", data, "tree", max_depth=1)
    assert_allclose(model.predict({"kind": ["dog", None]}), [data.y[5:].mean(), 50])


@pytest.mark.parametrize("formula", ["y ~ kind * side", "y ~ C(kind, Sum) * side"])
def test_empty_cell_of_an_interaction_is_nan(formula):
    data = make_frame()
    is_empty = (data.kind == "cat") & (data.side == "right")
    actual = jaxreg.fit(formula, data, weights=1.0 * ~is_empty).predict(data)
    np.testing.assert_array_equal(np.isnan(actual), is_empty)
    assert_allclose(
        actual[~is_empty], data.groupby(["kind", "side"]).y.transform("mean")[~is_empty]
    )


def test_collinear_numbers_keep_their_predictions():
    model = jaxreg.fit("y ~ x + z", make_frame().assign(z=lambda f: 2 * f.x))
    assert_allclose(
        model.predict(make_frame()), model.intercept + make_frame()[["x", "z"]] @ model.coef
    )


def test_missing_weight_gives_one_missing_interval():
    data = make_frame().assign(w=make_weights())
    model = jaxreg.fit("y ~ x + z", data, weights="w")
    expected = model.predict_interval(data, weights="w")
    data.loc[4, "w"] = expected[4] = np.nan
    np.testing.assert_array_equal(model.predict_interval(data, weights="w"), expected)


def test_diagnostics_use_the_weights_of_the_fit():
    data = make_frame().assign(w=make_weights())
    model = jaxreg.fit("y ~ x + z", data, weights="w")
    assert_allclose(model.diagnostics(data).leverage, model.diagnostics(data, weights="w").leverage)


def test_options_are_forwarded_to_fit_function():
    assert "95%" in jaxreg.fit("y ~ x + z", make_frame()).summary(level=0.9)
    assert (
        jaxreg.fit("side ~ x + z", make_frame(), likelihood="bernoulli").likelihood == "bernoulli"
    )
    with pytest.raises(TypeError, match=r"no option 'max_depth'. It needs model='tree' or"):
        jaxreg.fit("y ~ x", make_frame(), max_depth=2)


@pytest.mark.parametrize("name", FORMULAS)
def test_format1_model_keeps_its_predictions(name):
    actual = jaxreg.load(FORMAT1_DIRECTORY / f"{name}.jaxreg").predict(make_new_rows())
    np.testing.assert_allclose(actual, np.load(FORMAT1_DIRECTORY / f"{name}.npy"), rtol=1e-9)


@pytest.mark.parametrize("name", ["boolean", "boolean-text"])
def test_format1_model_reads_booleans_from_any_source(name):
    model = jaxreg.load(FORMAT1_DIRECTORY / f"{name}.jaxreg")
    data = make_training_rows()
    assert_allclose(
        model.predict(data.assign(flag=data.answer, answer=data.flag)), model.predict(data)
    )


@pytest.mark.parametrize(
    "inverse_link", ["exp", lambda eta: jnp.exp(eta)], ids=["name", "function"]
)
def test_restoring_an_inverse_link_keeps_the_formula(tmp_path, inverse_link):
    def poisson(y, eta):
        return y * eta - jnp.exp(eta)

    data = make_frame().assign(y=np.arange(100) % 4)
    model = jaxreg.fit(
        "y ~ I(x ** 2)", data, likelihood=poisson, inverse_link=lambda eta: jnp.exp(eta)
    )
    jaxreg.save(model, tmp_path / "model")
    restored = jaxreg.load(tmp_path / "model").with_inverse_link(inverse_link)
    assert_allclose(restored.predict(data), model.predict(data))
    assert restored._restore_options(data, {"likelihood"}) == {"inverse_link": inverse_link}
    assert ("inverse_link" in restored.unsaved_option_names) == callable(inverse_link)
