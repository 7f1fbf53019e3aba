"""Every option reaches a resampled fit, and the result equals a plain loop over the same draws."""

import jax
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg.numerics.sampling import draw_counts, make_sampling_units
from tests.properties.designs import assert_results_close
from tests.support import make_regression_data, make_weights

KEY = jax.random.key(7)
ROW_COUNT = 60
RESAMPLE_COUNT = 3
X, Y = make_regression_data(ROW_COUNT)
X[:, 2] = np.arange(ROW_COUNT) % 4
WEIGHTS = make_weights(ROW_COUNT) * (np.arange(ROW_COUNT) % 13 > 0)
CASES = {
    "ols": (
        jaxreg.ols,
        Y,
        {"ridge": 3, "intercept": False, "solver": "qr", "cov": "hc1", "lags": None},
    ),
    "mle": (
        jaxreg.mle,
        Y,
        {
            "likelihood": "student_t",
            "df": 4,
            "optimizer": optax.sgd(0.1),
            "tol": 1e-8,
            "start": [0, 0, 0, 0],
        },
    ),
    "tree": (
        jaxreg.regression_tree,
        Y,
        {"max_depth": None, "min_samples_leaf": 4, "categorical": [2], "min_gain": 0.01},
    ),
    "forest": (
        jaxreg.regression_forest,
        Y,
        {"max_features": None, "bootstrap": False, "n_trees": 2, "max_depth": 3},
    ),
}


def fit_repeated_rows(name, counts):
    """The fit to the rows repeated by `counts`."""
    function, y, options = CASES[name]
    index = np.repeat(np.arange(ROW_COUNT), counts)
    options = options | ({"key": KEY} if name == "forest" else {})
    return function(X[index], y[index], weights=WEIGHTS[index], **options)


def predict_all_rows(fit):
    return fit.predict(X)


@pytest.mark.parametrize("name", ["ols", "mle", "tree"])
def test_bootstrap_equals_explicit_loop(name):
    function, y, options = CASES[name]
    result = jaxreg.bootstrap(
        function,
        X,
        y,
        key=KEY,
        n_resamples=RESAMPLE_COUNT,
        statistic=predict_all_rows,
        weights=WEIGHTS,
        **options,
    )
    units = make_sampling_units(WEIGHTS > 0)
    draws = [draw_counts(jax.random.fold_in(KEY, i), units) for i in range(RESAMPLE_COUNT)]
    expected = np.stack([predict_all_rows(fit_repeated_rows(name, counts)) for counts in draws])
    assert_results_close(result.replicates, expected, 1e-6)


@pytest.mark.parametrize("name", ["ols", "tree", "forest"])
def test_cross_validation_equals_explicit_loop(name):
    function, y, options = CASES[name]
    result = jaxreg.cross_validate(function, X, y, key=KEY, folds=3, weights=WEIGHTS, **options)
    (folds,) = result.folds
    expected = []
    for fold in range(3):
        errors = (
            predict_all_rows(fit_repeated_rows(name, (folds != fold) & (folds >= 0))) - y
        ) ** 2
        expected.append(np.average(errors, weights=WEIGHTS * (folds == fold)))
    assert_results_close(result.fold_errors.ravel(), np.array(expected))


def test_draws_are_independent_of_padding_and_precision(x64):
    X, y = make_regression_data(70)

    def compute_squared_error(fit, X, y):
        return (fit.predict(X) - y) ** 2

    padded = jaxreg.cross_validate(jaxreg.ols, X, y, key=KEY)
    unpadded = jaxreg.cross_validate(jaxreg.ols, X, y, key=KEY, loss=compute_squared_error)
    np.testing.assert_array_equal(unpadded.folds, padded.folds)
    assert_results_close(unpadded.errors, padded.errors)

    def compute_wild_replicates(X, y):
        return jaxreg.bootstrap(jaxreg.ols, X, y, key=KEY, n_resamples=4, method="wild").replicates

    expected = compute_wild_replicates(X, y)
    with jax.enable_x64(False):
        assert_results_close(jax.jit(compute_wild_replicates)(X, y), expected, 1e-4)
