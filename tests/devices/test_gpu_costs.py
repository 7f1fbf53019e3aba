"""Upper bounds on the cost of GPU programs, from their jaxprs and XLA's cost analysis."""

import math
from functools import partial

import jax
import jax.extend
import numpy as np
import pytest

import jaxreg
from jaxreg.linear import gram
from jaxreg.linear.ols import fit_ols_cholesky
from jaxreg.linear.qr import compute_qr
from jaxreg.resampling.estimator_spec import get_estimator_spec
from jaxreg.resampling.refit import Refit, make_fit_call
from jaxreg.runtime.block_loops import GPU_CHUNK_ELEMENTS
from jaxreg.runtime.block_sizes import GPU_BLOCK_ELEMENTS
from jaxreg.runtime.control_flow import jit_highest_precision
from jaxreg.runtime.placement import make_row_blocks
from jaxreg.tree.splitters import segmented

pytestmark = pytest.mark.usefixtures("as_gpu")


def make_specs(*shapes):
    return [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]


def list_equations(function, *shapes):
    """Each equation, with the names of the primitives that enclose it."""

    def iterate_equations(jaxpr, parents):
        for equation in jaxpr.eqns:
            yield equation, parents
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from iterate_equations(inner, (*parents, equation.primitive.name))

    return list(iterate_equations(jax.make_jaxpr(function)(*make_specs(*shapes)).jaxpr, ()))


def count_passes(equations, shape):
    """The number of loops that slice blocks from an array of `shape`."""
    return sum(
        equation.primitive.name == "dynamic_slice"
        and equation.invars[0].aval.shape == shape
        and "while" in parents
        for equation, parents in equations
    )


@pytest.mark.parametrize(("cov", "pass_count"), [("classical", 1), ("hc3", 2)])
def test_ols_has_minimal_pass_count_and_block_sized_temporaries(cov, pass_count, x64):
    shape = (5_000_003, 128)
    equations = list_equations(partial(fit_ols_cholesky, cov=cov), shape, shape[:1])
    assert count_passes(equations, shape) == pass_count
    sizes = {
        math.prod(variable.aval.shape) for equation, _ in equations for variable in equation.outvars
    }
    assert max(sizes - {math.prod(shape)}) <= math.prod(shape) / 4
    assert all(
        equation.outvars[0].aval.size < math.prod(shape) / 4
        for equation, _ in equations
        if equation.primitive.name == "pad"
    )


@pytest.mark.parametrize(("p", "max_flop_ratio"), [(128, 1.05), (2000, 0.7)])
def test_gram_product_has_no_tile_padding_or_lower_panels(p, max_flop_ratio):
    n = GPU_BLOCK_ELEMENTS // p
    first_pass = jit_highest_precision(
        lambda X, y: gram.compute_gram_sums(make_row_blocks(X, y), True)
    )
    costs = first_pass.lower(*make_specs((n, p), (n, 1))).cost_analysis()
    assert costs["flops"] <= max_flop_ratio * 2 * n * p**2


def test_qr_of_million_rows_takes_at_most_four_calls():
    equations = list_equations(compute_qr, (1_000_000, 21), (1_000_000, 1))
    shapes = [
        equation.invars[0].aval.shape
        for equation, parents in equations
        if equation.primitive.name == "qr" and "cond" not in parents
    ]
    assert 1 < len(shapes) <= 4 and max(shape[-2] for shape in shapes) <= 8192


def test_mle_step_has_one_pass_and_no_other_loop():
    shape = (5_000_003, 128)
    equations = list_equations(partial(jaxreg.mle, likelihood="bernoulli"), shape, shape[:1])
    # The enclosing loops are those over rounds and over the trials of a round.
    step_equations = [
        (equation, parents) for equation, parents in equations if parents.count("while") >= 2
    ]
    loops = [
        equation for equation, _ in step_equations if equation.primitive.name in ("while", "scan")
    ]
    assert len(loops) == 1
    assert (
        count_passes([pair for pair in step_equations if pair[1].count("while") == 3], shape) == 1
    )


def test_resampling_shares_row_products_across_batch():
    X, y = make_specs((1_000_000, 50), (1_000_000,))
    unused_fields = dict.fromkeys(["static_options", "traced_options", "key", "units", "row_count"])
    refit = Refit(spec=get_estimator_spec(jaxreg.ols), X=X, y=y, **unused_fields)
    batch_size = refit.select_batch_size(1100)
    fit_batch = jax.vmap(
        lambda X, y, counts: fit_ols_cholesky(X, y, counts=counts), (None, None, 0)
    )
    equations = list_equations(fit_batch, X.shape, y.shape, (batch_size, *y.shape))
    shapes = [
        equation.outvars[0].aval.shape
        for equation, _ in equations
        if equation.primitive.name == "dot_general"
    ]
    pair_count = 52 * 53 // 2 + 1
    assert batch_size >= 200
    assert {shape for shape in shapes if pair_count in shape} == {(batch_size, pair_count)}


def test_vmap_over_shared_rows_has_bounded_temporaries():
    fit_batch = jax.vmap(
        lambda X, y, weights: jaxreg.ols(X, y, weights=weights, cov="hc3"), (None, None, 0)
    )
    equations = list_equations(fit_batch, (500_000, 50), (500_000,), (400, 500_000))
    sizes = [variable.aval.size for equation, _ in equations for variable in equation.outvars]
    assert max(sizes) <= 2 * GPU_CHUNK_ELEMENTS


@pytest.mark.parametrize("fit_tree", [jaxreg.regression_tree, jaxreg.classification_tree])
def test_resampled_trees_fill_their_share_of_memory(fit_tree, monkeypatch):
    memory_limit = 2**31
    monkeypatch.setattr(segmented, "get_memory_limit", lambda: memory_limit)
    X, y = np.zeros((20_000, 10), "float32"), np.arange(20_000) % 5
    refit = make_fit_call(fit_tree, {}, jax.random.key(0), None).prepare_refit(
        X, y, allow_padding=False
    )
    counts = jax.ShapeDtypeStruct((refit.select_batch_size(10_000), len(X)), "int32")
    fit_batch = jax.jit(jax.vmap(lambda refit, counts: refit(0, counts=counts), (None, 0)))
    memory = fit_batch.lower(refit, counts).compile().memory_analysis()
    assert 0.1 < (memory.temp_size_in_bytes + memory.output_size_in_bytes) / memory_limit < 0.5
