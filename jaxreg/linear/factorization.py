"""Factorization of the rows: Cholesky of the Gram matrix if that is accurate, otherwise QR."""

from functools import partial
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.narrowing import has_narrowed_column
from jaxreg.core.results import select_first_status
from jaxreg.core.status import Status
from jaxreg.linear import gram
from jaxreg.linear.cholesky import compute_cholesky_and_inverse, invert_triangular
from jaxreg.linear.gram_kernels import GramSums
from jaxreg.linear.qr import QRFactor, compute_qr, compute_qr_of_rows
from jaxreg.linear.rank import (
    RowSpace,
    bound_input_rounding,
    find_identified_params,
    find_row_space,
    find_solution_space,
    make_full_row_space,
)
from jaxreg.linear.standardization import Standardizer, fit_standardizer
from jaxreg.numerics.compensated import floor_power_of_two
from jaxreg.runtime.column_padding import pad_columns, resize_matrix
from jaxreg.runtime.control_flow import jit_highest_precision, jit_when_tracing, run_with_fallback
from jaxreg.runtime.derivatives import stop_gradient
from jaxreg.runtime.dtypes import is_x64_enabled
from jaxreg.runtime.padding import round_to_power_of_two
from jaxreg.runtime.pytree import Pytree, static
from jaxreg.runtime.resources import check_memory
from jaxreg.runtime.row_blocks import RowBlocks, WeightSummary, jit_row_stage

SOLVERS = ("auto", "cholesky", "qr", "svd")
PEAK_MATRIX_COUNT = 10  # approximately how many p × p matrices a fit holds at once

# Limits on the amplification of rounding errors by Cholesky, in float64 and float32.
MAX_VIF = 1e3, 20  # the variance inflation factor of any column
MAX_RSS_CANCELLATION = 1e7, 1e3  # yᵀWy over the RSS, with `requires_accurate_rss`
MAX_WIDENED_AMPLIFICATION = 1e8  # for float32 data in float64 arithmetic


class SolverOptions(Pytree):
    intercept: bool = static()
    solver: str = static(default="auto")
    # For callers that never read the rows again, and so cannot refine `penalized_rss`. It is
    # traced, so that they share a program with the others.
    requires_accurate_rss: bool = False


class Basis(NamedTuple):
    """Whitened coordinates: S = `inverse_factor` satisfies S Sᵀ = (DᵀWD + Λ)⁻¹."""

    standardizer: Standardizer
    inverse_factor: Float[Array, "q m"]  # with a zero column for each direction outside `space`
    space: RowSpace
    identified: Bool[Array, " q"]  # whether the data determines each parameter

    @property
    def is_wide(self) -> bool:
        """Whether the design has more columns than rows, so that m < q."""
        return self.inverse_factor.shape[1] < self.standardizer.q

    @property
    def has_full_rank(self) -> bool:
        """Whether this concrete basis is square and invertible, which `resize_columns` requires."""
        return not self.is_wide and int(self.space.rank) == self.standardizer.q

    def resize_columns(self, p: int) -> "Basis":
        """With padding columns added or removed. The result counts them as part of its rank."""
        standardizer = self.standardizer.resize_columns(p)
        q = standardizer.q
        return Basis(
            standardizer=standardizer,
            inverse_factor=resize_matrix(self.inverse_factor, q, q),
            space=make_full_row_space(standardizer, p, array_module=np),
            identified=cast(Array, np.ones(q, bool)),
        )


class Factorization(NamedTuple):
    """Sufficient statistics for least squares and the Gaussian likelihood, standardized."""

    basis: Basis
    qr_factor: QRFactor  # of the weighted rows; valid only if the ridge is zero
    projection: Float[Array, "m k"]  # SᵀDᵀWy
    penalized_rss: Float[Array, " k"]  # the minimum of the objective
    tss: Float[Array, " k"]
    weight_summary: WeightSummary
    max_vif: Float[Array, ""]  # the largest variance inflation factor
    relative_error: Float[Array, ""]  # the expected rounding error of a solution
    status: Int[Array, ""]
    is_accurate: Bool[Array, ""]  # false if QR must replace this factorization


