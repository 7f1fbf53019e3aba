"""Small tables of nearby widths share their programs, and the padding changes no result."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm

import jaxreg
from jaxreg.runtime import column_padding
from tests.support import add_intercept_column, assert_allclose, make_regression_data, make_weights

X, Y = make_regression_data(100, 3)
WIDE_X, WIDE_Y = make_regression_data(100, 16)
COUNTS = np.random.default_rng(0).poisson(np.exp(Y / 4)).astype(float)


def compute_with_and_without_padding(compute, monkeypatch):
    padded = compute()
    with monkeypatch.context() as patch:
        patch.setattr(column_padding, "MAX_PADDED_WIDTH", 0)
        return padded, compute()


def assert_trees_match(actual, expected, rtol):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (type(a), a.shape, a.dtype) == (type(b), b.shape, b.dtype), path
        assert a.flags.c_contiguous >= b.flags.c_contiguous, path
        np.testing.assert_allclose(a, b, rtol, rtol, err_msg=str(path))


def use_fit(fit, X):
    assert fit.param_names[-1] in fit.summary()
    return (
        (fit.tvalues, fit.pvalues, fit.conf_int(), fit.cov, fit.f_test(fit.param_names[-1])),
        (fit.predict(X), fit.predict(X[0]), fit.predict_interval(X)),
    )


@pytest.mark.parametrize("model", ["ols", "mle"])
def test_more_terms_compile_nothing(model, compiled):
    frame = dict(zip("abcdefghijklmnop", WIDE_X.T, strict=True)) | {"y": WIDE_Y}
    for p in (10, 9, 13, 16):
        compiled.clear()
        fitted = jaxreg.fit("y ~ " + "+".join(list(frame)[:p]), frame, model)
        expected = sm.OLS(WIDE_Y, add_intercept_column(WIDE_X[:, :p])).fit()
        assert_allclose(fitted.params, expected.params, 1e-7)
        assert_allclose(fitted.predict(frame), expected.fittedvalues, 1e-7)
        assert (fitted.rank, bool(fitted.summary())) == (p + 1, True)
        use_fit(fitted.fit, WIDE_X[:, :p])
        if model == "ols":
            diagnostics = fitted.diagnostics(frame)
            assert_allclose(diagnostics.condition_number, expected.condition_number)
            assert diagnostics.breusch_pagan.df == len(diagnostics.vif) == p
        assert p == 10 or compiled == []


@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y, {"ridge": 30.0, "intercept": False}),
        (np.column_stack([Y, COUNTS]), {"weights": make_weights(), "cov": "hc3"}),
    ],
)
def test_padding_changes_no_ols_result(y, options, monkeypatch):
    def compute():
        fit = jaxreg.ols(X, y, **options)
        return fit, use_fit(fit, X), fit.diagnostics(X, y, weights=options.get("weights"))

    assert_trees_match(*compute_with_and_without_padding(compute, monkeypatch), 1e-10)


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")
@pytest.mark.parametrize(
    ("y", "options"),
    [
        (Y, {"likelihood": "heteroskedastic", "cov": "sandwich", "max_steps": 14}),
        # At a fixed rate L-BFGS takes more steps than its memory holds.
        (Y, {"optimizer": "lbfgs", "learning_rate": 0.1, "max_steps": 30, "standardize": False}),
    ],
)
def test_padding_changes_no_iterate(y, options, monkeypatch):
    def compute():
        fit = jaxreg.mle(X, y, trace=True, **options)
        return fit, fit.predict_interval(X)

    padded, unpadded = compute_with_and_without_padding(compute, monkeypatch)
    assert padded[0].steps > 12
    assert_trees_match(padded, unpadded, 1e-6)


def test_results_are_jax_arrays_with_x64(x64):
    fit = jaxreg.ols(X, Y)
    results = jax.tree.leaves((fit, fit.pvalues, fit.cov, fit.conf_int()))
    assert all(isinstance(leaf, jax.Array) for leaf in results)


@pytest.mark.parametrize("fit_model", [jaxreg.ols, jaxreg.mle])
def test_a_zero_column_of_the_caller_is_not_padding(fit_model):
    fit = fit_model(X * [1, 1, 0], Y)
    assert fit.rank == 3 and np.isnan(fit.stderr).tolist() == [False, False, False, True]
    assert np.isnan(fit.predict_interval(X)).all()
