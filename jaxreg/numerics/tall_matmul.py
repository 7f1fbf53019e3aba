"""Products of matrices with many rows, in forms that XLA compiles to few GPU kernels."""

from itertools import combinations_with_replacement

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.runtime.derivatives import stop_gradient, with_implicit_jvp
from jaxreg.runtime.platform import is_cpu

MAX_SUM_LENGTH = 1024  # rows in one float32 product; a sum over 100,000 loses two digits
TILE_WIDTH = 64  # a GPU pads the column count of a product to a multiple of this
VECTOR_WIDTH = 4  # float32 elements in a GPU's widest load, to which rows are aligned
MAX_NARROW_COLUMNS = 3
MIN_PANEL_WIDTH, MAX_PANEL_COUNT = 256, 4


def is_tall_on_gpu(row_count: int) -> bool:
    """Whether the products of this module apply."""
    return row_count > 2 * MAX_SUM_LENGTH and not is_cpu()


def split_rows(values: Float[Array, "n ..."], max_length: int) -> Float[Array, "count length ..."]:
    """Batches of rows of equal length, the last one padded with zeros."""
    count = -(-len(values) // max_length)
    length = 32 * -(-len(values) // (32 * count))
    padding = [(0, count * length - len(values))] + [(0, 0)] * (values.ndim - 1)
    return jnp.pad(values, padding).reshape(count, length, *values.shape[1:])


def compute_gram_matrix(
    leading: Float[Array, "n a"], trailing: Float[Array, "n b"]
) -> Float[Array, "a+b a+b"]:
    """AᵀA for A = [leading, trailing], summed over batches of rows to limit the rounding error.

    XLA writes A once, fused with the elementwise operations that produce it. A few `leading`
    columns that would need another tile are instead multiplied by reductions in that same kernel.
    """
    leading_count, trailing_count = leading.shape[1], trailing.shape[1]
    max_length = MAX_SUM_LENGTH * max(1, trailing_count // MIN_PANEL_WIDTH)
    fits_in_tiles = leading_count <= -trailing_count % TILE_WIDTH
    if fits_in_tiles or leading_count > MAX_NARROW_COLUMNS or not trailing_count:
        width = leading_count + trailing_count
        padding = jnp.zeros((len(leading), -width % VECTOR_WIDTH), leading.dtype)
        batches = split_rows(jnp.hstack([leading, trailing, padding]), max_length)
        return _multiply_panels(batches)[:width, :width]
    leading, trailing = split_rows(leading, max_length), split_rows(trailing, max_length)
    columns = jnp.unstack(leading, axis=2)
    corner = jnp.array([[(a * b).sum() for b in columns] for a in columns])
    edge = jnp.stack([column.ravel() @ trailing.reshape(-1, trailing_count) for column in columns])
    return jnp.block([[corner, edge], [edge.T, _multiply_panels(trailing)]])


def compute_weighted_gram_matrix(
    leading: Float[Array, "n a"], trailing: Float[Array, "n b"], weights: Float[Array, " n"]
) -> Float[Array, "a+b a+b"]:
    """AᵀWA for `weights` that are not negative, with derivatives also where they are zero."""
    inputs = leading, trailing, weights
    leading, trailing, weights = stop_gradient(inputs)
    root_weights = jnp.sqrt(weights)[:, None]
    gram = compute_gram_matrix(root_weights * leading, root_weights * trailing)
    return with_implicit_jvp(_multiply_without_roots, inputs, gram)


def _multiply_without_roots(leading: Array, trailing: Array, weights: Array, _: Array) -> Array:
    columns = jnp.hstack([leading, trailing])
    return (weights * columns.T) @ columns


def _multiply_panels(batches: Float[Array, "count length m"]) -> Float[Array, "m m"]:
    """XLA has no symmetric product, so wide matrices multiply panels of columns in pairs."""
    width = batches.shape[2]
    count = min(max(width // MIN_PANEL_WIDTH, 1), MAX_PANEL_COUNT)
    step = TILE_WIDTH * -(-width // (count * TILE_WIDTH))
    panels = [batches[..., i * step : (i + 1) * step] for i in range(count)]
    upper = {}
    for i, j in combinations_with_replacement(range(count), 2):
        # Without the barrier, XLA merges products that share a panel by copying the others.
        left, right = (
            (panels[i], panels[j]) if i == j else lax.optimization_barrier((panels[i], panels[j]))
        )
        upper[i, j] = (left.mT @ right).sum(0)
    return jnp.block(
        [[upper[i, j] if i <= j else upper[j, i].T for j in range(count)] for i in range(count)]
    )
