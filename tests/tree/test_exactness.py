"""Both splitters against exhaustive search, and on inputs that stress floating point."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxreg
from tests.support import assert_allclose, index_batch
from tests.tree import brute_force

for_each_sweep = pytest.mark.parametrize("sweep", ["serial", "vmap"])
SINE_RULES = """\
if X[0] <= 3.13275045531
    then if X[0] <= 0.513901088514
        then {value: 0.0523606779563, samples: 11}
        else {value: 0.713825681714, samples: 40}
    else if X[0] <= 3.85022857897
        then {value: -0.451902639773, samples: 14}
        else {value: -0.868642556986, samples: 15}"""


@st.composite
def tied_datasets(draw):
    """X, y and weights, with few rows and few distinct values, so that many splits tie."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    n = rng.integers(3, 33)
    value_count = rng.choice([2, 4, 50])
    X = rng.integers(value_count, size=(n, 3)) / 4 - 1
    if draw(st.booleans()):
        X[rng.random(X.shape) < 0.2] = np.nan
    y = np.append([0, 1, 2], rng.integers(3, size=n - 3))
    weights = rng.integers(4, size=n) + (np.arange(n) < 3)
    return X, y, weights


def assert_matches_brute_force(tree, X, y, weights, expected):
    assert tree.nodes.feature[: tree.n_nodes].tolist() == [feature for feature, _ in expected]
    leaves = tree.apply(X)
    for node, (feature, rows) in enumerate(expected):
        assert tree.nodes.samples[node] == len(rows)
        assert feature >= 0 or (leaves[rows] == node).all()
        expected_impurity = (
            brute_force.compute_weighted_impurity(y[rows], weights[rows], tree.criterion)
            / weights[rows].sum()
        )
        assert_allclose(tree.nodes.impurity[node], float(expected_impurity), atol=1e-14)


@for_each_sweep
@pytest.mark.parametrize("is_weighted", [False, True])
@given(tied_datasets(), st.integers(1, 9), st.integers(1, 3), st.integers(2, 6))
def test_regression_tree_matches_brute_force(
    sweep, is_weighted, data, depth, min_samples_leaf, min_samples_split
):
    X, y, weights = data
    weights = weights if is_weighted else np.ones_like(weights)
    limits = {
        "max_depth": depth,
        "min_samples_leaf": min_samples_leaf,
        "min_samples_split": min_samples_split,
    }
    tree = jaxreg.regression_tree(
        X, 1.0 * y, weights=weights if is_weighted else None, sweep=sweep, **limits
    )
    assert_matches_brute_force(
        tree,
        X,
        y,
        weights,
        brute_force.grow_tree(X, y, weights, "mse", depth, min_samples_leaf, min_samples_split),
    )


@for_each_sweep
@pytest.mark.parametrize(("criterion", "is_weighted"), [("gini", 1), ("entropy", 0), ("error", 0)])
@given(tied_datasets())
def test_classification_tree_matches_brute_force(sweep, criterion, is_weighted, data):
    X, y, weights = data
    weights = weights if is_weighted else np.ones_like(weights)
    options = {"criterion": criterion, "weights": weights if is_weighted else None, "sweep": sweep}
    tree = jaxreg.classification_tree(X, y, **options)
    assert_matches_brute_force(tree, X, y, weights, brute_force.grow_tree(X, y, weights, criterion))


@for_each_sweep
@pytest.mark.parametrize("level_count", [5, 11])
@given(tied_datasets())
def test_categorical_split_matches_brute_force(sweep, level_count, data):
    X, y, _ = data
    X = X * 4 % level_count
    weights = np.ones_like(y)
    categorical = dict.fromkeys(range(3), level_count)
    tree = jaxreg.regression_tree(X, 1.0 * y, categorical=categorical, max_depth=1, sweep=sweep)
    best = brute_force.find_best_split(
        X, y, weights, enumerate_splits=brute_force.enumerate_subsets
    )
    expected_impurity = (
        best.child_impurity if best else brute_force.compute_weighted_impurity(y, weights, "mse")
    )
    assert_allclose(((tree.predict(X) - y) ** 2).sum(), float(expected_impurity), atol=1e-12)


