"""The rows of a batch of nodes as consecutive segments of one array, and segmented reductions."""

from collections.abc import Callable
from types import EllipsisType
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, UInt32

from jaxreg.tree.splitters.base import NodeBatch, SortedIndices

RADIX = 8  # elements in each block of a reduction's hierarchy

Positions = Array | EllipsisType  # `...` selects all


class Segments(NamedTuple):
    """A position is an index into the `w` rows of the batch, of which the last may be padding."""

    node: Int[Array, " w"]
    rank: Int[Array, " w"]  # within the node
    is_row: Bool[Array, " w"]  # false for padding
    buffer_index: Int[Array, " w"]  # with `source`, the position's index in `SortedIndices`
    source: Int[Array, " w"]
    start: Int[Array, " K"]  # each node's range of positions
    stop: Int[Array, " K"]

    def read_words(
        self, indices: SortedIndices, feature: ArrayLike = 0, positions: Positions = ...
    ) -> UInt32[Array, "..."]:
        return gather(indices, (self.buffer_index[positions], feature, self.source[positions]))

    def broadcast(self, by_node: Array) -> Array:
        """Materialize the value of each position's node, so that all features share it."""
        return lax.optimization_barrier(gather(by_node, self.node))

    def mask_nodes(self, is_selected: Bool[Array, " K"]) -> Bool[Array, " w"]:
        return lax.optimization_barrier(self.is_row & gather(is_selected, self.node))

    def reduce(self, reduction: Callable[..., Array], identity: ArrayLike, values: Array) -> Array:
        """Apply `reduction` to each node's `values`, in a fixed order with small rounding errors.

        Blocks of `RADIX` values are reduced repeatedly. A node is the union of fewer than `RADIX`
        blocks of each level at each of its ends.
        """
        offsets = jnp.arange(RADIX - 1, dtype="int32")
        trailing_axes = (1,) * (values.ndim - 1)
        start = self.start[:, None]
        stop = self.stop[:, None]
        parts = []
        while True:
            values = lax.optimization_barrier(values)
            inner_start = jnp.minimum(start + (-start & RADIX - 1), stop)
            inner_stop = jnp.maximum(stop & -RADIX, inner_start)
            for edge_start, edge_stop in ((start, inner_start), (inner_stop, stop)):
                index = edge_start + offsets
                is_inside = (index < edge_stop).reshape(-1, RADIX - 1, *trailing_axes)
                blocks = gather(values, jnp.minimum(index, len(values) - 1))
                parts.append(jnp.where(is_inside, blocks, identity))
            if len(values) < RADIX:
                return reduction(jnp.concatenate(parts, 1), 1).astype(values.dtype)
            full_blocks = values[: len(values) // RADIX * RADIX]
            reduced = reduction(full_blocks.reshape(-1, RADIX, *values.shape[1:]), 1)
            values = reduced.astype(values.dtype)
            start = inner_start // RADIX
            stop = inner_stop // RADIX


def make_segments(batch: NodeBatch, window_size: int) -> Segments:
    """Lay out `batch`, whose row counts must sum to at most `window_size`."""
    stop = jnp.cumsum(batch.row_count, dtype="int32")
    start = stop - batch.row_count
    positions = jnp.arange(window_size, dtype="int32")
    node = jnp.int32(jnp.searchsorted(stop[:-1], positions, "right", method="scan_unrolled"))
    is_row = positions < stop[-1]
    rank = positions - start[node]
    segments = Segments(
        node=node,
        rank=rank,
        is_row=is_row,
        buffer_index=batch.buffer_index[node],
        source=jnp.where(is_row, batch.start[node] + rank, 0),
        start=start,
        stop=stop,
    )
    # Without the barrier, XLA may repeat the binary search for every feature.
    return lax.optimization_barrier(segments)


def gather(values: Array, index: ArrayLike | tuple[ArrayLike, ...]) -> Array:
    """Read `values[index]`, for indices that are known to be in bounds and not negative."""
    return values.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
