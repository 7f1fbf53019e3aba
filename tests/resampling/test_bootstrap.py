"""`bootstrap`, against sandwich estimators, SciPy and nominal coverage."""

import jax
import numpy as np
import pytest
import scipy.stats

import jaxreg
from tests.support import assert_allclose, make_regression_data

KEY = jax.random.key(0)
X, y = make_regression_data()


def bootstrap_ols(X, y, **options):
    return jaxreg.bootstrap(jaxreg.ols, X, y, key=KEY, n_resamples=2000, **options)


def test_row_and_wild_stderr_match_sandwich_for_any_batch_size():
    heteroskedastic_y = y + X[:, 0] * np.random.default_rng(1).normal(size=len(y))
    sandwich = jaxreg.ols(X, heteroskedastic_y, cov="hc1").stderr
    row_bootstrap = bootstrap_ols(X, heteroskedastic_y)
    assert_allclose(row_bootstrap.stderr, sandwich, 0.1)
    assert_allclose(bootstrap_ols(X, heteroskedastic_y, method="wild").stderr, sandwich, 0.05)
    assert_allclose(
        bootstrap_ols(X, heteroskedastic_y, batch_size=7).replicates, row_bootstrap.replicates
    )


def test_cluster_bootstrap_matches_clustered_stderr():
    groups = np.arange(len(y)) // 2
    clustered = bootstrap_ols(X[groups], y[groups], groups=groups.astype(str))
    assert_allclose(
        clustered.stderr,
        jaxreg.ols(X[groups], y[groups], cov="cluster", groups=groups).stderr,
        0.15,
    )
    assert (clustered.stderr > 1.2 * bootstrap_ols(X[groups], y[groups]).stderr).all()


def test_unidentified_replicates_are_excluded_and_counted():
    sparse_X = np.column_stack([X[:, :2], np.arange(len(y)) < 2])
    result = bootstrap_ols(sparse_X, 1 + X[:, 0] + 50 * sparse_X[:, 2] + np.sin(y))
    assert list(result.n_used[:3]) == [2000] * 3
    assert_allclose(result.n_used[3] / 2000, 1 - 0.98**100, 0.03)
    assert np.nanmin(result.replicates[:, 3]) > 45 and result.conf_int()[3, 0] > 45
    assert f"{result.n_used[3]:,}" in result.summary() and "left out" in result.summary()


def test_bca_matches_scipy_and_ignores_zero_weight_rows():
    skewed = np.random.default_rng(3).lognormal(size=40)
    padded = np.append(skewed, np.full(60, np.nan))
    weights = 1.0 * (np.arange(100) < 40)
    actual = bootstrap_ols(X[:, :0], padded, weights=weights, statistic=lambda fit: fit.intercept)
    scipy_result = scipy.stats.bootstrap([skewed], np.mean, n_resamples=9)
    scipy_result.bootstrap_distribution = actual.replicates
    for kind, scipy_method in (("bca", "BCa"), ("percentile", "percentile")):
        expected = scipy.stats.bootstrap(
            [skewed], np.mean, n_resamples=0, bootstrap_result=scipy_result, method=scipy_method
        )
        assert_allclose(actual.conf_int(kind=kind), np.array(expected.confidence_interval))
    assert_allclose(actual.stderr, skewed.std() / 40**0.5, 0.05)


def test_intervals_have_nominal_coverage():
    rng = np.random.default_rng(5)
    is_covered = []
    for seed in range(200):
        X = rng.normal(size=(100, 3))
        y = X.sum(1) + rng.normal(size=100)
        result = jaxreg.bootstrap(jaxreg.ols, X, y, key=jax.random.key(seed), n_resamples=2000)
        for kind in ("percentile", "bca"):
            lower, upper = result.conf_int(0.9, kind=kind)[1:].T
            is_covered.append((lower < 1) & (upper > 1))
    assert_allclose(np.reshape(is_covered, (200, 2, 3)).mean((0, 2)), [0.9, 0.9], atol=0.035)


def test_failed_fits_are_counted():
    x = np.arange(12.0)
    result = jaxreg.bootstrap(
        jaxreg.mle, x, (x > 5) ^ np.isin(x, [4, 7]), key=KEY, n_resamples=60, likelihood="bernoulli"
    )
    assert 0 < result.n_failed < 60 and (result.n_used == 60 - result.n_failed).all()
    assert np.nanmax(result.replicates[:, 1]) < 10


def test_bootstrap_accepts_string_class_labels():
    labels = np.where(X[:, 1] > 1, "high", "low")
    result = jaxreg.bootstrap(jaxreg.classification_tree, X, labels, key=KEY, n_resamples=10)
    assert_allclose(result.replicates, np.tile([0, 1, 0], (10, 1)))


def test_bootstrap_under_jit_equals_eager(x64):
    actual = jax.jit(lambda X, y: bootstrap_ols(X, y).stderr)(X, y)
    assert_allclose(actual, bootstrap_ols(X, y).stderr)


def test_invalid_input_raises_value_error():
    with pytest.raises(ValueError, match="NaN at row 3"):
        bootstrap_ols(X, np.where(np.arange(100) == 3, np.nan, y))
    with pytest.raises(ValueError, match="needs groups"):
        bootstrap_ols(X, y, method="cluster")
