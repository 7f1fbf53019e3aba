"""The Pearson correlation matrix of the columns."""

from collections.abc import Sized
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.narrowing import has_narrowed_column
from jaxreg.core.precision import to_result_arrays, with_x64
from jaxreg.core.results import fill_nan_where, select_first_status
from jaxreg.core.status import Status
from jaxreg.core.validation import check_training_data, raise_for_status
from jaxreg.linear import gram
from jaxreg.linear.factorization import check_memory_requirement
from jaxreg.linear.gram_kernels import GramSums, sum_block_products
from jaxreg.linear.standardization import Standardizer, center_on_first_block, fit_standardizer
from jaxreg.runtime.column_padding import pad_columns, resize_matrix
from jaxreg.runtime.control_flow import jit_highest_precision, jit_when_tracing, run_with_fallback
from jaxreg.runtime.derivatives import stop_gradient
from jaxreg.runtime.dtypes import is_x64_enabled
from jaxreg.runtime.placement import make_row_blocks
from jaxreg.runtime.row_blocks import RowBlocks, WeightSummary, jit_row_stage


class _Correlation(NamedTuple):
    matrix: Float[Array, "p p"]
    status: Int[Array, ""]
    is_accurate: Bool[Array, ""]  # false after cancellation, overflow or underflow


@with_x64
def correlation(X: Sized, *, weights: object = None, counts: object = None) -> Float[Array, "p p"]:
    """Pearson's correlation between each pair of columns.

    Args:
        X: Shape (n, p).
        weights: The weight of each row. Rows of weight zero are ignored.
        counts: The integer frequency of each row.

    Returns:
        The correlation matrix, with NaN in the row and column of a constant column.

    Raises:
        ValueError: If a shape, weight or count is invalid, or a row of positive weight is not
            finite.
        MemoryError: If the p × p matrices exceed the memory limit.

    >>> jaxreg.correlation([[0, 1], [1, 3], [2, 2]]).round(2)
    array([[1. , 0.5],
           [0.5, 1. ]])
    """
    data = check_training_data(X, np.zeros(len(X), "float32"), weights, counts)
    p = data.X.shape[1]
    check_memory_requirement(p, p)
    rows = make_row_blocks(data.X, None, weights=data.weights, counts=data.counts)
    matrix, status = compute_correlation(pad_columns(rows))
    raise_for_status(data, status)
    return matrix if len(matrix) == p else to_result_arrays(resize_matrix(matrix, p, p))


@jit_when_tracing
def compute_correlation(rows: RowBlocks) -> tuple[Float[Array, "p p"], Int[Array, ""]]:
    """The matrix and its status: in one pass, unless the columns' scales or offsets need two."""
    result = _correlate_in_one_pass(rows)
    result = run_with_fallback(result.is_accurate, lambda _: _correlate_in_two_passes(rows), result)
    if is_x64_enabled():
        return result.matrix, result.status
    return fill_nan_where(result.matrix, has_narrowed_column(rows)), result.status


@jit_row_stage
def _correlate_in_one_pass(rows: RowBlocks) -> _Correlation:
    return _correlate_standardized(rows, center_on_first_block(stop_gradient(rows), True))


@jit_row_stage
def _correlate_in_two_passes(rows: RowBlocks) -> _Correlation:
    return _correlate_standardized(rows, fit_standardizer(stop_gradient(rows), True))


def _correlate_standardized(rows: RowBlocks, standardizer: Standardizer) -> _Correlation:
    sums = rows.sum_blocks(sum_block_products, standardizer)
    return _normalize_gram(rows.get_spec(), sums, rows.summarize_weights())


@jit_highest_precision
def _normalize_gram(spec: RowBlocks, sums: GramSums, weight_summary: WeightSummary) -> _Correlation:
    xx = gram.assemble_gram(sums).xx
    status = select_first_status(
        (~weight_summary.is_valid, Status.BAD_WEIGHTS), (~jnp.isfinite(xx).all(), Status.NOT_FINITE)
    )
    is_ok = status == Status.OK.value
    centered = xx[1:, 1:] - jnp.outer(xx[0, 1:], xx[0, 1:] / xx[0, 0])
    squared_norms = jnp.diag(centered)
    norms = jnp.sqrt(squared_norms)
    matrix = jnp.clip(centered / jnp.outer(norms, norms), -1, 1)

    # Centering may cancel at most two bits, and no square may be close to underflow.
    info = jnp.finfo(spec.dtype)
    min_squared_norms = jnp.maximum(jnp.diag(xx)[1:] / 4, info.tiny / info.eps**2)
    is_resolved = spec.fill_column_padding(squared_norms > min_squared_norms, True)
    return _Correlation(
        matrix=jnp.where(is_ok, matrix, jnp.nan).astype(spec.result_type),
        status=status,
        is_accurate=is_resolved.all() & is_ok,
    )
