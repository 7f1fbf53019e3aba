"""Householder QR of the weighted design, updated one block of rows at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxreg.linear.standardization import Standardizer
from jaxreg.linear.tsqr import compress_rows, should_use_tsqr
from jaxreg.runtime.block_sizes import LONG_BLOCK_FACTOR
from jaxreg.runtime.control_flow import run_with_fallback
from jaxreg.runtime.dispatch import select_for_platform
from jaxreg.runtime.row_blocks import Block, RowBlocks

# Each block is factorized together with the q × q factor so far, so a wider design needs longer
# blocks to amortize that factor.
MAX_SHORT_BLOCK_COLUMNS = 32


class QRFactor(NamedTuple):
    """A least-squares problem reduced by A = QR: |Aβ − y|² = |Rβ − Qᵀy|² + |y − QQᵀy|²."""

    matrix: Float[Array, "m q"]  # R
    target: Float[Array, "m k"]  # Qᵀy
    orthogonal_rss: Float[Array, " k"]  # |y − QQᵀy|²

    def compute_rss(self, beta: Float[Array, "q #k"]) -> Float[Array, " k"]:
        """The residual sum of squares of the original problem at `beta`."""
        return ((self.matrix @ beta - self.target) ** 2).sum(0) + self.orthogonal_rss


def compute_qr_of_rows(rows: RowBlocks, standardizer: Standardizer) -> QRFactor:
    """The QR factor of √W D and √W y, in one pass."""
    q = standardizer.q
    k = len(standardizer.y_shift)
    if q > MAX_SHORT_BLOCK_COLUMNS:
        length_factor = select_for_platform(cpu=LONG_BLOCK_FACTOR, accelerator=1)
        rows = rows.replace(block_rows=rows.block_rows * length_factor)
    if rows.executor.mesh_axes is None and rows.capacity <= max(rows.block_rows, q):
        weighted = _weight_block(rows.read_all_rows(), standardizer)
        return compute_qr(weighted.matrix, weighted.target)
    initial = QRFactor(
        matrix=jnp.zeros((q, q), rows.dtype),
        target=jnp.zeros((q, k), rows.dtype),
        orthogonal_rss=jnp.zeros(k, rows.dtype),
    )
    return rows.reduce_blocks(_update_qr, initial, standardizer, merge=merge_qr_factors)


def _update_qr(factor: QRFactor, block: Block, standardizer: Standardizer) -> QRFactor:
    # A barrier on the flattened array keeps XLA from transposing all of X to the QR's layout.
    weighted = jax.tree.map(
        lambda values: lax.optimization_barrier(values.ravel()).reshape(values.shape),
        _weight_block(block, standardizer),
    )
    return merge_qr_factors(factor, weighted)


def _weight_block(block: Block, standardizer: Standardizer) -> QRFactor:
    """The block's own least-squares problem, not yet triangular."""
    sqrt_weights = jnp.sqrt(block.weights)[:, None]
    targets = standardizer.standardize_targets(block)
    return QRFactor(
        matrix=sqrt_weights * standardizer.build_design(block),
        target=sqrt_weights * targets,
        orthogonal_rss=jnp.zeros_like(targets[0]),
    )


def merge_qr_factors(first: QRFactor, second: QRFactor) -> QRFactor:
    """The factor of the rows of both, which must have the same standardization."""
    matrix = jnp.vstack([first.matrix, second.matrix])
    target = jnp.vstack([first.target, second.target])
    merged = compute_qr(matrix, target)
    orthogonal_rss = merged.orthogonal_rss + first.orthogonal_rss + second.orthogonal_rss
    return merged._replace(orthogonal_rss=orthogonal_rss)


def compute_qr(matrix: Float[Array, "n q"], target: Float[Array, "n k"]) -> QRFactor:
    """The QR factor of the problem min |`matrix` β − `target`|²."""
    n, q = matrix.shape
    if not should_use_tsqr(n, q + target.shape[1]):
        return _compute_householder_qr(matrix, target)
    compressed, is_accurate = compress_rows(jnp.hstack([matrix, target]))
    factor = _compute_householder_qr(compressed[:, :q], compressed[:, q:])
    return run_with_fallback(is_accurate, lambda _: _compute_householder_qr(matrix, target), factor)


def _compute_householder_qr(matrix: Float[Array, "n q"], target: Float[Array, "n k"]) -> QRFactor:
    q = matrix.shape[1]
    if target.shape[1] <= max(q, 1):  # a few targets are extra columns, and Q is never formed
        upper = jnp.linalg.qr(jnp.hstack([matrix, target]), mode="r")
        orthogonal_rss = (upper[q:, q:] ** 2).sum(0)
        return QRFactor(matrix=upper[:q, :q], target=upper[:q, q:], orthogonal_rss=orthogonal_rss)
    orthonormal, upper = jnp.linalg.qr(matrix)
    projected = orthonormal.T @ target
    orthogonal_rss = ((target - orthonormal @ projected) ** 2).sum(0)
    return QRFactor(matrix=upper, target=projected, orthogonal_rss=orthogonal_rss)


def restandardize_factor(factor: QRFactor, old: Standardizer, new: Standardizer) -> QRFactor:
    """The factor of the same rows, standardized by `new` instead of `old`."""
    y_ratio = old.y_scale / new.y_scale
    matrix = factor.matrix * old.prepend_constant(1, old.x_scale / new.x_scale)
    target = factor.target * y_ratio
    if old.intercept:  # a change of shift adds a multiple of the column of ones
        matrix += matrix[:, :1] * old.prepend_constant(0, (old.x_shift - new.x_shift) / new.x_scale)
        target += matrix[:, :1] * (old.y_shift - new.y_shift) / new.y_scale
    return QRFactor(matrix=matrix, target=target, orthogonal_rss=factor.orthogonal_rss * y_ratio**2)
