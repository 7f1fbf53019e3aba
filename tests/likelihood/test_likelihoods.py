"""The non-Gaussian likelihoods, against statsmodels and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

import jaxreg
from jaxreg import Status
from jaxreg.likelihood.families import FAMILIES
from tests.support import (
    add_intercept_column,
    assert_allclose,
    compute_finite_difference,
    make_regression_data,
    make_weights,
)

X, ETA = make_regression_data(500, noise=0)
DESIGN = add_intercept_column(X)
RNG = np.random.default_rng(3)
CLASSES = 1.0 * (ETA - ETA.mean() > RNG.logistic(size=500))
COUNTS = 1.0 * RNG.poisson(np.exp(ETA / 2))
HEAVY_TAILED_Y = ETA + RNG.standard_t(4, 500)
GLM_CASES = {
    "bernoulli": (CLASSES, sm.families.Binomial()),
    "poisson": (COUNTS, sm.families.Poisson()),
}


@pytest.mark.parametrize("name", GLM_CASES)
def test_glm_matches_statsmodels(name):
    y, family = GLM_CASES[name]
    fit = jaxreg.mle(X, y, likelihood=name)
    expected = sm.GLM(y, DESIGN, family).fit(tol=1e-13)
    assert_allclose(fit.params, expected.params, 1e-7)
    assert_allclose(fit.stderr, expected.bse, 1e-6)
    assert_allclose(fit.pvalues, expected.pvalues, 1e-4)
    assert_allclose([fit.loglik, fit.aic, fit.bic], [expected.llf, expected.aic, expected.bic_llf])
    assert_allclose(fit.predict(X), expected.fittedvalues, 1e-7)
    assert_allclose(
        fit.predict_interval(X, kind="mean"), expected.get_prediction().conf_int(), 1e-6
    )


def test_weighted_sandwich_without_intercept_matches_statsmodels():
    weights = make_weights(500)
    fit = jaxreg.mle(
        X, COUNTS, likelihood="poisson", weights=weights, cov="sandwich", intercept=False
    )
    expected = sm.GLM(COUNTS, X, sm.families.Poisson(), var_weights=weights).fit(
        cov_type="HC0", tol=1e-13
    )
    assert_allclose(fit.params, expected.params, 1e-7)
    assert_allclose(fit.stderr, expected.bse, 1e-6)


def test_poisson_intervals_match_scipy():
    fit = jaxreg.mle(X, COUNTS, likelihood="poisson")
    assert_allclose(
        fit.predict_interval(X), np.transpose(stats.poisson.interval(0.95, fit.predict(X)))
    )


@pytest.mark.parametrize("optimizer", ["gd", "momentum", "adam"])
def test_adaptive_step_size_converges_on_poisson(optimizer):
    fit = jaxreg.mle(X, COUNTS, likelihood="poisson", optimizer=optimizer)
    assert_allclose(fit.params, jaxreg.mle(X, COUNTS, likelihood="poisson").params, 1e-7)


def assert_matches_scipy(fit, compute_nll, actual, stderr):
    expected = optimize.minimize(compute_nll, actual + 0.01, method="BFGS", options={"gtol": 1e-7})
    assert_allclose(actual, expected.x, 1e-4, 1e-5)
    assert_allclose(fit.loglik, -expected.fun)
    assert_allclose(stderr, np.sqrt(np.diag(np.linalg.inv(approx_hess(actual, compute_nll)))), 1e-3)


def test_student_t_matches_scipy():
    def compute_nll(values):
        return -stats.t.logpdf(
            HEAVY_TAILED_Y, values[5], DESIGN @ values[:4], np.exp(values[4])
        ).sum()

    fit = jaxreg.mle(X, HEAVY_TAILED_Y, likelihood="student_t")
    actual = np.append(fit.params, [np.log(fit.sigma), fit.extra["df"]])
    stderr = np.append(fit.stderr, [fit.extra_stderr[name] for name in ("log_sigma", "df")])
    assert_matches_scipy(fit, compute_nll, actual, stderr)
    assert "df: " in fit.summary()


def test_heteroskedastic_matches_scipy_and_has_nominal_coverage():
    def sample_targets(X, eta):
        return eta + np.exp(0.8 * X[:, 0]) * np.random.default_rng(len(X)).normal(size=len(X))

    def compute_nll(values):
        return -stats.norm.logpdf(y, DESIGN @ values[:4], np.exp(DESIGN @ values[4:])).sum()

    y = sample_targets(X, ETA)
    fit = jaxreg.mle(X, y, likelihood="heteroskedastic")
    actual = np.append(fit.params, fit.extra["log_sigma"])
    assert_matches_scipy(
        fit, compute_nll, actual, np.append(fit.stderr, fit.extra_stderr["log_sigma"])
    )

    new_X = np.tile(X, (40, 1))
    new_y = sample_targets(new_X, np.tile(ETA, 40))
    lower, upper = fit.predict_interval(new_X, 0.9).T
    for is_selected in (new_X[:, 0] > 0.7, new_X[:, 0] < -0.7):
        assert ((lower < new_y) & (new_y < upper))[is_selected].mean() == pytest.approx(
            0.9, abs=0.04
        )

    homoskedastic_fit = jaxreg.mle(X, y)
    statistic = 2 * (fit.loglik - homoskedastic_fit.loglik)
    assert_allclose(
        fit.lr_test(homoskedastic_fit), [statistic, stats.chi2.sf(statistic, 3), 3], 1e-7
    )


def test_log_density_function_matches_scipy():
    def compute_logistic_log_density(y, eta, log_scale):
        z = (y - eta) * jnp.exp(-log_scale)
        return -z - 2 * jnp.logaddexp(0, -z) - log_scale

    def compute_nll(values):
        return -stats.logistic.logpdf(HEAVY_TAILED_Y, DESIGN @ values[:4], np.exp(values[4])).sum()

    fit = jaxreg.mle(X, HEAVY_TAILED_Y, likelihood=compute_logistic_log_density)
    actual = np.append(fit.params, fit.extra["log_scale"])
    assert_matches_scipy(
        fit, compute_nll, actual, np.append(fit.stderr, fit.extra_stderr["log_scale"])
    )


@pytest.mark.parametrize("optimizer", ["lbfgs", "gd"])
def test_separable_classes_warn_with_nan_stderr(optimizer):
    with pytest.warns(jaxreg.FitWarning, match="separable"):
        fit = jaxreg.mle(X, 1.0 * (X[:, 0] > 0), likelihood="bernoulli", optimizer=optimizer)
    assert not fit.ok and np.isnan(fit.stderr).all()


@pytest.mark.parametrize(
    ("name", "status"), [("bernoulli", Status.SEPARABLE), ("poisson", Status.NO_MAXIMUM)]
)
def test_group_of_zero_targets_has_no_maximum(name, status):
    is_in_group = np.arange(500) < 12
    with pytest.warns(jaxreg.FitWarning):
        fit = jaxreg.mle(
            np.c_[X[:, :2], is_in_group], GLM_CASES[name][0] * ~is_in_group, likelihood=name
        )
    assert fit.status == status


def test_target_outside_support_raises_with_row_index():
    with pytest.raises(ValueError, match=r"y holds 2\.0 at row 0.*bernoulli"):
        jaxreg.mle(X, np.append(2, CLASSES[1:]), likelihood="bernoulli")


@pytest.mark.parametrize("perturbation", [1, 1e-3])
def test_threaded_logistic_fit_matches_statsmodels(perturbation):
    X, eta = make_regression_data(70_001, 9, noise=0)
    X[:, 8] = X[:, 0] + perturbation * X[:, 8]
    y = 1.0 * (np.random.default_rng(0).random(len(X)) < special.expit(eta - eta.mean()))
    fit = jaxreg.mle(X, y, likelihood="bernoulli")
    expected = sm.Logit(y, add_intercept_column(X)).fit(disp=0)
    assert_allclose(fit.params, expected.params, 1e-7)
    assert_allclose(fit.stderr, expected.bse, 1e-6)


def test_poisson_jvp_matches_finite_difference(x64):
    def sum_results(X, y):
        fit = jaxreg.mle(X, y + 1, likelihood="poisson")
        return fit.params.sum() + fit.stderr.sum() + fit.loglik / 500

    direction = make_regression_data(500, seed=5)
    actual = jax.jit(lambda *primals: jax.jvp(sum_results, primals, direction)[1])(X, COUNTS)
    assert_allclose(
        actual, compute_finite_difference(sum_results, (X, COUNTS), direction, 1e-4), 1e-4
    )


def test_families_have_distinct_pytree_structures():
    structures = [jax.tree.structure(family()) for family in FAMILIES.values()]
    assert [structures.count(structure) for structure in structures] == [1] * len(FAMILIES)
