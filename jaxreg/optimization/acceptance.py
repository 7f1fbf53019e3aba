"""The outcome of one trial: whether its candidate is accepted, and whether the run ends."""

import jax.numpy as jnp

from jaxreg.optimization.convergence import select_trial_status
from jaxreg.optimization.objective import Flag, Iterate, Objective
from jaxreg.optimization.state import RUNNING, MinimizeOptions, MinimizeState
from jaxreg.optimization.step_size import StepDecision, Trial
from jaxreg.optimization.trace import TraceBuffer, record_iterate
from jaxreg.runtime.control_flow import tree_where


def accept_or_reject(
    objective: Objective, options: MinimizeOptions, state: MinimizeState, evaluated: Iterate
) -> tuple[MinimizeState, StepDecision]:
    """Apply the step size controller to `evaluated`, the iterate at `state.candidate`.

    Returns:
        The state with its iterate, step size, status and trace updated, and the decision.
    """
    controller = options.optimizer.controller
    is_first = state.trial_count == 0
    is_finite = jnp.isfinite(evaluated.loss) & jnp.isfinite(evaluated.gradient).all()

    trial = _measure_trial(objective, state, evaluated, is_finite)
    decision = controller.update(state.step_size_state, trial)
    decision = decision._replace(
        accept=is_first | (decision.accept & is_finite),
        state=tree_where(is_first, state.step_size_state, decision.state),
    )
    updated = state._replace(
        current=tree_where(decision.accept, evaluated, state.current),
        step_size_state=decision.state,
        initial_loss=jnp.where(is_first, evaluated.loss, state.initial_loss),
        step_count=state.step_count + decision.accept * state.candidate.step_count,
    )

    is_null_step = decision.accept & (updated.current.theta == state.current.theta).all()
    has_stalled = ~is_first & controller.has_stalled(decision, trial, is_null_step)
    has_diverged = (is_first & ~is_finite) | controller.has_diverged(
        evaluated.loss, updated.initial_loss, is_finite, updated.step_count >= options.max_steps
    )
    updated = updated._replace(
        status=select_trial_status(objective, options, updated, has_diverged, has_stalled),
        trace_buffer=_update_trace(objective, options, state, updated, decision.accept),
    )
    return updated, decision._replace(restart=decision.restart | is_first | is_null_step)


def _measure_trial(
    objective: Objective, state: MinimizeState, evaluated: Iterate, is_finite: Flag
) -> Trial:
    current = state.current
    slopes = jnp.stack([current.gradient, evaluated.gradient]) @ (evaluated.theta - current.theta)
    loss_change = evaluated.loss - current.loss

    # Near the minimum the loss change is lost to rounding, but the trapezoidal rule on the slopes
    # is accurate.
    loss_tolerance = jnp.maximum(
        jnp.finfo(loss_change.dtype).eps ** (1 / 3) * (1 + jnp.abs(current.loss)),
        objective.metric.compute_rounding_tolerance(current, state.curvature),
    )
    loss_change = jnp.where(jnp.abs(loss_change) <= loss_tolerance, slopes.mean(), loss_change)
    return Trial(
        loss_change=jnp.where(is_finite, loss_change, jnp.nan),
        slopes=slopes,
        is_restart=state.candidate.is_restart,
    )


def _update_trace(
    objective: Objective,
    options: MinimizeOptions,
    previous: MinimizeState,
    updated: MinimizeState,
    accept: Flag,
) -> TraceBuffer | None:
    """A run that has ended, in a batch of runs, rewrites its last entry with the same values."""
    buffer = previous.trace_buffer
    if buffer is None:
        return None
    is_running = previous.status == RUNNING
    if previous.candidate.trace_buffer is not None:
        buffer = tree_where(is_running & accept, previous.candidate.trace_buffer, buffer)
    iterate = tree_where(is_running, updated.current, previous.current)
    step = jnp.where(is_running, updated.step_count, previous.step_count)
    return record_iterate(buffer, objective, iterate, step, options.max_steps)
