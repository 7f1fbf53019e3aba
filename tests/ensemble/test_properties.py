"""A forest depends on its key and its rows alone, and has the derivatives of its trees."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings

import jaxreg
from jaxreg.ensemble import bagging, builder
from tests.support import assert_allclose, index_batch
from tests.tree.support import (
    CATEGORICAL,
    assert_same_forest,
    datasets,
    flatten_floats,
    make_dataset,
    make_derivative_check,
)

KEY = jax.random.key(0)
OPTIONS = {"n_trees": 7, "max_features": 2, "min_samples_leaf": 2, "categorical": CATEGORICAL}


def fit_forest(dataset, **options):
    X, y, _, weights, counts = dataset
    return jaxreg.regression_forest(
        X, y, key=KEY, weights=weights, counts=counts, **OPTIONS | options
    )


@settings(max_examples=15)
@given(datasets())
def test_counts_equal_repeated_rows_for_the_same_key(dataset):
    assert_same_forest(fit_forest(dataset), fit_forest(dataset.repeat_rows()))


def test_traced_counts_in_several_windows_and_the_vmap_sweep_equal_eager(monkeypatch, x64):
    monkeypatch.setattr(bagging, "TRACED_WINDOW_SIZE", 1)  # so a window has one copy for each row
    monkeypatch.setattr(
        builder, "count_parallel_trees", lambda *_: 8
    )  # 2 batches of 4, for 7 trees
    fit_batch = jax.jit(jax.vmap(partial(fit_forest, sweep="vmap")))
    for seed in range(5):
        pair = make_dataset(seed), make_dataset(seed + 5)
        forests = jax.device_get(fit_batch(jax.tree.map(lambda *a: np.stack(a), *pair)))
        for index, dataset in enumerate(pair):
            assert len(dataset.repeat_rows().y) > len(dataset.y)
            assert_same_forest(index_batch(forests, index), fit_forest(dataset))


def test_counts_give_the_observed_class_frequencies():
    X = np.repeat(np.arange(6.0), 2)
    labels = np.tile([0, 1], 6)
    counts = np.tile([900, 100], 6)
    forest = jaxreg.classification_forest(X, labels, counts=counts, key=KEY, n_trees=30)
    assert_allclose(forest.predict_proba(X)[:, 1], 0.1, atol=0.01)
    assert_allclose(forest.oob_error, 0.1, atol=1e-3)
    assert_allclose(forest.nodes.samples[:, 0].mean() / counts.sum(), 1 - 1 / np.e, 0.01)


def test_derivatives_agree_with_central_differences(x64):
    @make_derivative_check
    def check_forest(X, y, weights, counts):
        forest = fit_forest((X, y, None, weights, counts), sweep="vmap")
        return flatten_floats(forest, forest.predict(X), forest.oob_error)

    for seed in range(3):
        dataset = make_dataset(seed, has_ties=False)
        check_forest(dataset, dataset.counts)


@pytest.mark.parametrize("scale", [2.0**1020, 2.0**508, 2.0**-600])
def test_results_scale_with_y(scale):
    dataset = make_dataset(0)
    dataset = dataset._replace(y=dataset.y + 4)
    expected = fit_forest(dataset)
    actual = fit_forest(dataset._replace(y=dataset.y * scale))
    assert_allclose(actual.importances, expected.importances)
    assert_allclose(actual.predict(dataset.X), expected.predict(dataset.X) * scale)
    assert_allclose(actual.oob_error, float(expected.oob_error) * scale * scale)


@pytest.mark.parametrize(("memory_capacity", "expected_batch_size"), [(100, 7), (8, 4)])
def test_segmented_splitter_batches_as_many_trees_as_fit_in_memory(
    monkeypatch, memory_capacity, expected_batch_size
):
    """Two forests under `vmap` share the memory. Tracing is enough to see the batch size."""
    batch_sizes = []
    map_batches = builder.map_batches

    def record_batch_size(function, count, size, *arguments):
        batch_sizes.append(size)
        return map_batches(function, count, size, *arguments)

    monkeypatch.setattr(builder, "count_parallel_trees", lambda *_: memory_capacity)
    monkeypatch.setattr(builder, "map_batches", record_batch_size)
    fit = partial(jaxreg.regression_forest, key=KEY, n_trees=7, max_depth=1, sweep="vmap")
    forests = jax.eval_shape(jax.vmap(fit), *np.ones((2, 2, 32), "float32"))
    assert forests.n_nodes.shape == (2, 7) and batch_sizes[-1] == expected_batch_size
