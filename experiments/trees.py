"""Trees on a noisy sine: two depths, bias and variance, and pruning. Also a tree on iris."""

import jax
import numpy as np
from sklearn.datasets import load_iris

import jaxreg
from experiments.study import create_panels
from jaxreg import plot

NOISE_SCALE = 0.3


def simulate_predictions(x, depths, replicate_count):
    """Return predictions of shape (replicates, depths, rows), for new noise in each replicate."""

    def predict_at_depths(noise):
        tree = jaxreg.regression_tree(x, np.sin(x) + noise)
        return jax.vmap(lambda depth: jaxreg.prune(tree, max_depth=depth).predict(x))(depths)

    noise = NOISE_SCALE * jax.random.normal(jax.random.key(0), (replicate_count, len(x)))
    return np.asarray(jax.jit(jax.vmap(predict_at_depths))(noise))


def plot_bias_and_variance(ax, x, replicate_count):
    depths = np.arange(1, 11)
    predictions = simulate_predictions(x, depths, replicate_count)
    squared_bias = ((predictions.mean(0) - np.sin(x)) ** 2).mean(1)
    variance = predictions.var(0).mean(1)
    curves = {"bias²": squared_bias, "variance": variance, "their sum": squared_bias + variance}
    for name, values in curves.items():
        ax.plot(depths, values, "o-", markersize=4, label=name)
    ax.set(xlabel="depth", ylabel="mean squared error")
    ax.legend()
    return [
        {"depth": depth, "bias²": squared_bias[index], "variance": variance[index]}
        for index, depth in enumerate(depths)
    ]


def plot_pruning_errors(ax, X, y, repeats):
    alphas = np.geomspace(1e-4, 0.1, 19)
    grid = {"ccp_alpha": alphas.tolist()}
    validation = jaxreg.cross_validate(
        jaxreg.regression_tree, X, y, key=jax.random.key(0), repeats=repeats, grid=grid
    )
    ax.errorbar(
        alphas, validation.errors, validation.stderr, fmt="o-", markersize=4, elinewidth=0.8
    )
    label = f"best: {validation.fit.n_leaves} leaves"
    ax.axvline(validation.best["ccp_alpha"], color="C1", lw=1, label=label)
    ax.set(xscale="log", xlabel="ccp_alpha", ylabel="cross-validated error")
    ax.legend(loc="lower left")


def plot_iris_regions(ax):
    iris = load_iris(as_frame=True)
    petals = iris.data.iloc[:, 2:]
    species = iris.target_names[iris.target]
    tree = jaxreg.classification_tree(petals, species, max_depth=3)
    plot.tree_regions(tree, petals, species, ax=ax)


def run_study(quick):
    X, y, *_ = jaxreg.datasets.noisy_sine()
    figure, ((steps_ax, bias_ax), (pruning_ax, regions_ax)) = create_panels(2, 2, 5.2, 3.8)
    trees = [jaxreg.regression_tree(X, y, max_depth=depth) for depth in (2, 5)]
    plot.tree_steps(trees, X, y, ax=steps_ax)
    rows = plot_bias_and_variance(bias_ax, X[:, 0], replicate_count=10 if quick else 1000)
    plot_pruning_errors(pruning_ax, X, y, repeats=1 if quick else 10)
    plot_iris_regions(regions_ax)
    return figure, rows
