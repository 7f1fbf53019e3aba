"""Passes over host arrays that are sent to an accelerator a block at a time.

The accelerator computes on one group of blocks while the next is in transfer, and needs memory
for only two groups. Every block has the same shape, so one program serves all row counts.
"""

from collections.abc import Iterator
from itertools import batched
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

from jaxreg.runtime.block_loops import Args, merge_partial_results
from jaxreg.runtime.control_flow import jit_highest_precision
from jaxreg.runtime.executors import SequentialExecutor
from jaxreg.runtime.resources import get_memory_limit
from jaxreg.runtime.row_blocks import BlockFunction, RowBlocks
from jaxreg.runtime.threads import map_tasks

BLOCKS_PER_GROUP = 8
MAX_CACHED_SHARE = 0.5  # of the accelerator's memory


class TransferredBlock(NamedTuple):
    """One block on the accelerator. The last block overlaps the one before it."""

    rows: RowBlocks  # its arrays hold this block, and its row count is that of all the blocks
    start: Int[Array, ""]
    first_unvisited: Int[Array, ""]


class StreamingExecutor:
    """Passes over `rows`, whose arrays are on the host.

    With `use_cache`, blocks stay on the accelerator for later passes if they fit in its memory.
    """

    runs_from_python = True
    mesh_axes = None

    def __init__(self, rows: RowBlocks, use_cache: bool) -> None:
        self._rows = rows
        byte_count = sum(array.nbytes for array in jax.tree.leaves(rows))
        self._uses_cache = use_cache and byte_count <= MAX_CACHED_SHARE * get_memory_limit()
        self._cache: dict[int, list[TransferredBlock]] = {}

    def _iterate_groups(self) -> Iterator[list[TransferredBlock]]:
        first_rows = range(0, self._rows.capacity, self._rows.block_rows)
        for index, group in enumerate(batched(first_rows, BLOCKS_PER_GROUP)):
            blocks = self._cache.get(index) or map_tasks(self._transfer_block, group)
            if self._uses_cache:
                self._cache[index] = blocks
            yield blocks

    def _transfer_block(self, first_unvisited: int) -> TransferredBlock:
        row_count, size = self._rows.capacity, self._rows.block_rows
        start = min(first_unvisited, row_count - size)
        window = jax.tree.map(lambda array: array[start : start + size], self._rows)
        window = window.replace(unpadded_row_count=np.int32(row_count))
        return TransferredBlock(
            *jax.device_put((window, np.int32(start), np.int32(first_unvisited)))
        )

    def reduce_blocks[T](
        self, reducer: BlockFunction, rows: RowBlocks, state: T | None, args: Args
    ) -> T:
        is_sum = state is None
        args = jax.device_put(args)
        for blocks in self._iterate_groups():
            jax.block_until_ready(state)  # releases the previous group
            if is_sum:
                terms: list[T] = [_update_state(reducer, block, None, args) for block in blocks]
                state = merge_partial_results(reducer, terms if state is None else [state, *terms])
            else:
                for block in blocks:
                    state = _update_state(reducer, block, state, args)
        assert state is not None
        return state

    def map_blocks(self, mapper: BlockFunction, rows: RowBlocks, args: Args) -> Any:
        """The results are host arrays."""
        args = jax.device_put(args)
        results: list[object] = []
        for blocks in self._iterate_groups():
            results += jax.device_get(
                [_update_state(mapper, block, None, args) for block in blocks]
            )
        overlap = -self._rows.capacity % self._rows.block_rows
        results[-1] = jax.tree.map(lambda array: array[overlap:], results[-1])
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *results)

    def map_first_block(self, mapper: BlockFunction, rows: RowBlocks, args: Args) -> Any:
        return _update_state(mapper, next(self._iterate_groups())[0], None, args)

    def get_column_rows(self, rows: RowBlocks) -> RowBlocks:
        X, y = jax.tree.map(lambda matrix: matrix[:, :0], (rows.X, rows.y))
        return rows.with_sequential_executor().replace(X=X, y=y)

    def to_sequential(self) -> SequentialExecutor:
        return SequentialExecutor()


@jit_highest_precision
def _update_state[T](
    reducer: BlockFunction, transferred: TransferredBlock, state: T | None, args: Args
) -> T:
    block = transferred.rows.read_window(transferred.start, transferred.first_unvisited)
    return reducer.update(state, block, args, state is None)
