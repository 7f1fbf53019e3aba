"""Sizes and targets near the limits of their dtypes."""

import jax
import numpy as np
import pytest

import jaxreg
from jaxreg.runtime.placement import make_row_blocks
from jaxreg.tree import builder, prediction
from jaxreg.tree.criteria import SquaredError
from jaxreg.tree.options import TreeOptions, check_problem
from tests.support import assert_allclose, make_regression_data

X, Y = make_regression_data(30)


@pytest.mark.parametrize("scale", [1e300, 1e-160, 1e-300])
def test_importances_and_pruning_path_do_not_depend_on_the_scale_of_y(scale):
    expected = jaxreg.regression_tree(X, Y)
    actual = jaxreg.regression_tree(X, Y * scale)
    assert_allclose(actual.importances, expected.importances)
    assert_allclose(jaxreg.pruning_path(actual).n_leaves, jaxreg.pruning_path(expected).n_leaves)
    assert not np.isnan([actual.nodes.gain, actual.nodes.impurity]).any()
    assert not np.isnan(jaxreg.pruning_path(actual)[:2]).any()
    for options in ({"ccp_alpha": 1.0}, {"min_gain": 1.0}):
        assert jaxreg.prune(actual, **options).n_leaves == (len(X) if scale > 1 else 1)
    assert jaxreg.prune(actual, max_depth=2, ccp_alpha=1.0).n_leaves == (4 if scale > 1 else 1)


@pytest.mark.parametrize("scale", [2.0**500, 2.0**-490])
def test_representable_gains_are_exact(scale):
    expected = jaxreg.regression_tree(X, Y)
    actual = jaxreg.regression_tree(X, Y * scale)
    assert_allclose(actual.nodes.gain, expected.nodes.gain * scale**2)
    assert_allclose(actual.nodes.impurity, expected.nodes.impurity * scale**2)
    alphas = [jaxreg.pruning_path(tree).ccp_alphas for tree in (actual, expected)]
    assert_allclose(alphas[0], alphas[1] * scale**2)


@pytest.mark.parametrize("scale", [2.0**80, 2.0**-80])
def test_float32_tree_is_pruned_by_a_penalty_outside_its_range(scale):
    tree = jaxreg.regression_tree(X, Y)
    scaled = jaxreg.regression_tree(X, Y * scale)
    with np.errstate(over="ignore"):
        scaled = scaled.astype("float32")
    expected = jaxreg.prune(tree, ccp_alpha=0.05).n_leaves
    assert 1 < expected == jaxreg.prune(scaled, ccp_alpha=0.05 * scale**2).n_leaves < len(X)
    assert_allclose(scaled.importances, tree.importances, 1e-5)


def test_a_huge_outlier_does_not_change_the_splits_of_the_other_rows():
    with_outlier = jaxreg.regression_tree(np.vstack([X, [1e3] * 3]), np.append(Y, 1e250))
    expected = jaxreg.regression_tree(X, Y)
    assert_allclose(with_outlier.predict(X), Y)
    assert_allclose(with_outlier.nodes.gain[1], expected.nodes.gain[0])


def test_threads_are_used_when_the_element_count_exceeds_int32(x64):
    options = TreeOptions(criterion_type=SquaredError, sweep="serial")
    config = check_problem(X, Y, None, None, options).config
    large_X = jax.ShapeDtypeStruct((20_000_000, 128), "float32")
    rows = make_row_blocks(X, None).replace(X=large_X, unpadded_row_count=np.int32(20_000_000))
    assert builder.should_use_threads(rows, config)


def test_two_dimensional_indexing_finds_the_same_leaves(monkeypatch, x64):
    tree = jaxreg.regression_tree(X, Y)
    expected = tree.apply(X)
    monkeypatch.setattr(prediction, "MAX_FLAT_SIZE", 0)
    assert_allclose(prediction.find_leaves(*jax.device_put((X, tree.nodes))), expected)
