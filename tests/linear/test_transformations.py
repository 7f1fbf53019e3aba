"""`ols` and its methods under `jit`, `vmap` and `grad`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import jaxreg
from tests.support import (
    assert_allclose,
    compute_finite_difference,
    index_batch,
    make_regression_data,
    make_weights,
)


def test_vmap_gives_each_batch_element_its_own_status(x64):
    X, y = (
        np.stack(a)
        for a in zip(*(make_regression_data(seed=seed) for seed in range(4)), strict=True)
    )
    X[1, 5, 0] = np.nan
    X[2, :, 2] = X[2, :, 1]
    X[3, :, 2] = X[3, :, 1] + 1e-6 * X[3, :, 2]
    fits = jax.jit(jax.vmap(lambda X, y: jaxreg.ols(X, y, cov="hc3")))(X, y)
    assert fits.status.tolist() == [0, jaxreg.Status.NOT_FINITE, 0, 0]
    assert np.isnan(fits.params[1]).all() and fits.rank[2] == 3
    for i in (0, 2, 3):
        expected = jaxreg.ols(X[i], y[i], cov="hc3")
        assert_allclose(fits.params[i], expected.params)
        assert_allclose(index_batch(fits, i).stderr[:2], expected.stderr[:2], 1e-7)
    assert_allclose(fits.predict(X[0])[0], index_batch(fits, 0).predict(X[0]))


def test_inference_under_jit_equals_eager(x64):
    def compute_inference(X, y, groups):
        fit = jaxreg.ols(X, y, cov="cluster", groups=groups)
        return fit.pvalues, fit.conf_int(), fit.f_test(np.eye(4)[1:]), fit.predict_interval(X)

    data = *make_regression_data(), 7 * (np.arange(100) % 9)
    jax.tree.map(assert_allclose, jax.jit(compute_inference)(*data), compute_inference(*data))


def compute_outputs(X, y, weights, ridge):
    fit = jaxreg.ols(X, y, weights=weights, ridge=ridge, cov="hc1")
    scalars = jnp.stack([fit.sigma, fit.r2, fit.loglik])
    return jnp.concatenate([fit.params, fit.stderr, scalars, fit.predict(X)[:2]])


BALANCED_DESIGN = np.array(list(itertools.product([-1.0, 1], repeat=3)) * 12)


@pytest.fixture(scope="module")
def jacobian():
    return jax.jit(jax.jacrev(compute_outputs, (0, 1, 2, 3)))


@pytest.mark.parametrize(
    ("X", "weights"),
    [(make_regression_data(96)[0], make_weights(96)), (BALANCED_DESIGN, np.ones(96))],
)
def test_derivatives_match_finite_differences(x64, jacobian, X, weights):
    inputs = (X, make_regression_data(96)[1], weights, np.float64(0.5))
    rng = np.random.default_rng(0)
    direction = tuple(rng.normal(size=a.shape) for a in inputs)
    actual = sum(
        np.tensordot(j, d, d.ndim) for j, d in zip(jacobian(*inputs), direction, strict=True)
    )
    assert_allclose(
        actual, compute_finite_difference(compute_outputs, inputs, direction), 1e-5, 1e-8
    )


def test_second_derivative_in_ridge_matches_closed_form(x64):
    X, y = make_regression_data()

    def compute_slope(ridge):
        return jaxreg.ols(X[:, 0], y, ridge=ridge).coef[0]

    x = X[:, 0] - X[:, 0].mean()
    assert_allclose(
        jax.jit(jax.jacfwd(jax.jacfwd(compute_slope)))(2.0), 2 * (x @ y) / (x @ x + 2) ** 3
    )


@pytest.mark.parametrize("fit", [jaxreg.ols, jaxreg.mle])
def test_jit_allocates_no_temporary_of_the_size_of_x(fit, x64):
    n = 400_000 if jax.default_backend() == "cpu" else 100_000_000  # a GPU's blocks are long
    X = jax.ShapeDtypeStruct((n, 20), float)
    y = jax.ShapeDtypeStruct((n,), float)
    program = jax.jit(lambda X, y: fit(X, y).params).lower(X, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * X.size / 4


def test_chunked_vmap_handles_one_collinear_batch_element(x64):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 100, 3))
    y = rng.normal(size=(1500, 100))
    X[700, :, 2] = X[700, :, 1]
    fits = jax.jit(jax.vmap(lambda X, y: jaxreg.ols(X, y, cov="hc3")))(X, y)
    assert np.flatnonzero(fits.rank != 4).tolist() == [700]
    for i in (0, 699, 1499):
        expected = sm.OLS(y[i], sm.add_constant(X[i])).fit()
        assert_allclose(fits.params[i], expected.params)
        assert_allclose(fits.stderr[i], expected.HC3_se)


def test_interval_derivative_is_correct_at_diagonal_covariance(x64):
    X, y = make_regression_data()
    X = X + X[:, :1]

    def compute_width(ridge):
        return jnp.diff(jaxreg.ols(X, y, ridge=ridge).predict_interval(X[0], kind="mean"))[0]

    step = 1e-4
    expected = (4 * compute_width(step) - 3 * compute_width(0.0) - compute_width(2 * step)) / (
        2 * step
    )
    assert_allclose(jax.grad(compute_width)(0.0), expected, rtol=1e-5)


@pytest.mark.parametrize("p", [24, 29])
def test_predict_with_many_columns_is_correct_eagerly_and_under_vmap_and_grad(x64, p):
    X, y = make_regression_data(p=p)
    fit = jaxreg.ols(X, y)
    expected = sm.OLS(y, sm.add_constant(X)).fit()
    assert_allclose(fit.predict(X), expected.fittedvalues)
    batch = jax.tree.map(lambda a: jnp.stack([a, a]), fit)
    assert_allclose(jax.vmap(lambda element: element.predict(X))(batch)[1], expected.fittedvalues)
    assert_allclose(jax.vmap(fit.predict)(X.reshape(4, 25, p)).ravel(), expected.fittedvalues)
    assert_allclose(jax.vmap(jax.grad(fit.predict))(X)[7], expected.params[1:])
    X[3, -6] = np.inf
    with pytest.raises(ValueError, match="row 3"):
        fit.predict(X)