def factorize_with_padding(
    rows: RowBlocks, options: SolverOptions, can_pad: bool = True
) -> tuple[RowBlocks, Factorization]:
    """The rows to use from here on, and their factorization, which has no derivative.

    Their columns are padded only if Cholesky is accurate, so padding never affects a rank.
    """
    padded = pad_columns(rows) if can_pad else rows
    if padded is rows:
        return rows, _factorize_as_one_program(stop_gradient(rows), options)
    cholesky = _factorize_by_cholesky(padded, _make_zero_ridge(rows), options)
    if cholesky.is_accurate:
        return padded, cholesky
    return rows, factorize_by_qr(rows, _make_zero_ridge(rows), options)


def factorize(rows: RowBlocks, options: SolverOptions) -> Factorization:
    """Factorize the rows without a ridge, by Cholesky with QR as the fallback."""
    ridge = _make_zero_ridge(rows)
    if requires_qr(rows, options):
        return flag_narrowed_data(rows, factorize_by_qr(rows, ridge, options))
    cholesky = _factorize_by_cholesky(rows, ridge, options)
    factorization = run_with_fallback(
        cholesky.is_accurate, lambda _: factorize_by_qr(rows, ridge, options), cholesky
    )
    return flag_narrowed_data(rows, factorization)


_factorize_as_one_program = jit_when_tracing(factorize)


def _make_zero_ridge(rows: RowBlocks) -> Float[Array, ""]:
    return cast(Array, np.zeros((), rows.dtype))  # on the host, so creating it compiles nothing


def requires_qr(rows: RowBlocks, options: SolverOptions) -> bool:
    """Whether to skip Cholesky: on request, or because the Gram matrix must be singular."""
    return options.solver in ("qr", "svd") or rows.capacity <= rows.p


@jit_row_stage
def _factorize_by_cholesky(
    rows: RowBlocks, ridge: Float[Array, ""], options: SolverOptions
) -> Factorization:
    standardizer, sums = gram.compute_gram_sums(rows, options.intercept)
    weight_summary = rows.summarize_weights()
    return factorize_gram(rows.get_spec(), standardizer, sums, weight_summary, ridge, options)


