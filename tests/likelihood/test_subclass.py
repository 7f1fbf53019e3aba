"""A new likelihood is one subclass of `Likelihood`."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.special import log_ndtr, ndtr
from scipy.stats import logistic

import jaxreg
from jaxreg.likelihood.base import Likelihood, LocationScaleLikelihood
from jaxreg.likelihood.families import FAMILIES
from jaxreg.runtime.pytree import static
from tests.support import add_intercept_column, assert_allclose, make_regression_data

X, LATENT = make_regression_data(noise=1)
CLASSES = 1.0 * (np.median(LATENT) < LATENT)


class Probit(Likelihood):
    name: str = static(default="probit")

    is_log_concave = True
    no_maximum_status = jaxreg.Status.SEPARABLE
    support_message = "The probit likelihood takes 0 or 1."

    def compute_log_density(self, y, eta):
        return log_ndtr((2 * y - 1) * eta)

    def compute_mean(self, eta):
        return ndtr(eta)

    def is_outside_support(self, y):
        return (y != 0) & (y != 1)

    def is_separated(self, y, eta):
        return (2 * y - 1) * eta > 0


class LogisticNoise(LocationScaleLikelihood):
    name: str = static(default="logistic_noise")

    extra_names = ("log_sigma",)

    def compute_log_density(self, y, eta, log_sigma):
        z = (y - eta) * jnp.exp(-log_sigma)
        return -z - 2 * jnp.logaddexp(0, -z) - log_sigma


@pytest.fixture(autouse=True)
def register_families(monkeypatch):
    for family in (Probit, LogisticNoise):
        monkeypatch.setitem(FAMILIES, family.name, family)


def test_location_scale_subclass_does_not_inherit_gaussian_intervals():
    fit = jaxreg.mle(X, LATENT, likelihood="logistic_noise")
    assert_allclose(fit.loglik, logistic.logpdf(LATENT, fit.predict(X), fit.sigma).sum())
    with pytest.raises(ValueError, match='no interval for kind="observation"'):
        fit.predict_interval(X)


def test_probit_subclass_matches_statsmodels():
    fit = jaxreg.mle(X, CLASSES, likelihood="probit")
    expected = sm.Probit(CLASSES, add_intercept_column(X)).fit(disp=0, tol=1e-12)
    assert_allclose(fit.params, expected.params, 1e-7)
    assert_allclose(fit.stderr, expected.bse, 1e-6)
    assert_allclose([fit.loglik, fit.aic], [expected.llf, expected.aic])
    assert_allclose(fit.predict(X), expected.predict(), 1e-6)
    assert fit.likelihood == "probit" and "probit" in fit.summary()


def test_subclass_support_is_validated():
    with pytest.raises(ValueError, match=r"y holds 0\.5 at row 0.*probit"):
        jaxreg.mle(X, np.append(0.5, CLASSES[1:]), likelihood="probit")


def test_subclass_separation_is_detected():
    with pytest.warns(jaxreg.FitWarning, match="separable"):
        fit = jaxreg.mle(X, 1.0 * (X[:, 0] > 0), likelihood="probit")
    assert fit.status == jaxreg.Status.SEPARABLE


def test_subclass_rejects_inverse_link():
    with pytest.raises(ValueError, match=r"inverse_link applies only.*'probit'"):
        jaxreg.mle(X, CLASSES, likelihood="probit", inverse_link=jnp.exp)
