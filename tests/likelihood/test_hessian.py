"""The choice between the Gram and whitened forms of the Hessian."""

import jax
import numpy as np
from scipy.special import expit

import jaxreg
from tests.support import add_intercept_column, assert_allclose, index_batch, make_regression_data


def test_traced_hessian_is_accurate_for_each_conditioning_in_batch(x64):
    X, latent = make_regression_data(500, noise=2)
    y = 1.0 * (latent > np.median(latent))
    nearly_collinear = np.column_stack([X[:, :2], X[:, 0] + 1e-7 * X[:, 2]])
    batch = np.stack([X, nearly_collinear])
    fits = jax.vmap(lambda X: jaxreg.mle(X, y, likelihood="bernoulli"))(batch)

    for index, features in enumerate(batch):
        fit = index_batch(fits, index)
        design = add_intercept_column(features)
        mean = expit(design @ np.asarray(fit.params))
        factor = np.linalg.qr(np.sqrt(mean * (1 - mean))[:, None] * design, mode="r")
        assert fit.ok
        assert_allclose(fit.stderr, np.linalg.norm(np.linalg.inv(factor), axis=1), 1e-6)
