"""The public interface of trees and pruning, against scikit-learn where it has an equivalent."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_diabetes, load_iris
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxreg
from tests.support import assert_allclose, make_regression_data, make_weights

X, Y = load_diabetes(return_X_y=True)
Y += np.random.default_rng(0).uniform(-0.5, 0.5, len(Y))  # so that no gains tie
LIMITS = {"min_samples_leaf": 8}


def fit_reference(**options):
    return DecisionTreeRegressor(random_state=0, **LIMITS, **options).fit(X, Y)


def test_diabetes_tree_agrees_with_scikit_learn():
    tree = jaxreg.regression_tree(X, Y, **LIMITS)
    assert_allclose(tree.predict(X), fit_reference().predict(X))
    assert (tree.depth, tree.n_leaves) == (
        fit_reference().get_depth(),
        fit_reference().get_n_leaves(),
    )
    shallow = jaxreg.regression_tree(X, Y, min_gain=40, **LIMITS)
    assert_allclose(
        shallow.importances, fit_reference(min_impurity_decrease=40).feature_importances_
    )


def test_cost_complexity_agrees_with_scikit_learn():
    tree = jaxreg.regression_tree(X, Y, **LIMITS)
    path = jaxreg.pruning_path(tree)
    expected = fit_reference().cost_complexity_pruning_path(X, Y)
    assert_allclose(path.ccp_alphas, expected.ccp_alphas)
    assert_allclose(path.impurities, expected.impurities)
    for alpha, leaf_count in zip(path.ccp_alphas, path.n_leaves, strict=True):
        pruned = jaxreg.prune(tree, ccp_alpha=alpha)
        assert pruned.n_leaves == leaf_count
        assert_allclose(pruned.predict(X), fit_reference(ccp_alpha=alpha * 1.000001).predict(X))


def test_pruning_by_depth_equals_growing_with_max_depth():
    tree = jaxreg.regression_tree(X, Y, **LIMITS)
    for depth in (1, 3):
        assert_allclose(
            jaxreg.prune(tree, max_depth=depth).predict(X),
            fit_reference(max_depth=depth).predict(X),
        )
    assert jaxreg.prune(tree, max_depth=0).n_leaves == 1


def test_min_gain_prunes_from_the_bottom_up():
    xor = jaxreg.regression_tree([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
    assert jaxreg.prune(xor, min_gain=0.125).n_leaves == 4
    assert jaxreg.prune(xor, min_gain=0.126).n_leaves == 1
    with jax.enable_x64(True):
        pruned = jax.vmap(lambda gain: jaxreg.prune(xor, min_gain=gain))(np.array([0.1, 0.2]))
    assert pruned.n_leaves.tolist() == [4, 1]


def test_multioutput_tree_agrees_with_scikit_learn():
    targets = np.column_stack([Y, 1000 * X[:, 2] ** 2])
    reference = DecisionTreeRegressor(max_depth=4, **LIMITS).fit(X, targets)
    assert_allclose(
        jaxreg.regression_tree(X, targets, max_depth=4, **LIMITS).predict(X), reference.predict(X)
    )


def test_string_labels_are_predicted_and_exported():
    iris = load_iris()
    frame = pd.DataFrame(iris.data, columns=["a", 'b"', "c\\", "d"])
    labels = iris.target_names[iris.target]
    tree = jaxreg.classification_tree(frame, labels, max_depth=2)
    reference = DecisionTreeClassifier(max_depth=2).fit(frame, labels)
    assert (tree.predict(frame) == reference.predict(frame)).all()
    assert_allclose(tree.predict_proba(frame), reference.predict_proba(frame))
    assert tree.to_text().startswith("if c\\ <= 2.45\n    then {class: setosa, samples: 50}")
    assert r'0 [label="c\\ <= 2.45\nclass: setosa\nsamples: 150"];' in tree.to_dot()
    assert tree.to_dot().count(" -> ") == 4
    with pytest.raises(ValueError, match="no label at row 1"):
        jaxreg.classification_tree([1, 2], ["a", None])


def test_classification_inside_jit_requires_n_classes():
    X = np.arange(40, dtype="float32")
    y = np.arange(40, dtype="int32") // 2
    fit = jax.jit(lambda X, y: jaxreg.classification_tree(X, y, n_classes=20).predict(X))
    assert (fit(X, y) == y).all()
    with pytest.raises(ValueError, match="n_classes"):
        jax.jit(jaxreg.classification_tree)(X, y)


def test_key_determines_the_sampled_features():
    def fit(seed, sweep="serial"):
        key = jax.random.key(seed)
        return jaxreg.regression_tree(X, Y, max_features=1, key=key, sweep=sweep)

    assert fit(0).to_text() == fit(0, "vmap").to_text() != fit(1).to_text()
    assert len({int(fit(seed).nodes.feature[0]) for seed in range(60)}) == 10
    assert_allclose(fit(0).predict(X), Y)


def test_depth_of_thousands_is_supported():
    x = np.arange(3000.0)
    y = x % 2
    tree = jaxreg.regression_tree(x, y)
    assert tree.depth == 2999 and (tree.predict(x) == y).all()
    assert len(tree.to_text().splitlines()) == 5999
    assert jaxreg.prune(tree, max_depth=2000).depth == 2000


def test_invalid_level_raises_with_its_index():
    with pytest.raises(ValueError, match=r"0\.5 at row 1, column 0.*categorical"):
        jaxreg.regression_tree([0, 0.5, 1], [1, 2, 3], categorical=[0])


@pytest.mark.parametrize(("n", "sweep"), [(100, "vmap"), (60_000, "serial")])
def test_every_leaf_satisfies_min_weight_fraction_leaf(n, sweep):
    X, y = make_regression_data(n, 6)
    weights = make_weights(n) ** 3
    X[:, 1] = X[:, 1].round()
    X[:, 2] = np.abs(X[:, 2]).round() % 5
    options = {"min_weight_fraction_leaf": 0.07, "categorical": [2], "sweep": sweep}
    tree = jaxreg.regression_tree(X, y, weights=weights, **options)
    weight_fractions = np.bincount(tree.apply(X), weights) / weights.sum()
    assert tree.n_leaves > 7 and weight_fractions[weight_fractions > 0].min() >= 0.07
