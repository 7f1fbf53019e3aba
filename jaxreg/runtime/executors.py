"""Passes over the rows: in one program, on a CPU's threads, or on the devices of a mesh."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from threading import Lock
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxreg.runtime.block_loops import (
    Args,
    map_all_blocks,
    map_block_range,
    merge_partial_results,
    reduce_all_blocks,
    reduce_block_range,
)
from jaxreg.runtime.control_flow import jit_highest_precision
from jaxreg.runtime.padding import allocate_aligned
from jaxreg.runtime.platform import get_core_count
from jaxreg.runtime.pytree import Static
from jaxreg.runtime.row_blocks import BlockFunction, RowBlocks, tree_add
from jaxreg.runtime.sharding import MeshAxes
from jaxreg.runtime.threads import map_tasks
from jaxreg.runtime.tracing import is_tracing

TASK_ELEMENTS = 2**22  # that a thread reads in one call


@dataclass(frozen=True)
class SequentialExecutor:
    """Each pass is one compiled loop."""

    runs_from_python = False

    @property
    def mesh_axes(self) -> MeshAxes | None:
        return None

    def reduce_blocks[T](
        self, reducer: BlockFunction, rows: RowBlocks, state: T | None, args: Args
    ) -> T:
        return reduce_all_blocks(rows, reducer, state, args)

    def map_blocks(self, mapper: BlockFunction, rows: RowBlocks, args: Args) -> Any:
        return map_all_blocks(mapper, rows, args)

    def map_first_block(self, mapper: BlockFunction, rows: RowBlocks, args: Args) -> Any:
        return _apply_to_first_block(mapper, rows, args)

    def get_column_rows(self, rows: RowBlocks) -> RowBlocks:
        return rows

    def to_sequential(self) -> "SequentialExecutor":
        return SequentialExecutor()


@jit_highest_precision
def _apply_to_first_block(mapper: BlockFunction, rows: RowBlocks, args: Args) -> Any:
    return mapper.function(rows.read_block(0), *args)


@dataclass(frozen=True)
class ThreadedExecutor(SequentialExecutor):
    """Each thread takes a range of blocks. Inside a compiled stage, passes are sequential."""

    runs_from_python = True

    def reduce_blocks[T](
        self, reducer: BlockFunction, rows: RowBlocks, state: T | None, args: Args
    ) -> T:
        if is_tracing() or reducer.merge is None:
            return super().reduce_blocks(reducer, rows, state, args)
        # The ranges do not depend on the core count, so neither does the rounding.
        ranges = _split_blocks(rows, thread_count=2, max_range_count=16)
        results = map_tasks(
            lambda own: reduce_block_range(reducer, rows, state, args, *own), ranges
        )
        return merge_partial_results(reducer, results)

    def map_blocks(self, mapper: BlockFunction, rows: RowBlocks, args: Args) -> Any:
        if is_tracing() or rows.n < 2 * rows.block_rows:
            return super().map_blocks(mapper, rows, args)
        ranges = _split_blocks(rows, thread_count=get_core_count(), max_range_count=256)
        block_capacity = Static(-(-rows.capacity // rows.block_rows) // len(ranges) + 2)
        outputs: list[object] = []  # allocated by the first task to finish, which knows the dtypes
        lock = Lock()

        def allocate_output(values: np.ndarray) -> np.ndarray:
            output = allocate_aligned((rows.capacity, *values.shape[1:]), values.dtype)
            output[rows.n :] = 0
            return output

        def write_range(block_range: tuple[Any, Any]) -> None:
            start, stop = (min(int(index) * rows.block_rows, int(rows.n)) for index in block_range)
            result = map_block_range(mapper, rows, args, *block_range, block_capacity)
            result = jax.tree.map(np.asarray, result)
            with lock:
                if not outputs:
                    outputs.append(jax.tree.map(allocate_output, result))
            for output, values in zip(*map(jax.tree.leaves, (outputs, result)), strict=True):
                output[start:stop] = values[rows.block_rows :][: stop - start]

        map_tasks(write_range, ranges)
        return outputs[0]


def _split_blocks(
    rows: RowBlocks, thread_count: int, max_range_count: int
) -> Sequence[tuple[Any, Any]]:
    """Ranges of block indices, equally many for each thread."""
    block_count = -(-int(rows.n) // rows.block_rows)
    block_capacity = -(-rows.capacity // rows.block_rows)
    tasks_per_thread = -(-rows.capacity * max(rows.p, 1) // (thread_count * TASK_ELEMENTS))
    range_count = min(
        thread_count * tasks_per_thread,
        max_range_count,
        block_capacity,
        max(2, block_capacity // 16),
    )
    return list(pairwise(np.arange(range_count + 1, dtype="int32") * block_count // range_count))


@dataclass(frozen=True)
class ShardedExecutor(SequentialExecutor):
    """Each device reduces its own rows. XLA partitions the other passes itself."""

    axes: MeshAxes

    @property
    def mesh_axes(self) -> MeshAxes:
        return self.axes

    def reduce_blocks[T](
        self, reducer: BlockFunction, rows: RowBlocks, state: T | None, args: Args
    ) -> T:
        if reducer.merge is None:
            return super().reduce_blocks(reducer, rows, state, args)
        return _reduce_shards(
            Static(self.axes), reducer, rows.with_sequential_executor(), state, args
        )

    def map_first_block(self, mapper: BlockFunction, rows: RowBlocks, args: Args) -> Any:
        return _map_first_shard(Static(self.axes), mapper, rows.with_sequential_executor(), args)


@jit_highest_precision
def _reduce_shards[T](
    mesh_axes: Static[MeshAxes],
    reducer: BlockFunction,
    rows: RowBlocks,
    state: T | None,
    args: Args,
) -> T:
    axes = mesh_axes.value

    def reduce_shard(shard: RowBlocks, state: T | None, args: Args) -> T:
        result = reduce_all_blocks(shard, reducer, state, args)
        if reducer.merge is tree_add:
            return lax.psum(result, axes.names)
        stacked = lax.all_gather(result, axes.names)
        results = [jax.tree.map(itemgetter(index), stacked) for index in range(axes.size)]
        return merge_partial_results(reducer, results)

    return axes.run_sharded(reduce_shard, rows, state, args)


@jit_highest_precision
def _map_first_shard(
    mesh_axes: Static[MeshAxes], mapper: BlockFunction, rows: RowBlocks, args: Args
) -> Any:
    def map_shard(shard: RowBlocks, args: Args) -> object:
        result = mapper.function(shard.read_block(0), *args)
        return jax.tree.map(itemgetter(0), lax.all_gather(result, mesh_axes.value.names))

    return mesh_axes.value.run_sharded(map_shard, rows, args)
