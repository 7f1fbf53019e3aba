"""Time and memory of the closed form and of descent, over the rows and the columns."""

import jax
import numpy as np

import jaxreg
from experiments.benchmarks.timing import time_call
from experiments.study import create_panels


@jax.jit
def fit_steepest_descent(X, y):
    """Steepest descent with exact line search. Unlike jaxreg's fits, it never forms XᵀX."""

    def take_step(state):
        coef, residual, direction = state
        fitted_change = X @ direction
        step_size = (direction @ direction) / (fitted_change @ fitted_change)
        residual -= step_size * fitted_change
        return coef + step_size * direction, residual, residual @ X

    initial_direction = y @ X
    squared_tolerance = 1e-16 * (initial_direction @ initial_direction)

    def should_continue(state):
        _, _, direction = state
        return direction @ direction > squared_tolerance

    initial_state = (0 * initial_direction, y, initial_direction)
    return jax.lax.while_loop(should_continue, take_step, initial_state)[0]


METHODS = {
    "ols": lambda X, y: jaxreg.ols(X, y).coef,
    "mle": lambda X, y: jaxreg.mle(X, y, progress=False).coef,
    "mle over the rows": lambda X, y: jaxreg.mle(X, y, over_rows=True, progress=False).coef,
    "steepest descent": fit_steepest_descent,
}


def measure_method(method, n, p):
    """Return the time in milliseconds, and XLA's temporary memory in MiB."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    y = X.mean(1) + rng.normal(size=n)
    X, y = jax.device_put((X, y))
    duration = min(time_call(method, (X, y))[0] for _ in range(2))
    executable = jax.jit(method).lower(X, y).compile()
    return 1e3 * duration, executable.memory_analysis().temp_size_in_bytes / 2**20


def run_study(quick):
    sweeps = {
        "rows, with 20 columns": [(n, 20) for n in (100, 10**4, 10**5, 10**6)],
        "columns, with 20,000 rows": [(20_000, p) for p in (10, 100, 500, 2000)],
    }
    methods = dict(list(METHODS.items())[: 1 if quick else None])
    figure, axes = create_panels(2, 2, 5, 3.4)
    rows = []
    for axis_index, (label, shapes) in enumerate(sweeps.items()):
        time_ax, memory_ax = axes[:, axis_index]
        shapes = [(100, 3)] if quick else shapes
        sizes = [shape[axis_index] for shape in shapes]
        for name, method in methods.items():
            times, memory = zip(*(measure_method(method, *shape) for shape in shapes), strict=True)
            time_ax.loglog(sizes, times, "o-", markersize=4, label=name)
            memory_ax.loglog(sizes, memory, "o-", markersize=4)
            rows += [
                {
                    "method": name,
                    "rows": n,
                    "columns": p,
                    "ms": milliseconds,
                    "working MiB": mebibytes,
                }
                for (n, p), milliseconds, mebibytes in zip(shapes, times, memory, strict=True)
            ]
        data_sizes = [8 * n * p / 2**20 for n, p in shapes]
        memory_ax.loglog(sizes, data_sizes, "--", color="black", lw=1, label="X itself")
        time_ax.set(ylabel="ms")
        memory_ax.set(xlabel=label, ylabel="working memory, MiB")
    axes[0, 0].legend()
    axes[1, 0].legend()
    return figure, rows
