"""The Cholesky factor of a small matrix and its inverse, with a faster kernel under `vmap`."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

SquareMatrix = Float[Array, "q q"]
MatrixBatch = Float[Array, "batch q q"]

# Up to this dimension, LAPACK's overhead for each matrix exceeds the cost of factorizing it.
MAX_ELIMINATION_DIMENSION = 12


def invert_triangular(upper: SquareMatrix) -> SquareMatrix:
    return solve_triangular(upper, jnp.eye(len(upper), dtype=upper.dtype))


def _factorize_with_lapack(matrix: SquareMatrix) -> tuple[SquareMatrix, SquareMatrix]:
    """U and U⁻¹, where UᵀU = `matrix`. They contain NaN unless `matrix` is positive definite."""
    upper = lax.linalg.cholesky(matrix, symmetrize_input=False).T
    return upper, invert_triangular(upper)


compute_cholesky_and_inverse = jax.custom_batching.custom_vmap(_factorize_with_lapack)


@compute_cholesky_and_inverse.def_vmap
def _factorize_batch(
    batch_size: int, _is_batched: object, matrices: MatrixBatch
) -> tuple[tuple[MatrixBatch, MatrixBatch], tuple[bool, bool]]:
    """Gaussian elimination, which reduces [A, I] to [U, U⁻ᵀ], vectorized over the batch."""
    q = matrices.shape[1]
    if q > MAX_ELIMINATION_DIMENSION:
        return jax.vmap(_factorize_with_lapack)(matrices), (True, True)
    row_index = jnp.arange(q)[:, None, None]

    def eliminate_column(j: Int[Array, ""], augmented: Array) -> Array:
        pivot_row = lax.optimization_barrier(augmented[j] / jnp.sqrt(augmented[j, j]))
        update = jnp.where(row_index > j, pivot_row[:q, None] * pivot_row, 0)
        return jnp.where(row_index == j, pivot_row, augmented - update)

    # The batch axis is last, so that each operation is contiguous over the batch.
    identity = jnp.broadcast_to(jnp.eye(q, dtype=matrices.dtype)[..., None], (q, q, batch_size))
    augmented = lax.fori_loop(0, q, eliminate_column, jnp.concatenate([matrices.T, identity], 1))
    upper = jnp.triu(augmented[:, :q].transpose(2, 0, 1))
    return (upper, augmented[:, q:].T), (True, True)
