"""The compiled loops over blocks of rows, with their rules for `vmap` and `grad`."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxreg.runtime.batching import chunked_vmap
from jaxreg.runtime.control_flow import jit_highest_precision
from jaxreg.runtime.derivatives import compute_jvp
from jaxreg.runtime.platform import is_cpu
from jaxreg.runtime.pytree import Static
from jaxreg.runtime.row_blocks import BlockFunction, RowBlocks, tree_add
from jaxreg.runtime.tracing import is_tracing

# In the blocks of all the batch elements of a `vmap` that run at once.
CPU_CHUNK_ELEMENTS = 2**18
GPU_CHUNK_ELEMENTS = 2**29

Args = Sequence[object]


@jit_highest_precision
def reduce_block_range[T](
    reducer: BlockFunction, rows: RowBlocks, state: T | None, args: Args, start: Array, stop: Array
) -> T:
    """Reduce blocks `start` to `stop`. A `state` of None makes the reduction a sum."""
    is_sum = state is None
    if rows.is_single_block:
        return reducer.update(state, rows.read_block(0), args, is_sum)
    if state is None:
        state = _make_zero_output(lambda: reducer.function(rows.read_block(0), *args))

    def update(index: Array, state: T) -> T:
        return reducer.update(state, rows.read_block(index), args, is_sum)

    return lax.fori_loop(start, stop, update, state)


@jit_highest_precision
def merge_partial_results[T](reducer: BlockFunction, results: list[T]) -> T:
    merge = reducer.merge
    assert merge is not None
    if merge is tree_add or len(results) == 1:
        return reduce(merge, results)
    others = jax.tree.map(lambda *leaves: jnp.stack(leaves), *results[1:])
    return lax.scan(lambda merged, result: (merge(merged, result), None), results[0], others)[0]


@jit_highest_precision
def map_block_range(
    mapper: BlockFunction,
    rows: RowBlocks,
    args: Args,
    start: Array,
    stop: Array,
    block_capacity: Static[int],
) -> Any:
    """The values of blocks `start` to `stop`, after one spare block for the last one to overlap."""
    first_row = (start - 1) * rows.block_rows
    row_count = block_capacity.value * rows.block_rows
    return _write_blocks(mapper, rows, args, start, stop, first_row, row_count)


def _write_blocks(
    mapper: BlockFunction,
    rows: RowBlocks,
    args: Args,
    start: Array | int,
    stop: Array,
    first_row: Array | int,
    row_count: int,
) -> Any:
    def write_block[T](iteration: Array, output: T) -> T:
        # In reverse order, so that the rows which the last block masks are overwritten.
        block = rows.read_block(stop - 1 - iteration)
        offset = block.index[0] - first_row
        write = partial(lax.dynamic_update_slice_in_dim, start_index=offset, axis=0)
        return jax.tree.map(write, output, mapper.function(block, *args))

    output = _make_zero_output(lambda: mapper.function(rows.read_block(0), *args), row_count)
    return lax.fori_loop(jnp.int32(0), stop - start, write_block, output)


def _make_zero_output[T](function: Callable[[], T], row_count: int | None = None) -> T:
    def make_zeros(spec: jax.ShapeDtypeStruct) -> Array:
        shape = spec.shape if row_count is None else (row_count, *spec.shape[1:])
        return jnp.zeros(shape, spec.dtype)

    return jax.tree.map(make_zeros, jax.eval_shape(function))


def _count_blocks(rows: RowBlocks) -> Array:
    return jnp.int32(-(-rows.n // rows.block_rows))


def _reduce_blocked[T](rows: RowBlocks, reducer: BlockFunction, state: T | None, args: Args) -> T:
    return reduce_block_range(reducer, rows, state, args, jnp.int32(0), _count_blocks(rows))


def _reduce_unblocked[T](rows: RowBlocks, reducer: BlockFunction, state: T | None, args: Args) -> T:
    return reducer.update(state, rows.read_all_rows(), args, state is None)


def _map_blocked(mapper: BlockFunction, rows: RowBlocks, args: Args) -> Any:
    if rows.is_single_block:
        return mapper.function(rows.read_block(0), *args)
    return _write_blocks(mapper, rows, args, 0, _count_blocks(rows), 0, rows.capacity)


def _map_unblocked(mapper: BlockFunction, rows: RowBlocks, args: Args) -> Any:
    return mapper.function(rows.read_all_rows(), *args)


def _with_unblocked_jvp[F: Callable[..., object]](
    blocked: F, unblocked: Callable[..., object]
) -> F:
    """Reverse mode through a loop of slices is quadratic, so derivatives take all rows at once."""
    function = jax.custom_jvp(blocked)
    function.defjvp(partial(compute_jvp, jit_highest_precision(unblocked)), symbolic_zeros=True)
    # Behind the rule, `jit` cannot see which arguments are unused, and would transfer them all.
    with_rule = jit_highest_precision(function)
    without_rule = jit_highest_precision(blocked)
    return cast(F, lambda *args: with_rule(*args) if is_tracing() else without_rule(*args))


def _get_chunk_size(rows: RowBlocks, is_batched: RowBlocks) -> int:
    """How many batch elements run at once: what fits a CPU's cache, or a GPU's memory.

    On a GPU the limit applies to shared rows too, since each batch element weights its own copy.
    """
    if is_cpu() and not any(jax.tree.leaves(is_batched.X)):
        return 0
    *_, n, p = rows.X.shape
    limit = CPU_CHUNK_ELEMENTS if is_cpu() else GPU_CHUNK_ELEMENTS
    return max(1, limit // (min(n, rows.block_rows) * (p + 1)))


def _with_chunked_batching[F: Callable[..., object]](function: F) -> F:
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap  # type: ignore[arg-type]
    def map_chunks(_size: int, is_batched: Any, rows: RowBlocks, *args: object) -> object:
        chunk_size = _get_chunk_size(rows, is_batched[0])
        result = chunked_vmap(function, is_batched, rows, *args, chunk_size=chunk_size)
        return result, jax.tree.map(lambda _: True, result)

    return cast(F, mapped)


def with_chunked_vmap[F: Callable[..., object]](fit: F) -> F:
    """`fit(rows, ...)`, which under `vmap` finishes one chunk of data sets before the next.

    An eager call runs `fit` itself.
    """
    traced = _with_unblocked_jvp(_with_chunked_batching(fit), fit)
    return cast(F, lambda *args: traced(*args) if is_tracing() else fit(*args))


reduce_all_blocks = _with_unblocked_jvp(_with_chunked_batching(_reduce_blocked), _reduce_unblocked)
map_all_blocks = _with_unblocked_jvp(_map_blocked, _map_unblocked)
