"""Tall-skinny QR (TSQR), the accelerator's kernel for a matrix with many rows."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.numerics.tall_matmul import split_rows
from jaxreg.runtime.dispatch import select_for_platform

BATCH_ROWS = 256
MAX_BATCHED_COLUMNS = BATCH_ROWS // 4  # so that each level keeps at most a quarter of the rows
MAX_UNBATCHED_ROWS = 8192


def should_use_tsqr(row_count: int, column_count: int) -> bool:
    is_tall_and_skinny = row_count > MAX_UNBATCHED_ROWS and column_count <= MAX_BATCHED_COLUMNS
    return select_for_platform(cpu=False, accelerator=is_tall_and_skinny)


def compress_rows(matrix: Float[Array, "n m"]) -> tuple[Float[Array, "_ m"], Bool[Array, ""]]:
    """Replace batches of rows by their R factors until at most MAX_UNBATCHED_ROWS remain.

    Returns:
        A matrix with the Gram matrix of `matrix`, and whether every batch was accurate.
    """
    is_accurate = jnp.bool(True)
    while len(matrix) > MAX_UNBATCHED_ROWS:
        batches = split_rows(matrix, BATCH_ROWS)
        factors = _factorize_batches(batches)
        is_accurate &= _has_same_column_norms(factors, batches)
        matrix = lax.collapse(factors, 0, 2)
    return matrix, is_accurate


def _factorize_batches(batches: Float[Array, "count b m"]) -> Float[Array, "count m m"]:
    return jnp.linalg.qr(batches, mode="r")


def _has_same_column_norms(
    factors: Float[Array, "count m m"], batches: Float[Array, "count b m"]
) -> Bool[Array, ""]:
    """Whether the Householder reflections of each batch were orthogonal.

    A batch of low rank leaves columns whose squares underflow, and cuBLAS's batched QR does not
    document that it rescales them as LAPACK does.
    """
    info = jnp.finfo(batches.dtype)
    actual = (factors**2).sum(1)
    expected = (batches**2).sum(1)
    return jnp.allclose(actual, expected, rtol=BATCH_ROWS * info.eps, atol=info.tiny / info.eps)
