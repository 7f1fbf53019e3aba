"""Checks that need several devices. test_sharding.py runs them in processes that have some."""

import math
import re
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxreg
from jaxreg.resampling.bootstrap import JACKKNIFE_GROUPS
from jaxreg.runtime.sharding import get_row_axes
from tests.properties.designs import (
    SHAPES,
    assert_results_close,
    draw_dataset,
    solve_by_pseudoinverse,
)
from tests.support import assert_allclose, make_regression_data, make_weights

pytestmark = pytest.mark.usefixtures("x64")
N, P = 4096, 5
X, Y = make_regression_data(N, P)
KEY = jax.random.key(0)


def shard_rows(*arrays, kind=AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("rows",), (kind,))
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("rows")))


def count_exchanged_elements(program):
    """How many numbers each exchange between devices gives a device."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    results = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", program.as_text())
    shapes = [re.findall(r"\[([\d,]*)\]", result) for result in results]
    return [
        sum(math.prod(map(int, re.findall(r"\d+", s))) for s in local_rows) for local_rows in shapes
    ]


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(
    "fit",
    [partial(jaxreg.ols, cov="hc3"), partial(jaxreg.mle, likelihood="student_t", df=5)],
    ids=["ols", "mle"],
)
def test_sharded_fit_exchanges_no_rows(fit, kind):
    data = shard_rows(X, Y, make_weights(N), kind=kind)
    program = jax.jit(lambda X, y, w: fit(X, y, weights=w)).lower(*data).compile()
    assert 0 < max(count_exchanged_elements(program)) <= 2 * 4 * (P + 2) ** 2 < N / 4
    actual, expected = program(*data), fit(X, Y, weights=make_weights(N))
    assert_allclose([actual.params, actual.stderr], [expected.params, expected.stderr], 1e-7)


def test_eager_sharded_fit_equals_unsharded_fit():
    collinear = X + 1e5 * X[:, :1]  # which takes the QR and refinement
    parts, y = shard_rows(collinear, Y)
    groups = np.arange(N) % 37
    with jax.set_mesh(parts.sharding.mesh):
        actual = jaxreg.ols(parts, Y, cov="cluster", groups=groups)
        predictions = actual.predict(parts)
    expected = jaxreg.ols(collinear, Y, cov="cluster", groups=groups)
    assert_allclose([actual.params, actual.stderr], [expected.params, expected.stderr], 1e-7)
    assert_allclose(predictions, expected.predict(collinear), 1e-6)
    assert not predictions.is_fully_replicated
    assert_allclose(jaxreg.mle(*shard_rows(X), y).params, jaxreg.ols(X, Y).params, 1e-7)


def test_derivatives():
    compute_slope = jax.jit(jax.grad(lambda X, y: jaxreg.ols(X, y).params.sum(), 1))
    assert_allclose(compute_slope(*shard_rows(X, Y)), compute_slope(X, Y), 1e-7)


def test_vmap_divides_data_sets_and_not_their_rows():
    data = shard_rows(X.reshape(8, -1, P), Y.reshape(8, -1), kind=AxisType.Auto)
    program = jax.jit(jax.vmap(lambda X, y: jaxreg.ols(X, y).params)).lower(*data).compile()
    assert max(count_exchanged_elements(program), default=0) < N / 8
    assert_allclose(program(*data)[0], jaxreg.ols(X[:512], Y[:512]).params)


@pytest.mark.parametrize("sweep", ["serial", "vmap"])
def test_trees_divide_the_columns(sweep):
    grow = partial(jaxreg.regression_tree, max_depth=5, max_features=4, key=KEY, sweep=sweep)
    assert grow(*shard_rows(X, Y)).to_text() == grow(X, Y).to_text()
    program = jax.jit(grow).lower(*shard_rows(X, Y)).as_text()
    assert f"2x2x{N}xui32" in program and f"2x{P}x{N}xui32" not in program


def test_forests_and_the_bootstrap_divide_their_fits():
    grow = partial(jaxreg.regression_forest, key=KEY, n_trees=6, max_depth=3)
    actual, expected = grow(*shard_rows(X, Y)), grow(X, Y)
    assert_allclose(actual.predict(X), expected.predict(X))
    assert_allclose(actual.oob_error, expected.oob_error)
    resample = partial(jaxreg.bootstrap, jaxreg.ols, key=KEY, n_resamples=44)
    assert_allclose(resample(*shard_rows(X, Y)).replicates, resample(X, Y).replicates)
    program = jax.jit(lambda X, y: resample(X, y).stderr).lower(*shard_rows(X, Y)).as_text()
    fits = 44 + JACKKNIFE_GROUPS
    assert f"<{fits // 4}x{N}x" in program and f"<{fits}x{N}x" not in program


@pytest.mark.parametrize("shape", SHAPES)
def test_sharded_ols_is_the_pseudoinverse_solution(shape):
    @settings(max_examples=15)
    @given(draw_dataset(shape))
    def check(data):
        X, y, w = shard_rows(*data[:3], kind=AxisType.Auto)
        assert get_row_axes(X).size == 4
        fit = jaxreg.ols(X, y, weights=w, ridge=data.ridge)
        assert_results_close(fit.params, solve_by_pseudoinverse(*data))
        expected = jaxreg.ols(data.X, data.y, weights=data.weights, ridge=data.ridge)
        assert_results_close(fit.stderr, expected.stderr)

    check()


def test_statistic_of_sharded_resamples_reads_new_values():
    def scale_params(fit):
        return factor * fit.params

    resample = partial(jaxreg.bootstrap, jaxreg.ols, key=KEY, n_resamples=44, solver="cholesky")
    expected = resample(X, Y).replicates
    for factor in (1.0, 2.0):
        assert_allclose(
            resample(*shard_rows(X, Y), statistic=scale_params).replicates, factor * expected
        )


@pytest.mark.parametrize(
    "fit",
    [jaxreg.ols, jaxreg.mle, partial(jaxreg.regression_tree, max_depth=2)],
    ids=["ols", "mle", "tree"],
)
def test_each_device_fits_its_own_rows_inside_shard_map(fit):
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,))
    specs = {"in_specs": (PartitionSpec("rows"),) * 2, "out_specs": PartitionSpec("rows")}
    predict = jax.shard_map(lambda X, y: fit(X, y).predict(X), mesh=mesh, **specs)
    parts = zip(np.split(X, 4), np.split(Y, 4), strict=True)
    assert_allclose(
        jax.jit(predict)(X, Y), np.concatenate([fit(a, b).predict(a) for a, b in parts]), 1e-7
    )


def test_derivative_through_shard_map_sums_over_devices_only_for_shared_inputs():
    def compute_loss(X, y, ridge):
        return jaxreg.ols(X, y, ridge=ridge).coef[:1] ** 2

    mesh, rows = jax.make_mesh((4,), ("rows",), (AxisType.Auto,)), PartitionSpec("rows")
    specs = {"in_specs": (rows, rows, PartitionSpec()), "out_specs": rows}
    mapped = jax.jit(jax.shard_map(compute_loss, mesh=mesh, **specs))
    actual = jax.jit(jax.grad(lambda *args: mapped(*args).sum(), (1, 2)))(X, Y, 9.0)
    differentiate = jax.jit(jax.grad(lambda *args: compute_loss(*args).sum(), (1, 2)))
    parts = [differentiate(*part, 9.0) for part in zip(np.split(X, 4), np.split(Y, 4), strict=True)]
    assert_allclose(actual[0], np.concatenate([in_y for in_y, _ in parts]), 1e-7)
    assert_allclose(actual[1], sum(in_ridge for _, in_ridge in parts))


def test_a_likelihood_closes_over_a_value_of_each_device():
    def fit_with(delta):
        return jaxreg.mle(
            X, Y, likelihood=lambda y, eta: -((delta[0] + (y - eta) ** 2) ** 0.5)
        ).coef

    mesh, rows = jax.make_mesh((4,), ("rows",), (AxisType.Auto,)), PartitionSpec("rows")
    deltas = np.logspace(-1, 1, 4)
    actual = jax.jit(jax.shard_map(fit_with, mesh=mesh, in_specs=rows, out_specs=rows))(deltas)
    assert_allclose(actual, np.concatenate([fit_with([delta]) for delta in deltas]), 1e-7)
