"""Trees and forests under JAX's debugging modes and inside `shard_map`."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxreg
from tests.support import assert_allclose, make_regression_data

X, Y = make_regression_data(30)
KEY = jax.random.key(0)


def compute_results(X, y, sweep="serial"):
    tree = jaxreg.prune(jaxreg.regression_tree(X, y, sweep=sweep), ccp_alpha=0.05)
    forest = jaxreg.regression_forest(X, y, key=KEY, n_trees=2, sweep=sweep)
    models = [(model.predict(X), model.importances) for model in (tree, forest)]
    permuted = forest.permutation_importances(X, y, key=KEY, repeats=1)
    return jax.tree.leaves((models, permuted, forest.oob_error, tree.depth, forest.n_leaves))


def assert_eager_results(actual):
    for pair in zip(actual, compute_results(X, Y), strict=True):
        assert_allclose(*map(np.asarray, pair))


@pytest.mark.parametrize("mode", [jax.disable_jit, partial(jax.debug_nans, True)])
def test_debugging_modes_change_no_result(mode):
    with mode():
        actual = compute_results(X, Y)
    assert_eager_results(actual)


@pytest.mark.parametrize("sweep", ["serial", "vmap"])
def test_shard_map_equals_eager(sweep, x64):
    def compute_shard(X, y):
        return [result[None] for result in compute_results(X, y, sweep)]

    mesh = Mesh(jax.devices()[:1], "shards")
    spec = PartitionSpec("shards")
    results = jax.jit(jax.shard_map(compute_shard, mesh=mesh, in_specs=spec, out_specs=spec))(X, Y)
    assert_eager_results([result[0] for result in results])
