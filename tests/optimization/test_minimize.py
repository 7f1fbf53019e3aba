"""`minimize` on an objective that has no likelihood and no rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg import Status
from jaxreg.optimization.minimize import minimize
from jaxreg.optimization.objective import CurvatureEstimate, Iterate, ScaledDerivatives
from jaxreg.optimization.optimizer import make_optimizer
from jaxreg.optimization.state import MinimizeOptions
from jaxreg.optimization.trace import make_trace, trim_trace
from jaxreg.runtime.pytree import Pytree
from tests.support import assert_allclose

pytestmark = pytest.mark.usefixtures("x64")


class EuclideanMetric:
    def init_curvature(self, iterate):
        return CurvatureEstimate(hessian=jnp.eye(2), scaled_inverse=jnp.eye(2), scales=jnp.ones(1))

    def compute_newton_step_norm(self, iterate, curvature):
        return jnp.linalg.norm(curvature.scaled_inverse @ iterate.gradient)

    def compute_rounding_tolerance(self, iterate, curvature):
        return jnp.float64(1e-15)

    def compute_step_scales(self, iterate, curvature):
        return jnp.ones(2)

    def scale_derivatives(self, iterate, curvature, hessian):
        return ScaledDerivatives(
            gradient=iterate.gradient, hessian=hessian, scales=curvature.scales
        )


class Rosenbrock(Pytree):
    """(1 − x)² + coefficient · (y − x²)², whose minimum at (1, 1) needs a positive coefficient."""

    coefficient: jax.Array

    metric = EuclideanMetric()
    is_finite_sum = False
    runs_from_python = False
    has_scale_parameter = False
    no_minimum_status = Status.NO_MAXIMUM

    def compute_loss(self, parameters):
        x, y = parameters
        return (1 - x) ** 2 + self.coefficient * (y - x**2) ** 2

    def compute_hessian(self, parameters):
        return jax.hessian(self.compute_loss)(parameters), jnp.int32(1)

    def without_data(self):
        return self

    def to_parameters(self, theta):
        return theta

    def make_iterate(self, theta, loss, gradient):
        return Iterate(theta=theta, loss=loss, gradient=gradient, whitened_gradient=gradient)

    def make_trace_entry(self, iterate):
        return iterate.loss, iterate.theta


def minimize_rosenbrock(coefficient=100, max_steps=1000, status=Status.OK):
    dtype = np.dtype("float64")
    optimizer, _ = make_optimizer("lbfgs", None, None, None, dtype=dtype, is_quadratic=False)
    options = MinimizeOptions(
        optimizer=optimizer, max_steps=jnp.int32(max_steps), tol=jnp.float64(1e-10), trace_length=16
    )
    objective = Rosenbrock(coefficient=jnp.float64(coefficient))
    return minimize(objective, options, jnp.array([-1.2, 1.0]), jnp.int32(status))


def test_lbfgs_converges_with_bounded_trace():
    state = minimize_rosenbrock()
    assert state.status == Status.OK
    assert_allclose(state.current.theta, [1, 1])
    trace = trim_trace(make_trace(state.trace_buffer))
    assert len(trace.step) <= 16 < state.step_count == trace.step[-1]
    assert trace.step[:8].tolist() == list(range(8))


def test_step_limit_returns_max_steps():
    state = minimize_rosenbrock(max_steps=3)
    assert state.status == Status.MAX_STEPS and state.step_count == 3


def test_singular_hessian_returns_no_minimum_status():
    assert minimize_rosenbrock(coefficient=0).status == Status.NO_MAXIMUM


def test_error_status_skips_all_trials():
    state = minimize_rosenbrock(status=Status.NOT_FINITE)
    assert state.status == Status.NOT_FINITE
    assert state.current.loss == jnp.inf and state.trace_buffer.last_index == -1
