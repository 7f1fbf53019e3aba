"""Sampling distributions by simulation: coverage, the bias of σ², and the minimizers of losses."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from experiments.study import create_panels

ROW_COUNT = 40
SLOPE = 2.0
X = np.linspace(-1, 1, ROW_COUNT)
NOISE_SCALES = {"constant": np.ones(ROW_COUNT), "varying": 0.1 + 2 * X**2}
LEVELS = np.array([0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])


def simulate_fits(fit, noise_scale, replicate_count):
    noise = jax.random.normal(jax.random.key(0), (replicate_count, ROW_COUNT))
    return jax.vmap(fit)(1 + SLOPE * X + noise_scale * noise)


def compute_coverage(fits, level):
    lower, upper = np.asarray(fits.conf_int(level))[:, 1].T
    return float(((lower < SLOPE) & (upper > SLOPE)).mean())


def make_row(quantity, simulated, theory):
    return {"quantity": quantity, "simulated": simulated, "theory": theory}


def plot_slopes_and_coverage(slope_ax, coverage_ax, covariance_types, replicate_count):
    rows = []
    for name, noise_scale in NOISE_SCALES.items():
        for cov in covariance_types:
            fits = simulate_fits(partial(jaxreg.ols, X, cov=cov), noise_scale, replicate_count)
            coverage = np.array([compute_coverage(fits, level) for level in LEVELS])
            excess = 100 * (coverage - LEVELS)
            coverage_ax.plot(100 * LEVELS, excess, "o-", markersize=4, label=f"{name}, {cov}")
            rows.append(make_row(f"coverage, {name} noise, {cov}", coverage[-2], LEVELS[-2]))
        slopes = fits.coef[:, 0]
        _, edges, _ = slope_ax.hist(slopes, 60, density=True, alpha=0.5, label=f"{name} noise")
        true_stderr = np.linalg.norm(X * noise_scale) / (X @ X)
        density = jax.scipy.stats.norm.pdf(edges, SLOPE, true_stderr)
        label = "theory" if name == "varying" else None
        slope_ax.plot(edges, density, color="black", lw=1, label=label)
    slope_ax.set(xlabel="estimated slope", ylabel="density")
    coverage_ax.axhline(0, color="black", lw=1)
    coverage_ax.set(xlabel="nominal level, %", ylabel="coverage less nominal, points")
    return rows


def plot_variance_bias(ax, replicate_count):
    sigmas = simulate_fits(lambda y: jaxreg.mle(X, y).sigma, 1, replicate_count)
    variances = np.asarray(sigmas) ** 2
    ax.hist(variances, 60, density=True, color="#bbbbbb")
    ax.axvline(1, color="black", lw=1, label="true σ²")
    ax.axvline(variances.mean(), color="C1", label="mean estimate")
    ax.set(xlabel="maximum-likelihood σ²", ylabel="density")
    return [make_row("mean of the ML σ²", variances.mean(), (ROW_COUNT - 2) / ROW_COUNT)]


def plot_expected_losses(ax, sample_size):
    """y is exponential, so its mean (1) and its median (log 2) differ."""
    y = jax.random.exponential(jax.random.key(1), (sample_size, 1))
    predictions = np.linspace(0.2, 1.8, 161)
    rows = []
    for name, power, theory in (("squared", 2, 1.0), ("absolute", 1, np.log(2))):
        losses = np.asarray((jnp.abs(y - predictions) ** power).mean(0))
        minimizer = predictions[losses.argmin()]
        ax.plot(predictions, losses, label=f"{name} error")
        ax.plot(minimizer, losses.min(), "o", color="black", markersize=4)
        rows.append(make_row(f"best prediction, {name} error", minimizer, theory))
    ax.set(xlabel="prediction, where y has mean 1 and median 0.69", ylabel="expected loss")
    return rows


def run_study(quick):
    replicate_count = 200 if quick else 20_000
    covariance_types = ("classical",) if quick else ("classical", "hc3")
    figure, ((slope_ax, coverage_ax), (bias_ax, loss_ax)) = create_panels(2, 2, 5, 3.6)
    rows = plot_slopes_and_coverage(slope_ax, coverage_ax, covariance_types, replicate_count)
    rows += plot_variance_bias(bias_ax, replicate_count)
    rows += plot_expected_losses(loss_ax, 10 * replicate_count)
    for ax in figure.axes:
        ax.legend()
    return figure, rows
