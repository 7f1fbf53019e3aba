"""The caller's likelihood, inverse link, optax transformation and schedule."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from jax.scipy.special import log_ndtr, ndtr
from scipy import optimize, stats

import jaxreg
from jaxreg.likelihood.custom import trace_likelihood
from tests.support import (
    add_intercept_column,
    assert_allclose,
    compute_finite_difference,
    make_regression_data,
)

X, Y = make_regression_data()
DESIGN = add_intercept_column(X)
COUNTS = 1.0 * np.random.default_rng(1).poisson(np.exp(1 + X[:, 0] / 2))
huber_options = {"delta": 1.0}


def compute_huber_log_density(y, eta):
    return -jnp.sqrt(huber_options["delta"] ** 2 + (y - eta) ** 2)


def compute_poisson_log_density(y, eta):
    return y * eta - jnp.exp(eta)


def solve_huber(delta):
    return optimize.least_squares(
        lambda beta: DESIGN @ beta - Y,
        np.zeros(4),
        loss="soft_l1",
        f_scale=delta,
        xtol=1e-15,
        ftol=1e-15,
        gtol=1e-15,
    ).x


def test_likelihood_reads_new_values_and_compiles_once(monkeypatch, compiled):
    assert_allclose(
        jaxreg.mle(X, Y, likelihood=compute_huber_log_density).params, solve_huber(1), 1e-5
    )
    compiled.clear()
    monkeypatch.setitem(huber_options, "delta", 0.2)
    assert_allclose(
        jaxreg.mle(X, Y, likelihood=compute_huber_log_density).params, solve_huber(0.2), 1e-5
    )
    fit = jaxreg.mle(X, Y, likelihood=lambda y, eta: compute_huber_log_density(y, eta))
    assert_allclose(fit.params, solve_huber(0.2), 1e-5)
    assert compiled == []
    assert_allclose(fit.predict(X), DESIGN @ fit.params)


def test_custom_derivative_rule_reads_new_values():
    def trace_with(factor):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], factor * tangents[0]))
        likelihood = trace_likelihood(lambda y, eta: -(identity(y - eta) ** 2), np.dtype("float32"))
        return likelihood.log_density.jaxpr

    assert trace_with(1.0) == trace_with(1.0) != trace_with(2.0)


def test_gradient_in_closed_over_value_matches_finite_difference(x64):
    def sum_params(delta):
        return jaxreg.mle(
            X, Y, likelihood=lambda y, eta: -jnp.sqrt(delta**2 + (y - eta) ** 2)
        ).params.sum()

    expected = compute_finite_difference(
        lambda delta: solve_huber(delta).sum(), (1.0,), (1.0,), 1e-2
    )
    assert_allclose(jax.jit(jax.grad(sum_params))(1.0), expected, 1e-3)


def test_predict_mean_requires_inverse_link(tmp_path):
    expected = sm.Poisson(COUNTS, DESIGN).fit(disp=0, tol=1e-12).predict()
    fit = jaxreg.mle(X, COUNTS, likelihood=compute_poisson_log_density)
    assert_allclose(fit.predict(X, kind="linear"), np.log(expected), 1e-7)
    with pytest.raises(ValueError, match="inverse_link"):
        fit.predict(X)

    for link in (jnp.exp, lambda eta: jnp.e**eta):
        fit = jaxreg.mle(X, COUNTS, likelihood=compute_poisson_log_density, inverse_link=link)
        assert_allclose(fit.predict(X), expected, 1e-7)
        jaxreg.save(fit, tmp_path / "fit")
        loaded = jaxreg.load(tmp_path / "fit")
        if link is not jnp.exp:
            with pytest.raises(ValueError, match="with_inverse_link"):
                loaded.predict(X)
            loaded = loaded.with_inverse_link(link)
        assert_allclose(
            loaded.predict_interval(X, kind="mean"), fit.predict_interval(X, kind="mean")
        )


def test_inverse_link_captures_values_at_fit_time(x64):
    def fit_with(scale):
        options = {
            "likelihood": compute_poisson_log_density,
            "inverse_link": lambda e: scale[0] * e,
        }
        return jaxreg.mle(X, COUNTS, **options)

    fit = fit_with(scale := [2.0])
    eta = fit.predict(X, kind="linear")
    scale[0] = 5.0
    assert_allclose(fit.predict(X), 2 * eta)
    assert_allclose(
        jax.vmap(fit_with)(np.array([[1.0], [3.0]])).predict(X), np.stack([eta, 3 * eta]), 1e-7
    )


def test_schedule_with_python_control_flow_raises_type_error():
    with pytest.raises(TypeError, match="learning_rate schedule"):
        jaxreg.mle(X, Y, learning_rate=lambda step: 0.5 if step < 10 else 0.1)


def test_probit_function_matches_statsmodels():
    y = 1.0 * (COUNTS > 2)
    fit = jaxreg.mle(X, y, likelihood=lambda y, eta: log_ndtr((2 * y - 1) * eta), inverse_link=ndtr)
    assert_allclose(fit.predict(X), sm.Probit(y, DESIGN).fit(disp=0, tol=1e-12).predict(), 1e-6)


def test_cross_validation_without_an_inverse_link_raises():
    with pytest.raises(ValueError, match="inverse_link"):
        jaxreg.cross_validate(
            jaxreg.mle, X, COUNTS, key=jax.random.key(0), likelihood=compute_poisson_log_density
        )


def test_non_smooth_likelihood_warns():
    with pytest.warns(jaxreg.FitWarning, match="must be smooth"):
        jaxreg.mle(X, Y, likelihood=lambda y, eta: -jnp.abs(y - eta))


def run_reference_descent(learning_rates):
    """The parameters after each step of gradient descent on half the mean squared error."""
    iterates = [np.zeros(4)]
    for rate in learning_rates:
        iterates.append(iterates[-1] - rate * DESIGN.T @ (DESIGN @ iterates[-1] - Y) / len(Y))
    return np.array(iterates)


def record_trace(**options):
    with pytest.warns(jaxreg.FitWarning, match="within max_steps"):
        return jaxreg.mle(X, Y, standardize=False, trace=True, **{"max_steps": 5} | options).trace


def test_new_optax_transformation_compiles_nothing(compiled):
    record_trace(optimizer=optax.sgd(0.001))
    compiled.clear()
    assert_allclose(
        record_trace(optimizer=optax.sgd(0.002)).params,
        run_reference_descent([0.002] * 5),
        atol=1e-13,
    )
    assert compiled == []


def test_schedule_matches_reference_descent():
    trace = record_trace(learning_rate=optax.exponential_decay(0.004, 1, 0.5))
    assert_allclose(trace.params, run_reference_descent(0.004 * 0.5 ** np.arange(5)), 1e-6, 1e-13)


def test_optax_line_search_converges():
    assert_allclose(
        jaxreg.mle(X, Y, optimizer=optax.lbfgs(), tol=1e-7).params, jaxreg.ols(X, Y).params, 1e-5
    )


def test_optax_lookahead_raises_type_error():
    with pytest.raises(TypeError, match="LookaheadParams"):
        jaxreg.mle(X, Y, optimizer=optax.lookahead(optax.sgd(0.1), 5, 0.5))


def test_trace_of_mini_batches_has_every_step():
    options = {"batch_size": 8, "key": jax.random.key(0), "learning_rate": 1e-3}
    trace = record_trace(max_steps=300, **options)
    assert trace.step.tolist() == list(range(301))
    assert_allclose(trace.params[20], record_trace(max_steps=20, **options).params[-1])
    variance = ((trace.params @ DESIGN.T - Y) ** 2).mean(1)
    assert_allclose(trace.loss, np.log(2 * np.pi * np.e * variance) / 2)
    assert 2000 < len(record_trace(max_steps=3000, **options).step) <= 2048


@pytest.mark.parametrize("scale", [3e3, 1e6, 1e9])
def test_poisson_intervals_of_large_means_match_scipy(scale):
    fit = jaxreg.mle(X, scale * (COUNTS + 1), likelihood="poisson")
    assert_allclose(
        fit.predict_interval(X), np.transpose(stats.poisson.interval(0.95, fit.predict(X))), 0
    )


def test_poisson_intervals_approach_normal_limit():
    fit = jaxreg.mle(X, 1e14 * (COUNTS + 1), likelihood="poisson")
    mean = fit.predict(X)[:, None]
    assert_allclose(
        (fit.predict_interval(X) - mean) / mean**0.5, [stats.norm.interval(0.95)] * 100, 1e-6
    )


def test_weighted_heteroskedastic_fit_without_intercept_matches_scipy():
    weights = np.linspace(1, 9, 100)

    def compute_nll(values):
        sigma = np.exp(X @ values[3:]) / np.sqrt(weights)
        return -stats.norm.logpdf(Y, X @ values[:3], sigma).sum()

    fit = jaxreg.mle(X, Y, weights=weights, intercept=False, likelihood="heteroskedastic")
    actual = np.append(fit.params, fit.extra["log_sigma"])
    assert_allclose(fit.loglik, -compute_nll(actual))
    assert_allclose(actual, optimize.minimize(compute_nll, actual + 0.001).x, 1e-4, 1e-6)
