"""Detection of 64-bit data that JAX narrowed before jaxreg saw it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxreg.runtime.control_flow import run_with_fallback
from jaxreg.runtime.dtypes import is_x64_enabled
from jaxreg.runtime.row_blocks import Block, RowBlocks

MIN_RANGE = 16 * 2.0**-23  # of a column's magnitude: 16 to 32 units in float32's last place
MAX_EXACT_INTEGER = 2.0**24
SAMPLE_ROWS = 32

Bounds = tuple[Float[Array, " columns"], Float[Array, " columns"]]


def has_narrowed_column(rows: RowBlocks) -> Bool[Array, ""] | bool:
    """In a 32-bit trace, whether a column of X or y varies by only a few units of its rounding.

    A constant column counts if it is so large that consecutive integers would have merged. The
    first rows nearly always rule this out, so the pass over all of them seldom runs.
    """
    if is_x64_enabled():
        return False
    rows = jax.lax.stop_gradient(rows)
    sample = rows.map_first_block(_find_sample_bounds)

    def extend_to_all_rows(bounds: Bounds) -> Bounds:
        return rows.reduce_blocks(_extend_bounds, bounds, merge=_merge_bounds)

    low, high = run_with_fallback(~_is_narrow(sample).any(), extend_to_all_rows, sample)
    is_suspect = (high > low) | ((low == high) & (jnp.abs(high) > MAX_EXACT_INTEGER))
    return (_is_narrow((low, high)) & is_suspect & (high < jnp.inf)).any()


def has_unresolved_columns(centres: Float[Array, " p"], scales: Float[Array, " p"]) -> Array:
    """Whether float32 cannot resolve a column of this centre and standard deviation."""
    return _is_narrow((centres - 4 * scales, centres + 4 * scales)).any()


def _is_narrow(bounds: Bounds) -> Bool[Array, " columns"]:
    low, high = bounds
    magnitude = jnp.maximum(jnp.abs(low), jnp.abs(high))
    # Values near ±1 come from float32 arithmetic that saturates: tanh, a sigmoid, a sum of shares.
    is_saturated = (magnitude > 0.5) & (magnitude < 2)
    return (high - low < MIN_RANGE * magnitude) & ~is_saturated


def _find_sample_bounds(block: Block) -> Bounds:
    return _find_bounds(jax.tree.map(lambda values: values[:SAMPLE_ROWS], block))


def _find_bounds(block: Block) -> Bounds:
    values = jnp.hstack([block.X, block.y])
    is_observed = block.mask[:, None] & ~jnp.isnan(values)
    low = values.min(0, where=is_observed, initial=jnp.inf)
    return low, values.max(0, where=is_observed, initial=-jnp.inf)


def _extend_bounds(bounds: Bounds, block: Block) -> Bounds:
    return _merge_bounds(bounds, _find_bounds(block))


def _merge_bounds(first: Bounds, second: Bounds) -> Bounds:
    return jnp.minimum(first[0], second[0]), jnp.maximum(first[1], second[1])
