"""Termination: whether an iterate is a minimum, and whether the loss has one.

The criterion is ‖H⁻¹g‖ ≤ tol, for the Hessian H and the gradient g in the units of the objective's
metric. This Newton step norm is small only near a minimum, however short the optimizer's steps are.
Each trial applies it with the latest H, and each round of trials ends by verifying it with a new H.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import PyTree

from jaxreg.core.results import select_first_status
from jaxreg.core.status import Status
from jaxreg.optimization.objective import (
    Count,
    Flag,
    Hessian,
    Objective,
    ScaledDerivatives,
    Theta,
)
from jaxreg.optimization.state import RUNNING, MinimizeOptions, MinimizeState
from jaxreg.optimization.step_size import has_scale_changed
from jaxreg.runtime.control_flow import jit_highest_precision, jit_when_tracing


class HessianAnalysis(NamedTuple):
    scaled_inverse: Hessian  # the identity unless `is_positive_definite`
    is_positive_definite: Flag
    is_singular: Flag
    is_stationary: Flag  # whether the gradient is negligible beside the largest eigenvalue


def select_trial_status(
    objective: Objective,
    options: MinimizeOptions,
    state: MinimizeState,
    has_diverged: Flag,
    has_stalled: Flag,
) -> Count:
    """The status at `state.current`, by the latest curvature estimate."""
    metric = objective.metric
    rounding_tolerance = metric.compute_rounding_tolerance(state.current, state.curvature)
    step_norm = metric.compute_newton_step_norm(state.current, state.curvature)
    has_converged = step_norm <= jnp.maximum(options.tol, rounding_tolerance)
    # At a rounding tolerance of 1, the scale parameter is itself no more than rounding error.
    has_scale_vanished = rounding_tolerance >= jnp.where(has_converged, 0.25, 1)
    return select_first_status(
        (has_diverged, Status.DIVERGED),
        (objective.has_scale_parameter & has_scale_vanished, Status.UNBOUNDED),
        (has_converged, Status.OK),
        (state.step_count >= options.max_steps, Status.MAX_STEPS),
        (has_stalled, Status.STALLED),
        otherwise=RUNNING,
    )


@partial(jit_when_tracing, runs_from_python=lambda objective, *_: objective.runs_from_python)
def verify_convergence(
    objective: Objective, options: MinimizeOptions, state: MinimizeState
) -> MinimizeState:
    """Evaluate the Hessian at `state.current`, and revise the status and curvature by it."""
    parameters = compute_parameters(objective.without_data(), state.current.theta)
    hessian, growing_term_count = objective.compute_hessian(parameters)
    return _revise_status(objective.without_data(), options, state, hessian, growing_term_count)


@jit_highest_precision
def compute_parameters(objective: Objective, theta: Theta) -> PyTree:
    """`objective.to_parameters` as one compiled stage."""
    return objective.to_parameters(theta)


@jit_highest_precision
def _revise_status(
    objective: Objective,
    options: MinimizeOptions,
    state: MinimizeState,
    hessian: Hessian,
    growing_term_count: Count,
) -> MinimizeState:
    assert state.curvature is not None
    metric = objective.metric
    scaled = metric.scale_derivatives(state.current, state.curvature, hessian)
    analysis = analyze_hessian(scaled)
    curvature = state.curvature._replace(
        hessian=hessian, scaled_inverse=analysis.scaled_inverse, scales=scaled.scales
    )

    rounding_tolerance = metric.compute_rounding_tolerance(state.current, curvature)
    step_norm = metric.compute_newton_step_norm(state.current, curvature)
    has_converged = step_norm <= jnp.maximum(options.tol, rounding_tolerance)
    # A run that stalled at inaccurate scales continues at the new ones.
    is_rescaled = has_scale_changed(state.curvature.scales, scaled.scales)
    has_stalled = (state.status == Status.STALLED) & ~is_rescaled
    is_degenerate = analysis.is_singular & (analysis.is_stationary | has_stalled)

    revisable = jnp.array([RUNNING, Status.OK, Status.MAX_STEPS, Status.STALLED], "int32")
    status = select_first_status(
        ((state.status != revisable).all(), state.status),
        ((growing_term_count == 0) | is_degenerate, objective.no_minimum_status),
        (has_converged & analysis.is_positive_definite, Status.OK),
        (state.step_count >= options.max_steps, Status.MAX_STEPS),
        (has_stalled | has_converged, Status.STALLED),
        otherwise=RUNNING,
    )
    return state._replace(curvature=curvature, status=status)


def analyze_hessian(scaled: ScaledDerivatives) -> HessianAnalysis:
    """Classify a point by its eigenvalues. Those below eps^0.8 of the largest count as zero."""
    dtype = scaled.hessian.dtype
    eps = jnp.finfo(dtype).eps
    is_finite = jnp.isfinite(scaled.hessian).all()
    eigenvalues, eigenvectors = jnp.linalg.eigh(jnp.where(is_finite, scaled.hessian, 0))
    magnitude = jnp.maximum(eigenvalues[-1], 1)
    threshold = eps**0.8 * magnitude

    is_positive_definite = eigenvalues[0] > threshold
    inverse = (eigenvectors / eigenvalues) @ eigenvectors.T
    return HessianAnalysis(
        scaled_inverse=jnp.where(is_positive_definite, inverse, jnp.eye(len(inverse), dtype=dtype)),
        is_positive_definite=is_positive_definite,
        is_singular=jnp.abs(eigenvalues).min() <= threshold,
        is_stationary=jnp.linalg.norm(scaled.gradient) <= eps**0.5 * magnitude,
    )
