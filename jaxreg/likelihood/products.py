"""The kernels, for each platform, of weighted products of the whitened design."""

from collections.abc import Callable
from itertools import combinations_with_replacement

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.likelihood.loss import NegativeLogLikelihood, RowValues, zero_if_empty
from jaxreg.likelihood.preconditioning import Parameterization
from jaxreg.numerics.tall_matmul import compute_weighted_gram_matrix, is_tall_on_gpu
from jaxreg.runtime.dispatch import select_for_platform
from jaxreg.runtime.row_blocks import Block


def sum_whitened_products(
    block: Block,
    nll: NegativeLogLikelihood,
    parameterization: Parameterization,
    row_matrices: list[list[RowValues]],
) -> Float[Array, "c c"]:
    """Σᵢ JᵢᵀMᵢJᵢ, for the Jacobian Jᵢ of row i's arguments in the whitened coordinates.

    `row_matrices[j][k]` holds element (j, k) of each row's symmetric matrix Mᵢ.
    """
    if nll.likelihood.is_log_concave and is_tall_on_gpu(len(block.X)):
        ((weights,),) = row_matrices
        return _sum_nonnegative_products(block, nll, parameterization, weights)

    whitened = (
        nll.standardizer.build_design(block) @ parameterization.preconditioner.whitening_matrix
    )
    size = len(row_matrices)
    jacobians = [whitened * scale for scale in parameterization.predictor_scales]
    jacobians += [jnp.ones_like(whitened[:, :1])] * (size - len(jacobians))

    # On a CPU, XLA would otherwise fold the transpose into a slower kind of product.
    materialize: Callable[[Array], Array] = select_for_platform(
        cpu=lax.optimization_barrier, accelerator=lambda matrix: matrix
    )
    upper = {}
    for j, k in combinations_with_replacement(range(size), 2):
        weighted = materialize(jacobians[j].T * (block.frequencies * row_matrices[j][k]))
        upper[j, k] = weighted @ jacobians[k]
    blocks = [[upper[j, k] if j <= k else upper[k, j].T for k in range(size)] for j in range(size)]
    return zero_if_empty(block.mask, jnp.block(blocks))


def _sum_nonnegative_products(
    block: Block, nll: NegativeLogLikelihood, parameterization: Parameterization, weights: RowValues
) -> Float[Array, "m m"]:
    """One symmetric product, for `weights` that only rounding can make negative."""
    weights = block.frequencies * jnp.where(weights < 0, 0, weights)
    weights *= parameterization.predictor_scales[0] ** 2
    whitening_matrix = parameterization.preconditioner.whitening_matrix
    leading, trailing = nll.standardizer.multiply_design(block, whitening_matrix)
    return compute_weighted_gram_matrix(leading, trailing, weights)
