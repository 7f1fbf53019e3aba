"""Custom fit, statistic and loss functions, and calls whose resamples would not vary."""

from functools import partial, wraps

import jax
import pytest

import jaxreg
from tests.support import assert_allclose, make_regression_data

KEY = jax.random.key(0)
X, Y = make_regression_data()
bootstrap = partial(jaxreg.bootstrap, key=KEY, n_resamples=20)
cross_validate = partial(jaxreg.cross_validate, key=KEY)


def test_statistic_sees_updated_closure_without_recompiling(compiled):
    slopes = bootstrap(jaxreg.ols, X, Y).replicates[:, 1:]

    def predict_at_point(fit):
        return scale * fit.coef @ point

    for scale, point in [(1.0, X[0]), (2.5, X[1])]:
        compiled.clear()
        result = bootstrap(jaxreg.ols, X, Y, statistic=predict_at_point)
        assert_allclose(result.replicates, scale * slopes @ point)
        assert_allclose(result.estimate, scale * jaxreg.ols(X, Y).coef @ point)
    assert_allclose(
        bootstrap(jaxreg.ols, X, Y, statistic=lambda fit: predict_at_point(fit)).stderr,
        result.stderr,
    )
    assert compiled == []


def test_custom_fit_and_loss_see_updated_closure():
    def fit_ridge(X, y, counts):
        return jaxreg.ols(X, y, counts=counts, ridge=ridge)

    def compute_loss(fit, X, y):
        return factor * (fit.predict(X) - y) ** 2

    for ridge, factor in [(1.0, 1.0), (500.0, 3.0)]:
        expected = factor * cross_validate(jaxreg.ols, X, Y, ridge=ridge).error
        assert_allclose(cross_validate(fit_ridge, X, Y, loss=compute_loss).error, expected)


@pytest.mark.parametrize("resample", [bootstrap, cross_validate])
@pytest.mark.parametrize("decorate", [lambda function: function, jax.jit, wraps(jaxreg.ols)])
def test_custom_fit_that_ignores_counts_raises(resample, decorate):
    with pytest.raises(ValueError, match="does not depend on its counts"):
        resample(decorate(lambda X, y, counts=None: jaxreg.ols(X, y)), X, Y)


def test_wild_bootstrap_of_an_interpolating_fit_raises():
    with pytest.raises(ValueError, match="interpolates"):
        bootstrap(jaxreg.regression_tree, X, Y, method="wild")


def test_grid_accepts_none():
    grid = {"lags": [None], "ridge": [0.0, 9.0]}
    result = cross_validate(jaxreg.ols, X, Y, grid=grid)
    assert_allclose(result.errors[1], cross_validate(jaxreg.ols, X, Y, ridge=9.0).error)
