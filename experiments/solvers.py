"""The error of each solver against the condition number, in float32 and float64."""

import warnings
from fractions import Fraction

import numpy as np

import jaxreg
from experiments.designs import make_conditioned_design
from experiments.study import create_panels

MAX_LOG10_CONDITION = {"float32": 6, "float64": 13}


def solve_exactly(X, y):
    """Solve the normal equations by Gauss-Jordan elimination in rational arithmetic."""
    augmented = np.frompyfunc(Fraction, 1, 1)(np.column_stack([X, y]).astype(float))
    system = augmented[:, :-1].T @ augmented
    for j in range(len(system)):
        pivot_row = system[j] / system[j, j]
        system = system - np.outer(system[:, j], pivot_row)
        system[j] = pivot_row
    return system[:, -1].astype(float)


def measure_errors(condition, dtype, solvers):
    """Return each solver's relative error from the exact solution of the rounded data."""
    X = make_conditioned_design(200, condition, np.random.default_rng(0))
    y = (X @ np.arange(1.0, 9)).astype(dtype)
    X = X.astype(dtype)
    expected = solve_exactly(X, y)
    errors = {}
    for solver in solvers:
        with warnings.catch_warnings(action="ignore", category=jaxreg.FitWarning):
            params = np.asarray(jaxreg.ols(X, y, intercept=False, solver=solver).params)
        errors[solver] = float(np.linalg.norm(params - expected) / np.linalg.norm(expected))
    return errors


def plot_errors(ax, conditions, dtype, solvers):
    rows = [
        {"type": dtype, "cond(X)": float(condition)} | measure_errors(condition, dtype, solvers)
        for condition in conditions
    ]
    eps = np.finfo(dtype).eps
    for solver in solvers:
        errors = np.maximum([row[solver] for row in rows], eps / 10)
        ax.loglog(
            conditions, errors, "x--" if solver == "svd" else "o-", markersize=4, label=solver
        )
    ax.loglog(conditions, eps * conditions**2, "--", color="black", lw=1, label="ε cond²")
    ax.loglog(conditions, eps * conditions, ":", color="black", lw=1, label="ε cond")
    ax.set(title=dtype, xlabel="condition number of X", ylabel="relative error", ylim=(eps / 20, 1))
    return rows


def run_study(quick):
    solvers = ("cholesky",) if quick else ("cholesky", "qr", "svd", "auto")
    figure, axes = create_panels(1, 2, 5.2, 4)
    rows = []
    for ax, (dtype, max_exponent) in zip(axes, MAX_LOG10_CONDITION.items(), strict=True):
        conditions = 10.0 ** np.arange(2 if quick else max_exponent + 1)
        rows += plot_errors(ax, conditions, dtype, solvers)
    axes[0].legend()
    return figure, rows
