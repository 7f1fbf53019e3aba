"""The kernels, for each platform and shape, that sum the products of one block's columns."""

from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxreg.linear.standardization import Standardizer
from jaxreg.numerics.small_matmul import sum_weighted_rows
from jaxreg.numerics.tall_matmul import MAX_SUM_LENGTH, compute_gram_matrix, is_tall_on_gpu
from jaxreg.runtime.dispatch import select_for_platform
from jaxreg.runtime.row_blocks import Block

# XLA has no symmetric product, so a CPU multiplies only the upper pairs of panels of columns.
MIN_PANEL_WIDTH = 64
MAX_PANEL_COUNT = 4
MAX_SINGLE_PRODUCT_COLUMNS = 8  # of [1, X, y]; up to this width one product is fastest


class GramSums(NamedTuple):
    """Weighted sums of the standardized columns, and of their products."""

    weight: Float[Array, ""]
    x: Float[Array, " p"]
    y: Float[Array, " k"]
    xx: list[list[Float[Array, "_ _"]]]  # the upper triangle of a matrix of panel products
    yx: Float[Array, "k p"]
    yy: Float[Array, " k"]


def sum_block_products(block: Block, standardizer: Standardizer) -> GramSums:
    """The `GramSums` of one block."""
    n, p = block.X.shape
    if is_tall_on_gpu(n):
        return _sum_products_on_gpu(block, standardizer)
    batch_rows = max(MAX_SUM_LENGTH, 4 * p)
    if block.X.dtype != "float32" or n <= 2 * batch_rows:
        return _sum_products(block, standardizer)

    # A long float32 sum loses digits, so batches of rows are summed separately.
    def split_into_batches(values: Array) -> Array:
        values = jnp.pad(values, [(0, -n % batch_rows)] + [(0, 0)] * (values.ndim - 1))
        return values.reshape(-(-n // batch_rows), batch_rows, *values.shape[1:])

    batches = jax.tree.map(split_into_batches, block)
    batch_sums = jax.vmap(_sum_products, (0, None))(batches, standardizer)
    return jax.tree.map(lambda values: values.sum(0), batch_sums)


def _sum_products_on_gpu(block: Block, standardizer: Standardizer) -> GramSums:
    sqrt_weights = jnp.sqrt(block.weights)[:, None]
    leading = jnp.hstack([sqrt_weights, sqrt_weights * standardizer.standardize_targets(block)])
    products = compute_gram_matrix(leading, sqrt_weights * standardizer.standardize_features(block))
    y = slice(1, leading.shape[1])
    x = slice(leading.shape[1], None)
    return GramSums(
        weight=products[0, 0],
        x=products[0, x],
        y=products[0, y],
        xx=[[products[x, x]]],
        yx=products[y, x],
        yy=jnp.diag(products)[y],
    )


def _sum_products(block: Block, standardizer: Standardizer) -> GramSums:
    n, p = block.X.shape
    sqrt_weights = jnp.sqrt(block.weights)

    def weight_panel(columns: slice) -> Array:
        centered = block.X[:, columns] - standardizer.x_shift[columns]
        features = centered * (1 / standardizer.x_scale[columns])
        return jnp.where(block.mask[:, None], features * sqrt_weights[:, None], 0)

    panels = [weight_panel(columns) for columns in _list_panel_slices(p)]
    width = 1 + p + block.y.shape[1]
    if width <= MAX_SINGLE_PRODUCT_COLUMNS:
        padding = jnp.zeros((n, -width % 4), sqrt_weights.dtype)  # to fill the vector registers
        targets = standardizer.standardize_targets(block) * sqrt_weights[:, None]
        columns = jnp.hstack([sqrt_weights[:, None], *panels, targets, padding])
        return partition_products((columns.T @ columns)[:width, :width], p)

    transposed = [panel.T for panel in panels]
    if len(panels) > 1:  # otherwise XLA folds the transpose into a slower product
        transposed = lax.optimization_barrier(transposed)
    targets = standardizer.standardize_targets(block).T * sqrt_weights
    if len(targets):
        leading = jnp.vstack([sqrt_weights, targets])
        cross_products = jnp.hstack([leading @ panel for panel in panels])
    else:
        cross_products = jnp.hstack([sum_weighted_rows(sqrt_weights, a)[None] for a in panels])
    return GramSums(
        weight=block.weights.sum(),
        x=cross_products[0],
        y=targets @ sqrt_weights,
        xx=[[left @ right for right in panels[i:]] for i, left in enumerate(transposed)],
        yx=cross_products[1:],
        yy=(targets**2).sum(1),
    )


def _list_panel_slices(p: int) -> list[slice]:
    """Ranges of the p columns that start at multiples of 8."""
    cpu_count = min(max(p // MIN_PANEL_WIDTH, 1), MAX_PANEL_COUNT)
    panel_count = select_for_platform(cpu=cpu_count, accelerator=1)
    starts = [index * p // panel_count // 8 * 8 for index in range(panel_count)]
    return [slice(start, stop) for start, stop in pairwise([*starts, p])]


def partition_products(products: Float[Array, "width width"], p: int) -> GramSums:
    """The `GramSums` within the Gram matrix of [1, X, y], where X has `p` columns."""
    x = slice(1, 1 + p)
    y = slice(1 + p, None)
    panels = _list_panel_slices(p)
    xx = products[x, x]
    return GramSums(
        weight=products[0, 0],
        x=products[0, x],
        y=products[0, y],
        xx=[[xx[left, right] for right in panels[i:]] for i, left in enumerate(panels)],
        yx=products[y, x],
        yy=jnp.diag(products)[y],
    )


def sum_pair_products(block: Block, standardizer: Standardizer) -> Float[Array, " _"]:
    """The upper triangle of the Gram matrix of [1, X, y], then the weight of non-finite rows.

    The weights enter only the last product, so under a `vmap` over them it is one matrix product.
    """
    ones = jnp.ones((len(block.X), 1), block.X.dtype)
    columns = jnp.hstack([ones, block.X - standardizer.x_shift, block.y - standardizer.y_shift]).T
    is_finite = jnp.isfinite(columns**2).all(0)
    flag_index = len(columns)
    left, right = (np.append(index, flag_index) for index in np.triu_indices(len(columns)))
    columns = jnp.vstack([jnp.where(is_finite, columns, 0), ~is_finite])
    return block.weights @ (columns[left] * columns[right]).T
