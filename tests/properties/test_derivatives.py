"""Forward and reverse derivatives of float results agree with central differences, or are NaN."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxreg
from tests.properties.designs import SHAPES, draw_dataset, get_results

pytestmark = pytest.mark.usefixtures("x64")
STEP = 1e-7
INFERENCE_FIELDS = ("params", "stderr", "cov", "sigma", "loglik", "aic", "bic", "pvalues")


def make_checker(compute_results):
    """A function that checks the derivatives at some inputs, and returns the finite ones' names."""
    evaluate = jax.jit(compute_results)

    @jax.jit
    def differentiate(inputs, directions, cotangents):
        """Each forward derivative, and their projection on `cotangents` by reverse mode."""
        _, compute_vjp = jax.vjp(compute_results, *inputs)
        projected = compute_vjp(cotangents)
        reverse = [jnp.vdot(a, b) for a, b in zip(projected, directions, strict=True)]
        return jax.jvp(compute_results, inputs, directions)[1], sum(reverse)

    def check(inputs, seed):
        rng = np.random.default_rng(seed)
        inputs = tuple(inputs)
        # Relative, so that a zero weight or ridge stays zero.
        directions = tuple(a * rng.normal(size=np.shape(a)) for a in inputs)
        samples = [
            jax.device_get(
                evaluate(*(a + k * STEP * d for a, d in zip(inputs, directions, strict=True)))
            )
            for k in range(-2, 3)
        ]
        cotangents = jax.tree.map(lambda a: rng.normal(size=a.shape), samples[2])
        forward, reverse = jax.device_get(differentiate(inputs, directions, cotangents))
        finite_names = set()
        for name, actual in forward.items():
            values = np.array([sample[name] for sample in samples])
            with np.errstate(invalid="ignore"):  # central differences of fourth order
                expected = np.tensordot([1, -8, 0, 8, -1], values, 1) / (12 * STEP)
            is_defined = np.isfinite(expected) & ~np.isnan(actual)
            finite_names |= {name} if is_defined.all() else set()
            if name == "stderr":  # sqrt is not differentiable at 0: a penalized constant column
                is_defined &= values[2] > 0
            magnitude = np.abs([expected, values[2]])[:, is_defined].max(initial=1e-4)
            assert (np.abs(actual - expected)[is_defined] <= 1e-4 * magnitude).all(), name
        if np.isfinite(reverse):
            terms = [np.nansum(forward[name] * cotangents[name]) for name in forward]
            assert abs(reverse - sum(terms)) <= 1e-8 * np.abs(terms).sum()
        return finite_names | ({"reverse"} if np.isfinite(reverse) else set())

    return check


def compute_ols_results(cov, X, y, weights, ridge):
    fit = jaxreg.ols(X, y, weights=weights, ridge=ridge, cov=cov)
    results = get_results(fit, (*INFERENCE_FIELDS, "r2", "r2_adj", "df_resid"))
    return results | {
        "predict": fit.predict(X[:2] + 1),
        "interval": fit.predict_interval(X[:2] + 1),
    }


@pytest.mark.parametrize(
    ("shape", "cov"), [("tall", "hc3"), ("square", "classical"), ("wide", "hc1")]
)
def test_ols_derivatives_match_finite_differences(shape, cov):
    check = make_checker(partial(compute_ols_results, cov))

    @given(draw_dataset(shape), st.integers(0, 99))
    def check_dataset(data, seed):
        finite_names = check(data, seed)
        if data.ridge > 0 and data.weights.all():
            assert {"params", "stderr", "sigma", "predict", "interval"} <= finite_names
            # A t quantile near 0 degrees of freedom overflows, and a constant column has t = 0 / 0.
            assert "reverse" in finite_names or shape == "wide" or not np.ptp(data.X, 0).all()

    check_dataset()


@pytest.mark.parametrize("intercept", [False, True])
def test_wide_coefficients_have_first_and_second_derivatives(intercept):
    def compute_results(X, y, weights, ridge):
        def sum_slopes(X):
            return jaxreg.ols(X, y, weights=weights, ridge=ridge, intercept=intercept).coef.sum()

        return dict(zip(("value", "gradient"), jax.value_and_grad(sum_slopes)(X), strict=True))

    check = make_checker(compute_results)

    @settings(max_examples=12)
    @given(draw_dataset("wide", ("none", "collinear", "zero weights")), st.integers(0, 99))
    def check_dataset(data, seed):
        # Without a ridge, the solution is discontinuous in a weight of zero.
        is_continuous = data.ridge > 0 or data.weights.all()
        assert check(data, seed) == ({"value", "gradient", "reverse"} if is_continuous else set())

    check_dataset()


