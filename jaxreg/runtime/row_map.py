"""A fit applied to new rows, where the overhead of a call is often most of its time."""

from collections.abc import Callable

import jax
import numpy as np

from jaxreg.runtime.block_sizes import PREDICTION_BLOCK_FACTOR
from jaxreg.runtime.control_flow import jit_highest_precision
from jaxreg.runtime.dtypes import AnyArray
from jaxreg.runtime.padding import pad_rows, round_to_power_of_two
from jaxreg.runtime.placement import make_row_blocks
from jaxreg.runtime.pytree import Static
from jaxreg.runtime.tracing import is_tracing

MAX_SINGLE_BLOCK_ELEMENTS = 2**14


def map_rows[T](
    function: Callable[..., T],
    X: AnyArray,
    *args: object,
    weights: AnyArray | None = None,
    widen: bool = True,
) -> T:
    """`function(block, *args)` for all rows of X. `widen` allows float64 arithmetic."""
    is_small = X.size <= MAX_SINGLE_BLOCK_ELEMENTS and weights is None
    if is_small and type(X) is np.ndarray and not is_tracing():
        padded = pad_rows(X, round_to_power_of_two(len(X)))
        values = _map_single_block(Static(function), Static(widen), padded, args)
        return jax.tree.map(lambda array: np.asarray(array)[: len(X)].copy(), values)
    rows = make_row_blocks(X, None, weights=weights, widen=widen, has_few_passes=True)
    rows = rows.with_long_blocks(PREDICTION_BLOCK_FACTOR)
    return rows.trim_padding(rows.map_blocks(function, *args), X)


@jit_highest_precision
def _map_single_block[T](
    function: Static[Callable[..., T]], widen: Static[bool], X: AnyArray, args: tuple[object, ...]
) -> T:
    rows = make_row_blocks(X, None, widen=widen.value).replace(block_rows=len(X))
    return function.value(rows.read_block(0), *args)
