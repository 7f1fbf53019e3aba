"""Benchmark cases of maximum likelihood."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.linear_model import LogisticRegression, SGDRegressor

import jaxreg
from experiments.benchmarks.linear_cases import make_linear_generator
from experiments.benchmarks.timing import Case, Peer


def compute_loss(params, X, y):
    return jnp.mean((params[0] + X @ params[1:] - y) ** 2) / 2


@jax.jit
def fit_optax_lbfgs(X, y):
    """L-BFGS, the fastest optax optimizer on this problem, until the gradient is below 1e-8."""
    loss = partial(compute_loss, X=X, y=y)
    optimizer = optax.lbfgs()

    def take_step(carry):
        params, state = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=loss
        )
        return params + updates, state

    def should_continue(carry):
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | (jnp.linalg.norm(grad) > 1e-8) & (count < 200)

    initial_params = jnp.zeros(X.shape[1] + 1)
    initial_carry = (initial_params, optimizer.init(initial_params))
    params, _ = jax.lax.while_loop(should_continue, take_step, initial_carry)
    return params[1:]


def make_gaussian_case():
    jax.config.update("jax_enable_x64", True)
    return Case(
        title="Gaussian `mle` 1M × 20, correlated",
        make_data=make_linear_generator(1_000_000, 20, "correlated"),
        run_jaxreg=jaxreg.mle,
        # SGDRegressor stops two digits from the optimum, so its time is an underestimate.
        peers=[
            Peer("SGDRegressor", lambda X, y: SGDRegressor().fit(X, y).coef_, target_speedup=5),
            Peer("optax loop", fit_optax_lbfgs, target_speedup=5),
        ],
        agrees=lambda fit, coef, X, y: (
            np.allclose(fit.params, jaxreg.ols(X, y).params, rtol=1e-8, atol=1e-9)
            and np.allclose(fit.coef, coef, atol=0.1)
        ),
        peer_repeats=2,
        memory_limit=0.25,
    )


def make_sweep_case():
    jax.config.update("jax_enable_x64", True)
    rates = np.geomspace(1e-5, 1e-2, 256)
    step_count = 1000
    peer_step_count = 20

    @jax.jit
    def fit_all_rates(X, y, step_count=step_count):
        options = {"optimizer": "gd", "standardize": False, "max_steps": step_count}
        return jax.vmap(lambda rate: jaxreg.mle(X, y, learning_rate=rate, **options))(rates)

    def fit_optax_sgd(X, y, rate):
        optimizer = optax.sgd(rate)
        initial_params = jnp.zeros(X.shape[1] + 1)

        def take_step(carry, _):
            params, state = carry
            updates, state = optimizer.update(jax.grad(compute_loss)(params, X, y), state)
            return (params + updates, state), None

        initial_carry = (initial_params, optimizer.init(initial_params))
        (params, _), _ = jax.lax.scan(take_step, initial_carry, length=peer_step_count)
        return params

    fit_peer = jax.jit(jax.vmap(fit_optax_sgd, (None, None, 0)))
    return Case(
        title="256 rates × 1,000 steps, 100k × 20",
        make_data=make_linear_generator(100_000, 20),
        run_jaxreg=fit_all_rates,
        peers=[
            Peer(
                "`vmap` of an optax scan",
                lambda X, y: fit_peer(X, y, rates),
                target_speedup=100,
                work_fraction=peer_step_count / step_count,
            )
        ],
        agrees=lambda fits, params, X, y: (
            (fits.steps == step_count).all()
            and np.allclose(fit_all_rates(X, y, peer_step_count).params, params)
        ),
    )


def define_logistic_case(kind):
    def make_data(rng):
        X, score = make_linear_generator(500_000, 40, kind, noise=0)(rng)
        return X, (2 * score / score.std() > rng.logistic(size=len(X))).astype(float)

    def fit_scikit_learn(solver, X, y):
        with warnings.catch_warnings(action="ignore"):
            model = LogisticRegression(C=np.inf, solver=solver, tol=1e-8, max_iter=1000)
            return model.fit(X, y).coef_[0]

    return lambda: Case(
        title=f"Logistic `mle` 500k × 40, {kind}",
        make_data=make_data,
        run_jaxreg=partial(jaxreg.mle, likelihood="bernoulli"),
        peers=[
            Peer("L-BFGS", partial(fit_scikit_learn, "lbfgs"), target_speedup=2.5),
            Peer("Newton-Cholesky", partial(fit_scikit_learn, "newton-cholesky"), target_speedup=1),
        ],
        agrees=lambda fit, coef, *_: fit.ok and np.allclose(fit.coef, coef, atol=1e-4),
        memory_limit=0.25,
    )


CASES = {
    "mle-gaussian": make_gaussian_case,
    "mle-sweep": make_sweep_case,
    "mle-logistic": define_logistic_case("correlated"),
    "mle-logistic-easy": define_logistic_case("normal"),
}