def test_collinear_columns_have_nan_derivatives_and_other_inputs_keep_theirs():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 5))
    y = rng.normal(size=40)
    X[:, 4] = X[:, 0]

    def sum_params(X, y):
        return jaxreg.ols(X, y).params.sum()

    X_gradient, y_gradient = jax.jit(jax.grad(sum_params, (0, 1)))(X, y)
    assert np.isnan(X_gradient).all(0).tolist() == [True, False, False, False, True]
    direction = np.zeros_like(X)
    direction[:, 2] = y
    difference = (sum_params(X + STEP * direction, y) - sum_params(X - STEP * direction, y)) / STEP
    np.testing.assert_allclose(X_gradient[:, 2] @ y, difference / 2, rtol=1e-6)
    forward = jax.jit(lambda X, y: jax.jvp(partial(sum_params, X), (y,), (y,))[1])(X, y)
    np.testing.assert_allclose([forward, y_gradient @ y], sum_params(X, y))


def compute_derived_results(X, y, weights, ridge):
    fit = jaxreg.ols(X, y[:, 0], weights=weights, ridge=ridge)
    path = jaxreg.ridge_path(X, y, weights=weights, ridges=[ridge, 2 * ridge + 1])
    results = vars(fit.diagnostics(X, y[:, 0], weights=weights)).copy()
    tests = {name: results.pop(name) for name in ("breusch_pagan", "jarque_bera")}
    tests["f_test"] = fit.f_test(np.eye(6)[2:4])
    results |= {name: jnp.stack(test[:2]) for name, test in tests.items()}
    return results | {f"path {name}": getattr(path, name) for name in ("params", "df", "gcv")}


def test_diagnostics_and_path_derivatives_match_finite_differences():
    check = make_checker(compute_derived_results)

    @settings(max_examples=8)
    @given(draw_dataset("tall", ("none",)), st.integers(0, 99))
    def check_dataset(data, seed):
        finite_names = check(data, seed)
        assert {"leverage", "loo_error", "correlation", "path gcv", "path params"} <= finite_names
        assert not {"vif", "condition_number", "breusch_pagan"} & finite_names

    check_dataset()


def compute_mle_results(options, X, y, weights, scale):
    def compute_logistic_density(y, eta, log_scale):
        z = (y - eta) * jnp.exp(-log_scale)
        return -z - (2 + scale) * jnp.logaddexp(0, -z) - log_scale

    options = {"likelihood": compute_logistic_density} | options
    if options["likelihood"] == "student_t":
        options["df"] = 5 + scale
    fit = jaxreg.mle(X[:, 1:3], y[:, 0], weights=weights, **options)
    results = get_results(fit, (*INFERENCE_FIELDS, "distance"))
    results |= {f"extra {name}": value for name, value in fit.extra.items()}
    results |= {f"stderr {name}": value for name, value in fit.extra_stderr.items()}
    return results | {"interval": fit.predict_interval(X[:2, 1:3], kind="mean")}


@pytest.mark.parametrize(
    "options",
    [
        {"likelihood": "gaussian", "cov": "sandwich", "sigma": "joint"},
        {"likelihood": "heteroskedastic"},
        {"likelihood": "student_t", "intercept": False, "cov": "sandwich"},
        {},
    ],
    ids=lambda options: options.get("likelihood", "custom"),
)
def test_mle_derivatives_match_finite_differences(options):
    check = make_checker(partial(compute_mle_results, options | {"tol": 1e-13}))

    @settings(max_examples=10)
    @given(draw_dataset("tall", ("none", "zero weights")), st.integers(0, 99))
    def check_dataset(data, seed):
        finite_names = check(data, seed)
        assert {"params", "stderr", "loglik", "interval"} <= finite_names
        assert "distance" not in finite_names

    check_dataset()


def test_unconverged_mle_has_nan_derivatives():
    rng = np.random.default_rng(0)
    X = rng.normal(size=SHAPES["tall"])
    y = rng.normal(size=40)

    def sum_params(y, rate, max_steps, tol):
        return jaxreg.mle(X, y, learning_rate=rate, max_steps=max_steps, tol=tol).params.sum()

    differentiate = jax.jit(jax.grad(sum_params, (0, 1)))
    assert all(np.isnan(gradient).all() for gradient in differentiate(y, 0.1, 10, 1e-10))
    assert np.isnan(differentiate(y, 0.1, 10_000, 0.1)[1])
    y_gradient, rate_gradient = differentiate(y, 0.1, 10_000, 1e-10)
    np.testing.assert_allclose([y_gradient @ y, rate_gradient], [jaxreg.ols(X, y).params.sum(), 0])


@pytest.mark.parametrize("function", [jaxreg.ols, jaxreg.mle])
def test_grad_of_vmap_satisfies_scaling_identities(function):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 2))
    y = rng.normal(size=(2, 40))

    def sum_params(X, y):
        return jax.vmap(lambda y: function(X, y).params)(y).sum()

    X_gradient, y_gradient = jax.jit(jax.grad(sum_params, (0, 1)))(X, y)
    # The parameters are proportional to y, and the slopes to the inverse of X.
    params = np.linalg.lstsq(np.c_[np.ones(40), X], y.T)[0]
    np.testing.assert_allclose(
        [np.vdot(y_gradient, y), np.vdot(X_gradient, X)], [params.sum(), -params[1:].sum()]
    )
