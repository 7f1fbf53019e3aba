"""Covariances, tests, intervals and diagnostics of `ols`, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.stats.diagnostic import het_breuschpagan
from statsmodels.stats.outliers_influence import OLSInfluence, variance_inflation_factor
from statsmodels.stats.stattools import durbin_watson, jarque_bera

import jaxreg
from tests.support import add_intercept_column, assert_allclose, make_regression_data, make_weights

X, Y = make_regression_data()
WEIGHTS = make_weights()
GROUPS = np.arange(100) % 11
RESTRICTIONS = np.array([[0, 1, -1, 0], [0, 0, 2, 1.0]])
COVARIANCES = {
    "classical": ({}, {}),
    **{f"hc{i}": ({}, {"cov_type": f"HC{i}"}) for i in range(4)},
    "cluster": (
        {"groups": [f"g{g}" for g in GROUPS]},
        {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}},
    ),
    "hac": ({}, {"cov_type": "HAC", "cov_kwds": {"maxlags": 4}}),
}


@pytest.mark.parametrize("cov", COVARIANCES)
def test_inference_matches_statsmodels(cov):
    options, reference_options = COVARIANCES[cov]
    fit = jaxreg.ols(X, Y, weights=WEIGHTS, cov=cov, **options)
    reference = sm.WLS(Y, add_intercept_column(X), WEIGHTS).fit(use_t=True, **reference_options)
    assert_allclose(fit.cov, reference.cov_params())
    assert_allclose(fit.tvalues, reference.tvalues)
    assert_allclose(fit.pvalues, reference.pvalues, 1e-8)
    assert_allclose(fit.conf_int(0.9), reference.conf_int(0.1))
    for test, use_f in ((fit.wald_test, False), (fit.f_test, True)):
        expected = reference.wald_test((RESTRICTIONS, [0.1, 0.2]), use_f=use_f, scalar=True)
        assert_allclose(
            test(RESTRICTIONS, [0.1, 0.2])[:2], [expected.statistic, expected.pvalue], 1e-8
        )


@pytest.mark.parametrize("intercept", [True, False])
def test_statistics_and_intervals_match_statsmodels(intercept):
    design = add_intercept_column(X) if intercept else X
    fit = jaxreg.ols(X, Y, weights=WEIGHTS, intercept=intercept)
    reference = sm.WLS(Y, design, WEIGHTS).fit()
    assert_allclose(
        [fit.sigma**2, fit.r2, fit.r2_adj, fit.loglik, fit.aic, fit.bic, fit.df_resid],
        [
            getattr(reference, name)
            for name in ("scale", "rsquared", "rsquared_adj", "llf", "aic", "bic", "df_resid")
        ],
    )
    predicted = reference.get_prediction(design, weights=WEIGHTS)
    assert_allclose(fit.predict_interval(X, kind="mean"), predicted.conf_int())
    assert_allclose(fit.predict_interval(X, weights=WEIGHTS), predicted.conf_int(obs=True))


def test_hac_lags_span_blocks_and_skip_zero_weight_rows():
    X, y = make_regression_data(3000)
    is_present = np.arange(3000) % 7 != 0
    fit = jaxreg.ols(X, y, weights=is_present, cov="hac", lags=9)
    reference = sm.OLS(y[is_present], add_intercept_column(X)[is_present]).fit(
        cov_type="HAC", cov_kwds={"maxlags": 9}
    )
    assert_allclose(fit.stderr, reference.bse)


def test_f_test_accepts_names_and_ignores_duplicates():
    fit = jaxreg.ols(pd.DataFrame(X, columns=list("abc")), Y, weights=WEIGHTS)
    result = fit.f_test(["a", "b", "c", "a"])
    assert_allclose(
        [result.statistic, result.df], [sm.WLS(Y, add_intercept_column(X), WEIGHTS).fit().fvalue, 3]
    )
    with pytest.raises(ValueError, match="no parameter 'd'"):
        fit.f_test("d")


def test_diagnostics_match_statsmodels():
    design = add_intercept_column(X)
    actual = jaxreg.ols(X, Y).diagnostics(X, Y)
    reference = sm.OLS(Y, design).fit()
    influence = OLSInfluence(reference)
    assert_allclose(actual.residuals, reference.resid)
    assert_allclose(actual.leverage, influence.hat_matrix_diag)
    assert_allclose(actual.standardized, influence.resid_studentized_internal)
    assert_allclose(actual.studentized, influence.resid_studentized_external)
    assert_allclose(actual.cooks_distance, influence.cooks_distance[0])
    assert_allclose(actual.vif, [variance_inflation_factor(design, j) for j in (1, 2, 3)])
    assert_allclose(actual.condition_number, np.linalg.cond(design))
    assert_allclose(actual.correlation, np.corrcoef(X.T))
    assert_allclose(actual.durbin_watson, durbin_watson(reference.resid))
    assert_allclose(actual.breusch_pagan[:2], het_breuschpagan(reference.resid, design)[:2])
    assert_allclose(actual.jarque_bera[:2], jarque_bera(reference.resid)[:2])


def test_leave_one_out_residuals_equal_refits():
    def compute_loo_residual(i):
        fit = jaxreg.ols(X, Y, weights=WEIGHTS * (np.arange(100) != i), ridge=3.0)
        return Y[i] - fit.predict(X)[i]

    actual = jaxreg.ols(X, Y, weights=WEIGHTS, ridge=3.0).diagnostics(X, Y, weights=WEIGHTS)
    expected = np.array([compute_loo_residual(i) for i in range(100)])
    assert_allclose(actual.loo_residuals, expected)
    assert_allclose(actual.loo_error, np.average(expected**2, weights=WEIGHTS))


def test_weighted_correlation_matches_numpy():
    cov = np.cov(X.T, aweights=WEIGHTS)
    assert_allclose(
        jaxreg.correlation(X, weights=WEIGHTS), cov / np.sqrt(np.outer(np.diag(cov), np.diag(cov)))
    )


def test_summary_escapes_feature_names():
    summary = jaxreg.ols(
        pd.DataFrame(X, columns=["<b>", "価格", "a\nb"]), Y, weights=WEIGHTS
    ).summary()
    assert "価格" in summary and r"a\nb" in summary and "100 rows" in summary
    assert "<td>&lt;b&gt;</td>" in summary._repr_html_()