@jit_highest_precision
def factorize_gram(
    spec: RowBlocks,
    standardizer: Standardizer,
    sums: GramSums,
    weight_summary: WeightSummary,
    ridge: Float[Array, ""],
    options: SolverOptions,
) -> Factorization:
    """The Cholesky factorization UᵀU = DᵀWD + Λ, with S = U⁻¹, and a test of its accuracy."""
    xx, xy, yy = gram.assemble_gram(sums)
    info = jnp.finfo(spec.dtype)
    total_weight = xx[0, 0]
    is_finite = jnp.isfinite(xx[0]).all() & jnp.isfinite(xy[0]).all()
    squares = jnp.concatenate([jnp.diag(xx), yy])
    is_in_range = (squares > info.tiny / info.eps**2) & (squares < info.max * info.eps)
    is_in_range = spec.fill_column_padding(is_in_range, True, offset=1).all()

    # The pass only centered the columns. Scaling them here by powers of two is exact.
    scale = floor_power_of_two(jnp.sqrt(squares / total_weight))
    x_scale = scale[: len(xx)]
    y_scale = scale[len(xx) :]
    standardizer = standardizer.replace(x_scale=x_scale[1:], y_scale=y_scale)
    xx = xx / x_scale / x_scale[:, None]
    xy = xy / y_scale / x_scale[:, None]
    yy = yy / y_scale**2
    rounding = bound_input_rounding(spec, standardizer, total_weight, jnp.sqrt(jnp.diag(xx)[1:]))
    tss = yy - xy[0] ** 2 / total_weight if options.intercept else yy
    if not options.intercept:
        xx = xx[1:, 1:]
        xy = xy[1:]

    # A padding column gets a unit pivot, and then zeros, as any direction outside the row space.
    fill_padding = partial(spec.fill_column_padding, offset=int(options.intercept))
    penalized_gram = xx + jnp.diag(fill_padding(standardizer.scale_ridge(ridge), 1))
    factors = compute_cholesky_and_inverse(penalized_gram)
    upper, inverse_factor = (fill_padding(factor, 0) for factor in factors)
    projection = inverse_factor.T @ xy
    penalized_rss = jnp.maximum(yy - (projection**2).sum(0), 0)

    variances = (inverse_factor**2).sum(1)
    max_vif = (variances * jnp.diag(penalized_gram)).max()
    limit = get_max_error_amplification(spec, *MAX_VIF)
    is_accurate = is_in_range & (max_vif < limit) & (yy < limit * tss).all()
    # No direction of the design may be smaller than the rounding error of the input.
    is_accurate &= variances[options.intercept :] @ rounding**2 < 1
    rss_limit = get_max_error_amplification(spec, *MAX_RSS_CANCELLATION)
    is_accurate &= jnp.where(
        options.requires_accurate_rss, yy < rss_limit * penalized_rss, True
    ).all()
    is_singular = (options.solver == "cholesky") & ~(max_vif * info.eps * standardizer.q < 1)
    status = _select_status(weight_summary, is_finite, ridge, is_singular)

    return Factorization(
        basis=Basis(
            standardizer=standardizer,
            inverse_factor=inverse_factor,
            space=make_full_row_space(standardizer, spec.feature_count),
            identified=jnp.ones(standardizer.q, bool),
        ),
        qr_factor=QRFactor(matrix=upper, target=projection, orthogonal_rss=penalized_rss),
        projection=projection,
        penalized_rss=penalized_rss,
        tss=tss,
        weight_summary=weight_summary,
        max_vif=max_vif,
        relative_error=max_vif * info.eps,
        status=status,
        is_accurate=is_accurate | (status != Status.OK),  # QR cannot repair invalid input
    )


@jit_row_stage
def factorize_by_qr(
    rows: RowBlocks, ridge: Float[Array, ""], options: SolverOptions
) -> Factorization:
    """Two passes: the column statistics, and then the QR of the standardized rows."""
    standardizer = fit_standardizer(rows, options.intercept)
    qr_factor = compute_qr_of_rows(rows, standardizer)
    weight_summary = rows.summarize_weights()
    return factorize_triangular(
        rows.get_spec(), standardizer, qr_factor, weight_summary, ridge, options
    )


