"""The step size controllers, on scalar losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg.optimization.step_size import (
    ARMIJO_TOLERANCE,
    MAX_LINE_SEARCH_TRIALS,
    PLATEAU_STEPS,
    Backtracking,
    FixedStepSize,
    ReduceOnPlateau,
    Trial,
    WolfeLineSearch,
    init_step_size_state,
)

INITIAL_STATE = init_step_size_state(np.dtype("float32"))


def make_trial(loss_change, slopes=(-1, 0), is_restart=False):
    return Trial(
        loss_change=jnp.float32(loss_change),
        slopes=jnp.array(slopes, "float32"),
        is_restart=jnp.bool(is_restart),
    )


def test_fixed_step_size_accepts_loss_increase():
    decision = FixedStepSize().update(INITIAL_STATE, make_trial(5))
    assert decision.accept and not decision.restart and decision.state.step_size == 1


@pytest.mark.parametrize(
    ("loss_change", "is_restart", "accept", "step_size"),
    [
        (-1, False, True, 1.02),
        (1, False, False, 1),
        (1, True, False, 0.5),
        (np.nan, True, False, 0.5),
    ],
)
def test_backtracking_restarts_before_halving(loss_change, is_restart, accept, step_size):
    controller = Backtracking(max_step_size=1.02, restarts_before_halving=True)
    decision = controller.update(INITIAL_STATE, make_trial(loss_change, is_restart=is_restart))
    assert decision.accept == accept and decision.restart != accept
    assert decision.state.step_size == pytest.approx(step_size)


def test_plateau_halves_step_size_after_plateau_steps():
    update = jax.jit(ReduceOnPlateau().update)
    state = INITIAL_STATE
    for _ in range(PLATEAU_STEPS):
        assert state.step_size == 1
        accept, _, state = update(state, make_trial(1e-3))
        assert accept
    assert state.step_size == 0.5


@pytest.mark.parametrize("minimizer", [0.01, 1.0, 30.0])
def test_line_search_satisfies_strong_wolfe_conditions(minimizer):
    def compute_loss(step_size):
        return np.cosh(min(step_size / minimizer - 1, 50))

    def compute_slope(step_size):
        return np.sinh(min(step_size / minimizer - 1, 50)) / minimizer

    update = jax.jit(WolfeLineSearch(curvature_tolerance=0.1).update)
    state = INITIAL_STATE
    for _ in range(MAX_LINE_SEARCH_TRIALS):
        step_size = float(state.step_size)
        loss_change = compute_loss(step_size) - compute_loss(0)
        slopes = step_size * np.array([compute_slope(0), compute_slope(step_size)])
        accept, restart, state = update(state, make_trial(loss_change, slopes))
        if accept or restart:
            break
    assert accept
    assert loss_change <= ARMIJO_TOLERANCE * slopes[0]
    assert abs(slopes[1]) <= 0.1 * abs(slopes[0])


def test_line_search_restarts_on_ascent_direction():
    decision = WolfeLineSearch(0.9).update(INITIAL_STATE, make_trial(1, slopes=(1, 1)))
    assert decision.restart and not decision.accept
