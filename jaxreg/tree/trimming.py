"""The conversion of a node table to the dtype and length of a result."""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxreg.runtime.control_flow import jit_highest_precision
from jaxreg.runtime.dispatch import select_for_platform, select_for_tracing
from jaxreg.runtime.dtypes import AnyArray
from jaxreg.runtime.padding import pad_rows, round_to_power_of_two
from jaxreg.runtime.pytree import Static
from jaxreg.tree.nodes import Nodes

MIN_TABLE_LENGTH = 128
MIN_DEVICE_TRIM_SIZE = 2**16  # from this many entries, a GPU trims a table before its transfer
MIN_COPIED_SIZE = 4096  # a view of a smaller array of one tree retains too little memory to matter


def trim_node_table(nodes: Nodes, node_count: AnyArray, status: AnyArray, dtype: np.dtype) -> Nodes:
    """Cast the statistics of a tree or forest to `dtype` and, when eager, drop unused entries."""

    def mask_failure() -> Nodes:
        # A product makes the derivatives NaN too; `where` would make them 0.
        factor = jnp.where(status == 0, 1, jnp.nan).astype(dtype)
        return _map_statistics(lambda values: values.astype(dtype) * factor, nodes)

    def truncate() -> Nodes:
        length = round_to_power_of_two(int(np.asarray(node_count).max()) + 1, MIN_TABLE_LENGTH)
        trim = select_for_platform(cpu=_trim_on_host, accelerator=_trim_and_transfer)
        return trim(nodes, length, np.dtype(dtype))

    return select_for_tracing(eager=truncate, traced=mask_failure)()


def _trim_on_host(nodes: Nodes, length: int, dtype: np.dtype) -> Nodes:
    nodes = Nodes._make(map(np.asarray, nodes))
    is_single_tree = nodes.left.ndim == 1

    def release_unused_memory(trimmed: Array, original: Array) -> AnyArray:
        if trimmed.shape == original.shape or (is_single_tree and original.size < MIN_COPIED_SIZE):
            return trimmed
        return pad_rows(cast(np.ndarray, trimmed), len(trimmed))

    return Nodes._make(map(release_unused_memory, _truncate_and_cast(nodes, length, dtype), nodes))


def _trim_and_transfer(nodes: Nodes, length: int, dtype: np.dtype) -> Nodes:
    if nodes.left.size < MIN_DEVICE_TRIM_SIZE:
        return _trim_on_host(jax.device_get(nodes), length, dtype)
    return jax.device_get(_trim_on_device(nodes, Static(length), Static(dtype)))


@jit_highest_precision
def _trim_on_device(nodes: Nodes, length: Static[int], dtype: Static[np.dtype]) -> Nodes:
    return _truncate_and_cast(nodes, length.value, dtype.value)


def _truncate_and_cast(nodes: Nodes, length: int, dtype: np.dtype) -> Nodes:
    is_forest = nodes.left.ndim == 2
    nodes = Nodes._make(values[:, :length] if is_forest else values[:length] for values in nodes)
    return _map_statistics(lambda values: values.astype(dtype, copy=False), nodes)


def _map_statistics(function: Callable[[Array], Array], nodes: Nodes) -> Nodes:
    """Apply `function` to each float field except `threshold`, which keeps the dtype of X."""
    return nodes._replace(
        gain=function(nodes.gain),
        value=function(nodes.value),
        impurity=function(nodes.impurity),
        weight=function(nodes.weight),
    )