@jit_highest_precision
def factorize_triangular(
    spec: RowBlocks,
    standardizer: Standardizer,
    qr_factor: QRFactor,
    weight_summary: WeightSummary,
    ridge: Float[Array, ""],
    options: SolverOptions,
) -> Factorization:
    """A rank-revealing factorization from the R factor of the rows.

    With B a basis of the space that contains the minimum-norm solution, the QR factorization
    [R B; √Λ B] = Q U gives S = B U⁻¹.
    """
    m, q = qr_factor.matrix.shape
    first_slope = int(options.intercept)
    target_squares = qr_factor.compute_rss(jnp.zeros((q, 1)))
    is_finite = jnp.isfinite(qr_factor.matrix).all() & jnp.isfinite(target_squares).all()
    matrix = jnp.where(is_finite, qr_factor.matrix, 0)  # LAPACK's SVD can hang on infinity
    space, norms, span_error = find_row_space(spec, standardizer, matrix, weight_summary.row_count)
    is_varying = standardizer.prepend_constant(1, (norms > 0).astype(spec.dtype))
    matrix = matrix.at[first_slope:].multiply(is_varying)
    subspace, is_used = find_solution_space(space, standardizer, span_error, ridge > 0)

    # Each unused direction gets a unit row, so that U is invertible.
    penalty = standardizer.scale_ridge(ridge)
    shrinkage = jnp.sqrt(penalty)[:, None] * subspace
    augmented = jnp.vstack([matrix @ subspace, shrinkage, jnp.diag(~is_used)])
    augmented_target = jnp.pad(qr_factor.target, [(0, q + m), (0, 0)])
    upper, projection, augmented_rss = compute_qr(augmented, augmented_target)
    if options.solver == "svd":
        left, singular_values, right = jnp.linalg.svd(jnp.where(jnp.isfinite(upper), upper, 0))
        inverse_factor = subspace @ (right.T / singular_values) @ left.T
    else:
        inverse_factor = subspace @ invert_triangular(upper)

    is_rank_deficient = (space.rank < q) & (ridge == 0)
    requires_full_rank = options.solver in ("cholesky", "qr")
    is_singular = (requires_full_rank & is_rank_deficient) | ~jnp.isfinite(inverse_factor).all()
    space = space.replace(rank=jnp.where(ridge > 0, q, space.rank))
    max_vif = ((inverse_factor**2).sum(1) * ((matrix**2).sum(0) + penalty)).max()

    return Factorization(
        basis=Basis(
            standardizer=standardizer,
            inverse_factor=inverse_factor,
            space=space,
            identified=find_identified_params(space, standardizer, inverse_factor),
        ),
        qr_factor=qr_factor._replace(matrix=matrix),
        projection=projection,
        penalized_rss=augmented_rss + qr_factor.orthogonal_rss,
        tss=(qr_factor.target[first_slope:] ** 2).sum(0) + qr_factor.orthogonal_rss,
        weight_summary=weight_summary,
        max_vif=max_vif,
        relative_error=q * jnp.sqrt(max_vif) * jnp.finfo(spec.dtype).eps,
        status=_select_status(weight_summary, is_finite, ridge, is_singular),
        is_accurate=jnp.bool(True),
    )


def _select_status(
    weight_summary: WeightSummary,
    is_finite: Bool[Array, ""],
    ridge: Float[Array, ""],
    is_singular: Bool[Array, ""],
) -> Int[Array, ""]:
    return select_first_status(
        (~weight_summary.is_valid, Status.BAD_WEIGHTS),
        (~is_finite, Status.NOT_FINITE),
        (~((ridge >= 0) & (ridge < jnp.inf)), Status.BAD_OPTION),
        (is_singular, Status.SINGULAR),
    )


def flag_narrowed_data(rows: RowBlocks, factorization: Factorization) -> Factorization:
    """Set the status PRECISION_LOST if conversion to 32 bits destroyed a column's variation."""
    if is_x64_enabled():
        return factorization
    status = factorization.status
    is_input_valid = (status == Status.OK) | (status == Status.SINGULAR)
    is_narrowed = is_input_valid & has_narrowed_column(rows)
    status = select_first_status((is_narrowed, Status.PRECISION_LOST), (True, status))
    return factorization._replace(status=status)


def get_max_error_amplification(
    rows: RowBlocks, float64_limit: float, float32_limit: float
) -> float:
    """The factor by which a fast method may amplify rounding errors, for the dtypes of `rows`."""
    if rows.dtype == "float32":
        return float32_limit
    return float64_limit if rows.result_type == "float64" else MAX_WIDENED_AMPLIFICATION


def check_memory_requirement(n: int, p: int) -> None:
    """Raise `MemoryError` if the p × p matrices of a fit exceed the memory limit."""
    byte_count = 8 * PEAK_MATRIX_COUNT * p * min(round_to_power_of_two(n), p)
    check_memory(byte_count, f"A fit of {p:,} columns", "Use fewer, or a forest.")