@given(
    tied_datasets(), st.integers(-100, 100), st.integers(-100, 100), st.sampled_from([0, 0.1, 1e6])
)
def test_partition_is_invariant_to_scale_and_offset(data, x_power, y_power, offset):
    X, y, _ = data
    transformed = (X + offset) * 10.0**x_power
    tree = jaxreg.regression_tree(transformed, (y + offset) * 10.0**y_power)
    assert (tree.apply(transformed) == jaxreg.regression_tree(X, 1.0 * y).apply(X)).all()


@for_each_sweep
def test_noisy_sine_gives_expected_rules_and_gain(sweep):
    X, y, *_ = jaxreg.datasets.noisy_sine()
    assert jaxreg.regression_tree(X, y, max_depth=2, sweep=sweep).to_text() == SINE_RULES
    split = jaxreg.best_split(X, y, sweep=sweep)
    is_left = X[:, 0] <= 3.13275045531
    assert_allclose(
        split.gain,
        y.var() - is_left.mean() * y[is_left].var() - (~is_left).mean() * y[~is_left].var(),
    )


def repeat_feature(x):
    return np.repeat(np.asarray(x, float)[:, None], 3, 1)


@for_each_sweep
def test_offsets_adjacent_floats_and_degenerate_splits(sweep):
    def fit(X, y):
        return jaxreg.regression_tree(X, np.asarray(y, float), sweep=sweep)

    step = np.array([0, 0, 0, 1, 1, 1])
    tree = fit(repeat_feature(1.7e9 + np.arange(6)), 1e9 + step)
    assert (tree.nodes.feature[0], tree.nodes.threshold[0]) == (0, 1700000002.5)
    assert tree.n_leaves == 2 and tree.nodes.value[1:3].ravel().tolist() == [1e9, 1e9 + 1]

    for a in (1.0, np.nextafter(1, 2), 0.0, -1e-320, 1e308):
        X = repeat_feature([a, b := np.nextafter(a, np.inf)])
        tree = fit(X, [0, 1])
        assert a <= tree.nodes.threshold[0] < b and tree.predict(X).tolist() == [0, 1]

    assert fit(repeat_feature([0, 1, 2]), [0, 1, 0]).nodes.threshold[0] == 0.5
    constant = fit(repeat_feature([1, 1, 1]), [1, 2, 6])
    assert constant.n_leaves == 1 and constant.predict(repeat_feature([1])) == 3
    corners = np.array([[0, 0, 0], [0, 1, 0], [1, 0, 0], [1, 1, 0.0]])
    xor = fit(corners, [0, 1, 1, 0])
    assert xor.depth == 2 and xor.predict(corners).tolist() == [0, 1, 1, 0]
    with_missing = fit(repeat_feature([1, 2, np.nan, np.nan]), [0, 0, 1, 1])
    assert with_missing.to_text().startswith("if X[0] is not missing")


@for_each_sweep
def test_jit_of_vmap_matches_brute_force_and_reports_status(sweep):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3, 30, 3)).astype("float32")
    y = rng.integers(9, size=(3, 30))
    X[1, 4, 1] = np.inf
    trees = jax.jit(jax.vmap(lambda X, y: jaxreg.regression_tree(X, y, sweep=sweep)))(X, y)
    assert trees.status.tolist() == [0, jaxreg.Status.NOT_FINITE, 0]
    assert np.isnan(trees.predict(X[0])[1]).all()
    for i in (0, 2):
        expected = brute_force.grow_tree(X[i], y[i], np.ones(30, int))
        tree = index_batch(trees, i)
        assert tree.nodes.feature[: tree.n_nodes].tolist() == [node[0] for node in expected]
        assert_allclose(tree.predict(X[i]), y[i])
