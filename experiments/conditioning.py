"""Iterations against the condition number, and stability against the learning rate."""

from functools import partial

import jax
import numpy as np

import jaxreg
from experiments.designs import make_conditioned_design
from experiments.study import create_panels

TOLERANCE = 1e-8
FIXED_STEP_COUNT = 50


def make_problem(kappa):
    """The Hessian has condition number `kappa`, and the noise has the variance of the signal."""
    rng = np.random.default_rng(0)
    X = make_conditioned_design(256, np.sqrt(kappa), rng)
    signal = np.linalg.qr(X)[0].sum(1)
    return X, signal + signal.std() * rng.normal(size=len(X))


def plot_step_counts(ax, kappas, optimizers):
    """Plot and return the steps to TOLERANCE of each optimizer, and the theoretical rates."""
    X_batch, y_batch = map(np.stack, zip(*map(make_problem, kappas), strict=True))
    step_counts = {}
    for optimizer in optimizers:
        fit = partial(jaxreg.mle, optimizer=optimizer, tol=TOLERANCE, max_steps=10**7)
        fits = jax.vmap(fit)(X_batch, y_batch)
        step_counts[optimizer] = np.where(fits.ok, fits.steps, np.nan)
        ax.loglog(kappas, step_counts[optimizer], "o-", markersize=4, label=optimizer)
    log_reduction = np.log(1 / TOLERANCE)
    theory = {"κ log(1/ε)": kappas * log_reduction, "√κ log(1/ε)": np.sqrt(kappas) * log_reduction}
    for (name, values), linestyle in zip(theory.items(), ("--", ":"), strict=True):
        ax.loglog(kappas, values, linestyle, color="black", lw=1, label=name)
    ax.set(xlabel="condition number κ of the Hessian", ylabel="steps to ε = 1e-8")
    ax.legend()
    return step_counts | theory


def plot_learning_rate_errors(ax):
    """Plot the error of gradient descent beside its bound, max |1 − rate λ| ** steps."""
    X, y = make_problem(10)
    eigenvalues = np.linalg.eigvalsh(X.T @ X / len(X))
    scaled_rates = np.linspace(0.05, 2.2, 44)
    rates = scaled_rates / eigenvalues[-1]

    def fit_with_rate(rate):
        return jaxreg.mle(X, y, learning_rate=rate, max_steps=FIXED_STEP_COUNT, standardize=False)

    fits = jax.vmap(fit_with_rate)(rates)
    optimum = jaxreg.ols(X, y).params
    errors = np.linalg.norm(fits.params - optimum, axis=1) / np.linalg.norm(optimum)
    bound = np.abs(1 - np.outer(rates, eigenvalues)).max(1) ** FIXED_STEP_COUNT
    ax.semilogy(scaled_rates, errors, "o", markersize=4, label="gd")
    ax.semilogy(scaled_rates, bound, "--", color="black", lw=1, label="theory's bound")
    ax.set_xlabel("learning rate × largest eigenvalue")
    ax.set_ylabel(f"relative error after {FIXED_STEP_COUNT} steps")
    ax.legend()


def run_study(quick):
    kappas = np.geomspace(10, 1e2, 2) if quick else np.geomspace(10, 1e5, 9)
    optimizers = ("gd",) if quick else ("gd", "momentum", "adam", "lbfgs")
    figure, (steps_ax, rates_ax) = create_panels(1, 2, 5.2, 4)
    columns = {"κ": kappas} | plot_step_counts(steps_ax, kappas, optimizers)
    plot_learning_rate_errors(rates_ax)
    rows = [
        {name: f"{values[index]:,.0f}" for name, values in columns.items()}
        for index in range(len(kappas))
    ]
    return figure, rows
