"""Bottom-up and top-down passes over the node table."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.tree.nodes import Nodes

WINDOW_SIZE = 512  # the nodes of one level that an iteration updates


class LevelTraversal(NamedTuple):
    """Level-order passes, whose cost is proportional to `node_count`."""

    nodes: Nodes
    node_count: Int[Array, ""]

    def _traverse(
        self, update: Callable[[Array, Array], Array], values: Array, is_upward: bool
    ) -> Array:
        """Replace `values[index]` by `update(values, index)`, for one level after another."""
        depth = self.nodes.depth
        window_size = min(WINDOW_SIZE, len(values))

        def update_window(state: tuple[Array, Array]) -> tuple[Array, Array]:
            visited_count, values = state
            cursor = self.node_count - 1 - visited_count if is_upward else visited_count
            start = jnp.clip(cursor - (window_size - 1) * is_upward, 0, len(values) - window_size)
            index = start + jnp.arange(window_size, dtype="int32")
            is_ready = (depth[index] == depth[cursor]) & (index < self.node_count)
            is_ready &= index <= cursor if is_upward else index >= cursor
            window = jnp.where(is_ready, update(values, index).T, values[index].T).T
            visited_count += is_ready.sum(dtype="int32")
            return visited_count, lax.dynamic_update_slice_in_dim(values, window, start, 0)

        initial = jnp.int32(0), values
        return lax.while_loop(lambda state: state[0] < self.node_count, update_window, initial)[1]

    def accumulate_up(self, values: Array, contribute: Callable[[Array, Array], Array]) -> Array:
        """Add `contribute(child's total, child)` of both children to each node's value."""

        def update(totals: Array, index: Array) -> Array:
            left = self.nodes.left[index]
            from_children = sum(contribute(totals[child], child) for child in (left, left + 1))
            return values[index] + jnp.where(left > 0, jnp.asarray(from_children).T, 0).T

        return self._traverse(update, values, is_upward=True)

    def propagate_down(self, values: Array, inherit: Callable[[Array, Array], Array]) -> Array:
        """Keep the root's value, and give each other node `inherit(parent's result, node)`."""
        parents = self.find_parents()

        def update(results: Array, index: Array) -> Array:
            inherited = inherit(results[parents[index]], index)
            return jnp.where(index > 0, inherited.T, values[index].T).T

        return self._traverse(update, values, is_upward=False)

    def find_parents(self) -> Int[Array, " m"]:
        table_size = len(self.nodes.left)
        internal_nodes = jnp.nonzero(self.nodes.left > 0, size=table_size)[0].astype("int32")
        return internal_nodes[jnp.maximum(jnp.arange(table_size) - 1, 0) // 2]

    def sum_subtrees(self, values: Float[Array, "m *rest"]) -> Float[Array, "m *rest"]:
        """Sum `values` over each node's subtree, with derivatives of any order in both modes.

        Reverse mode cannot differentiate a loop of unknown length. The sums solve a triangular
        linear system, whose transpose is solved by summing over each node's ancestors.
        """
        left = self.nodes.left

        def subtract_children(totals: Array) -> Array:
            return totals - jnp.where(left > 0, (totals[left] + totals[left + 1]).T, 0).T

        def sum_descendants(_: object, terms: Array) -> Array:
            return self.accumulate_up(terms, lambda total, _: total)

        def sum_ancestors(_: object, terms: Array) -> Array:
            return self.propagate_down(terms, lambda inherited, node: inherited + terms[node])

        return lax.custom_linear_solve(subtract_children, values, sum_descendants, sum_ancestors)


class WeightedTree:
    """A fixed tree and the leaf of each row, with weighted means that are differentiable."""

    def __init__(
        self, traversal: LevelTraversal, leaves: Int[Array, " n"], row_weights: Float[Array, " n"]
    ) -> None:
        self.traversal = traversal
        self.nodes = traversal.nodes
        self.leaves = leaves
        self.row_weights = row_weights
        self.node_weights = traversal.sum_subtrees(self.sum_leaves(jnp.ones_like(row_weights)))
        self.divisor = jnp.where(self.node_weights > 0, self.node_weights, 1)

    def sum_leaves(self, terms: Float[Array, "n *rest"]) -> Float[Array, "m *rest"]:
        """Sum the weighted `terms` of each leaf's rows. Internal nodes get 0."""
        weighted_terms = (self.row_weights * terms.T).T
        return jax.ops.segment_sum(weighted_terms, self.leaves, len(self.nodes.left))

    def average_rows(self, terms: Float[Array, "n k c"]) -> Float[Array, "m k c"]:
        return self.traversal.sum_subtrees(self.sum_leaves(terms)) / self.divisor[:, None, None]

    def average_children(self, values: Float[Array, " m"]) -> Float[Array, " m"]:
        weighted = self.node_weights * values
        return (weighted[self.nodes.left] + weighted[self.nodes.left + 1]) / self.divisor
