"""The minimum-norm solution, and inference that is undefined for the data."""

import jax
import numpy as np
import pytest

import jaxreg
from tests.support import add_intercept_column, assert_allclose, make_regression_data

RNG = np.random.default_rng(0)
WIDE_X = RNG.normal(size=(30, 80)) / np.arange(1, 81)
WIDE_Y = RNG.normal(size=30)
GROUPS = np.arange(100) % 4
INDICATORS = np.eye(4)[GROUPS][:, 1:]
Y = make_regression_data()[1]


@pytest.mark.parametrize("shape", [(500, 2000), (1000, 600)])
def test_large_rank_deficient_fit_equals_pseudoinverse_solution(shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    y = rng.normal(size=shape[0])
    X[:, -1] = X[:, 0]
    assert_allclose(
        jaxreg.ols(X, y).coef, np.linalg.lstsq(X - X.mean(0), y - y.mean(), 1e-11)[0], 0, 1e-11
    )


def test_ols_ridge_path_and_mle_give_the_pseudoinverse_solution():
    expected = np.linalg.pinv(WIDE_X) @ WIDE_Y
    assert_allclose(jaxreg.ols(WIDE_X, WIDE_Y, intercept=False).coef, expected, 0, 1e-11)
    assert_allclose(
        jaxreg.ridge_path(WIDE_X, WIDE_Y, ridges=[0], intercept=False).coef[0], expected, 0, 1e-11
    )
    with pytest.warns(jaxreg.FitWarning, match="unbounded"):
        fit = jaxreg.mle(WIDE_X, WIDE_Y, intercept=False, trace=True)
    assert_allclose([fit.coef, fit.trace.params[-1]], [expected, expected], 0, 1e-10)


@pytest.mark.parametrize("power", [-80, -40, -20, 0, 30])
def test_minimum_norm_solution_does_not_mix_differently_scaled_columns(power):
    X, y = make_regression_data()
    indicators = np.eye(3)[np.arange(100) % 3]
    scale = 2.0**power
    fit = jaxreg.ols(np.c_[X[:, 0] * scale, indicators, X[:, 1] * scale, X[:, 1] * 2 * scale], y)
    first, second, *means = np.linalg.lstsq(np.c_[X[:, :2], indicators], y)[0]
    assert fit.rank == 5
    assert_allclose(
        fit.coef,
        np.r_[first / scale, means - np.mean(means), np.array([1, 2]) * second / scale / 5],
    )


@pytest.mark.parametrize("start", [None, np.linspace(-1, 1, 31)])
def test_compare_on_raw_columns_uses_the_limit_of_gradient_descent(start):
    X = RNG.normal(size=(12, 30)) + 1
    y = WIDE_Y[:12]
    result = jaxreg.compare(X, y, optimizers=["gd"], standardize=False, start=start)
    origin = np.zeros(31) if start is None else start
    expected = origin + np.linalg.pinv(add_intercept_column(X)) @ (
        y - add_intercept_column(X) @ origin
    )
    assert_allclose(result["closed form"].fit.params, expected, 0, 1e-12)
    assert_allclose(result["closed form"].fit.predict(X), y)
    assert result["gd"].error < 1e-10 and "interpolates" in str(result)


def test_stderr_is_nan_when_clusters_equal_the_regressor():
    fit = jaxreg.ols(INDICATORS, Y, cov="cluster", groups=GROUPS)
    results = [fit.stderr, fit.pvalues, fit.cov, fit.predict_interval(INDICATORS, kind="mean")]
    assert all(np.isnan(values).all() for values in [*results, fit.f_test("X[0]").pvalue])
    assert "clusters that determine" in fit.message and "fitted exactly" in fit.summary()


def test_sandwich_stderr_is_nan_for_singleton_indicator():
    X = np.eye(3)[np.r_[0, 1 + np.arange(99) % 2]]
    fits = [
        jaxreg.ols(X, Y, intercept=False, cov="hc1"),
        jaxreg.mle(X, Y, intercept=False, cov="sandwich"),
        jaxreg.mle(X, Y**2, intercept=False, cov="sandwich", likelihood="poisson"),
    ]
    assert [np.isnan(fit.stderr).tolist() for fit in fits] == [[True, False, False]] * 3


def test_more_restrictions_than_clusters_raises():
    fit = jaxreg.ols(make_regression_data()[0], Y, cov="cluster", groups=np.arange(100) % 3)
    assert 0 < fit.f_test(np.eye(4)[2:]).pvalue < 1
    with pytest.raises(ValueError, match=r"3 independent rows.*3 clusters can test at most 2"):
        fit.f_test(np.eye(4)[1:])


def test_cluster_bootstrap_stderr_is_nan_for_cluster_means():
    result = jaxreg.bootstrap(jaxreg.ols, INDICATORS, Y, groups=GROUPS, key=jax.random.key(0))
    assert np.isnan(result.stderr).all() and np.isnan(result.conf_int()).all()
    assert "do not vary" in result.message
