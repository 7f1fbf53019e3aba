"""The weighted Gram matrix of the centered columns, in one pass over the rows."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.linear.gram_kernels import (
    GramSums,
    partition_products,
    sum_block_products,
    sum_pair_products,
)
from jaxreg.linear.standardization import Standardizer, center_on_block, center_on_first_block
from jaxreg.runtime.batching import chunked_vmap
from jaxreg.runtime.dispatch import select_for_tracing
from jaxreg.runtime.row_blocks import RowBlocks

# The limits within which a `vmap` over weights shares the pairwise products of each row.
MIN_SHARED_BATCH_SIZE = 8
MAX_SHARED_COLUMNS = 100  # beyond this, one block of pairwise products is too large


class Gram(NamedTuple):
    """Weighted products of the standardized columns. X starts with ones, intercept or not."""

    xx: Float[Array, "p+1 p+1"]
    xy: Float[Array, "p+1 k"]
    yy: Float[Array, " k"]


def compute_gram_sums(rows: RowBlocks, intercept: bool) -> tuple[Standardizer, GramSums]:
    """Center the columns, and sum their weighted products."""
    # `custom_vmap` traces its function, which would keep an eager pass off the executor's threads.
    run_pass = select_for_tracing(eager=_center_and_sum, traced=_center_and_sum_with_vmap_rule)
    return run_pass(rows, intercept)


def _center_and_sum(rows: RowBlocks, intercept: bool) -> tuple[Standardizer, GramSums]:
    standardizer = center_on_first_block(rows, intercept)
    return standardizer, rows.sum_blocks(sum_block_products, standardizer)


def assemble_gram(sums: GramSums) -> Gram:
    """The symmetric matrices, from the upper triangle of panel products in `sums`."""
    upper = sums.xx
    lower = [[upper[j][i - j].T for j in range(i)] for i in range(len(upper))]
    features = jnp.block([left + right for left, right in zip(lower, upper, strict=True)])
    return Gram(
        xx=jnp.block([[sums.weight, sums.x], [sums.x[:, None], features]]),
        xy=jnp.vstack([sums.y, sums.yx.T]),
        yy=sums.yy,
    )


def _center_and_sum_with_vmap_rule(
    rows: RowBlocks, intercept: bool
) -> tuple[Standardizer, GramSums]:
    is_narrow = rows.p + rows.y.shape[1] <= MAX_SHARED_COLUMNS
    run_pass = partial(_center_and_sum, intercept=intercept)
    batchable = jax.custom_batching.custom_vmap(lambda rows: run_pass(rows))

    @batchable.def_vmap
    def run_batch(
        batch_size: int, is_batched: list[RowBlocks], rows: RowBlocks
    ) -> tuple[object, object]:
        (flags,) = is_batched
        has_shared_data = not any(jax.tree.leaves((flags.X, flags.y, flags.unpadded_row_count)))
        if has_shared_data and is_narrow and batch_size >= MIN_SHARED_BATCH_SIZE:
            result = _sum_for_batched_weights(rows, is_batched, intercept)
        else:
            result = chunked_vmap(run_pass, is_batched, rows)
        return result, jax.tree.map(lambda _: True, result)

    return batchable(rows)


def _sum_for_batched_weights(
    rows: RowBlocks, is_batched: object, intercept: bool
) -> tuple[Standardizer, GramSums]:
    """The pass for a batch that shares X and y: the weights times each row's pairwise products."""
    # The batch shares one center: the mean of the first block's rows that any element uses.
    mask = chunked_vmap(lambda rows: rows.read_block(0).mask, is_batched, rows).any(0)
    block = rows.replace(columns={}).read_block(0)
    block = block._replace(weights=block.weights * mask, mask=mask)
    standardizer = center_on_block(block, rows.result_type, intercept)

    p = rows.p
    width = 1 + p + rows.y.shape[1]
    pair_index = np.zeros((width, width), "int32")
    pair_index[np.triu_indices(width)] = np.arange(width * (width + 1) // 2)
    pair_index = np.maximum(pair_index, pair_index.T)

    def sum_element(rows: RowBlocks) -> tuple[Standardizer, GramSums]:
        rows = rows.with_elements_per_row(pair_index.size // 2)
        sums = rows.sum_blocks(sum_pair_products, standardizer)
        non_finite_weight = sums[-1]
        products = jnp.where(non_finite_weight > 0, jnp.nan, sums[:-1])
        return standardizer, partition_products(products[pair_index], p)

    return chunked_vmap(sum_element, is_batched, rows)
