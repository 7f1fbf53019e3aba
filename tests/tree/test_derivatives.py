"""Derivatives at fixed structure, against central differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import jaxreg
from tests.support import assert_allclose
from tests.tree.support import (
    CATEGORICAL,
    datasets,
    flatten_floats,
    make_dataset,
    make_derivative_check,
)

pytestmark = pytest.mark.usefixtures("x64")


@make_derivative_check
def check_regression(X, y, weights, counts):
    tree = jaxreg.regression_tree(
        X, y, weights=weights, counts=counts, categorical=CATEGORICAL, sweep="vmap"
    )
    pruned = jaxreg.prune(tree, ccp_alpha=0.02)
    path = jaxreg.pruning_path(tree)
    return flatten_floats(tree, tree.predict(X), flatten_floats(pruned), *path[:2])


@settings(max_examples=15)
@given(datasets(has_ties=False))
def test_regression_and_pruning_derivatives_match_central_differences(dataset):
    check_regression(dataset, dataset.counts)


@pytest.mark.parametrize("criterion", ["gini", "entropy", "error"])
def test_classification_derivatives_match_central_differences(criterion):
    @make_derivative_check
    def check_classification(X, _, weights, labels):
        options = {"weights": weights, "criterion": criterion, "n_classes": 3, "max_depth": 2}
        options["sweep"] = "vmap"
        tree = jaxreg.classification_tree(X, labels, **options)
        return flatten_floats(tree, tree.predict_proba(X))

    for seed in range(4):
        dataset = make_dataset(seed, has_ties=False)
        check_classification(dataset, dataset.labels)


def test_best_split_has_the_analytic_hessian():
    @jax.jit
    @jax.hessian
    def compute_hessian(y):
        return jaxreg.best_split(jnp.arange(4.0), y, sweep="vmap").gain

    # The gain is (mean of the right side − mean of the left)² / 4.
    contrast = np.array([-0.5, -0.5, 0.5, 0.5])
    assert_allclose(compute_hessian(jnp.array([0.0, 1, 4, 5])), np.outer(contrast, contrast) / 2)


def test_gradient_of_the_mean_prediction_is_uniform_or_nan_for_a_failed_fit():
    x = jnp.arange(4.0)
    compute_gradient = jax.grad(lambda y: jaxreg.regression_tree(x, y).predict(x).mean())
    assert_allclose(compute_gradient(jnp.array([0.0, 0, 4, 5])), 0.25)
    assert np.isnan(compute_gradient(jnp.array([0, 0, 4, jnp.inf]))[:3]).all()
