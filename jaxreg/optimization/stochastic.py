"""One epoch of mini-batch steps, which `minimize` treats as one candidate."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import PyTree

from jaxreg.optimization.objective import Count, FiniteSumObjective, Theta
from jaxreg.optimization.state import Candidate, MinimizeOptions, MinimizeState
from jaxreg.optimization.trace import TraceBuffer, needs_new_entry, record_iterate
from jaxreg.runtime.control_flow import run_with_fallback

EpochState = tuple[Theta, PyTree, TraceBuffer | None]


def run_epoch(
    objective: FiniteSumObjective,
    options: MinimizeOptions,
    state: MinimizeState,
    compute_step: Callable[..., tuple[Theta, PyTree]],
) -> Candidate:
    """Step through the shuffled batches from `state.current`, up to `options.max_steps`.

    With variance reduction (SVRG), the gradient of batch B is corrected at the epoch's start θ₀:

        g = ∇f_B(θ) − ∇f_B(θ₀) + ∇f(θ₀)

    Its variance vanishes at the minimum, so a constant step size converges.
    """
    optimizer = options.optimizer
    assert optimizer.batch_size is not None and optimizer.key is not None
    epoch_key = jax.random.fold_in(optimizer.key, state.trial_count)
    batches = objective.shuffle_batches(epoch_key, optimizer.batch_size)
    step_count = jnp.minimum(batches.batch_count, options.max_steps - state.step_count)

    def run_batch(batch_index: Count, epoch_state: EpochState) -> EpochState:
        theta, optimizer_state, buffer = epoch_state
        compute_loss = batches.make_loss(batch_index)
        loss, gradient = jax.value_and_grad(compute_loss)(theta)
        if optimizer.reduces_variance:
            gradient += state.current.gradient - jax.grad(compute_loss)(state.current.theta)
        step, optimizer_state = compute_step(theta, loss, gradient, optimizer_state, compute_loss)
        theta += step
        if buffer is not None:
            step_number = state.step_count + (batch_index + 1)
            buffer = _record_step(buffer, objective, theta, step_number, options.max_steps)
        return theta, optimizer_state, buffer

    initial = state.current.theta, state.candidate.optimizer_state, state.trace_buffer
    theta, optimizer_state, buffer = lax.fori_loop(jnp.int32(0), step_count, run_batch, initial)
    return state.candidate._replace(
        theta=theta, optimizer_state=optimizer_state, step_count=step_count, trace_buffer=buffer
    )


def _record_step(
    buffer: TraceBuffer, objective: FiniteSumObjective, theta: Theta, step: Count, max_steps: Count
) -> TraceBuffer:
    """An entry holds the loss of all the data, so it is evaluated only if it will be kept."""

    def append_entry(buffer: TraceBuffer) -> TraceBuffer:
        return record_iterate(buffer, objective, objective.evaluate(theta), step, max_steps)

    return run_with_fallback(~needs_new_entry(buffer, step, max_steps), append_entry, buffer)
