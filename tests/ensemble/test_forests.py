"""The public interface of forests."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_iris, make_friedman1
from sklearn.ensemble import RandomForestRegressor

import jaxreg
from tests.support import assert_allclose

KEY = jax.random.key(0)
X, y = make_friedman1(2500, 8, noise=1, random_state=0)
X, X_test = np.split(X, [500])
y, y_test = np.split(y, [500])


@pytest.fixture(scope="module")
def forest():
    return jaxreg.regression_forest(X, y, key=KEY, max_features=3)


def test_errors_and_importances_agree_with_scikit_learn(forest):
    reference = RandomForestRegressor(max_features=3, oob_score=True, random_state=0).fit(X, y)
    assert_allclose(
        *(np.mean((model.predict(X_test) - y_test) ** 2) for model in (forest, reference)), 0.05
    )
    assert_allclose(forest.oob_error, np.mean((reference.oob_prediction_ - y) ** 2), 0.1)
    assert_allclose(forest.importances, reference.feature_importances_, atol=0.03)
    error_increases = forest.permutation_importances(X_test, y_test, key=KEY, repeats=1)
    assert error_increases[:5].min() > 0.5 and np.abs(error_increases[5:]).max() < 0.2


def test_forest_predicts_the_mean_of_its_trees(forest):
    trees = [forest.tree(i) for i in range(forest.n_trees)]
    assert_allclose(forest.predict(X), np.mean([tree.predict(X) for tree in trees], 0))
    assert_allclose(np.mean([tree.nodes.samples[0] for tree in trees]) / len(X), 1 - 1 / np.e, 0.01)
    np.testing.assert_array_equal(forest.apply(X)[:, 7], trees[7].apply(X))


def test_key_gives_the_same_trees_under_jit_with_the_segmented_splitter(x64):
    @jax.jit
    def fit_two_trees(X, y):
        return jaxreg.regression_forest(X, y, key=KEY, max_features=3, n_trees=2, sweep="vmap")

    padded = [np.concatenate([a, a[:12]]) for a in (X, y)]
    expected = jaxreg.regression_forest(*padded, key=KEY, max_features=3)
    assert_allclose(
        fit_two_trees(*padded).tree(1).predict(X_test), expected.tree(1).predict(X_test)
    )


def test_forest_without_sampling_equals_one_tree():
    options = {"key": KEY, "n_trees": 1, "bootstrap": False, "max_features": None}
    forest = jaxreg.regression_forest(X, y, **options)
    assert_allclose(forest.predict(X_test), jaxreg.regression_tree(X, y).predict(X_test))
    assert np.isnan(forest.oob_error)


def test_classification_forest_with_string_labels():
    iris = load_iris()
    labels = iris.target_names[iris.target]
    forest = jaxreg.classification_forest(iris.data, labels, key=KEY, n_trees=50)
    assert (forest.predict(iris.data) == labels).all() and 0.02 < forest.oob_error < 0.08
    assert_allclose(forest.predict_proba(iris.data).sum(1), 1)
    assert forest.permutation_importances(iris.data, labels, key=KEY).argmax() in (2, 3)
    assert "out-of-bag error rate" in forest.summary()


def test_invalid_target_and_excessive_size_raise():
    with pytest.raises(ValueError, match="NaN at row 0"):
        jaxreg.regression_forest(X, np.append(np.nan, y[1:]), key=KEY, max_features=3)
    with pytest.raises(MemoryError, match=r"GiB.*Set max_depth"):
        jaxreg.regression_forest(X, y, key=KEY, n_trees=10**9)
