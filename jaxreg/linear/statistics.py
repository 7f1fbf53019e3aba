"""From a least-squares solution to an `OlsFit`: standard errors and goodness of fit."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxreg.core.results import fill_nan_where
from jaxreg.core.status import Status
from jaxreg.linear.covariance import (
    CovarianceOptions,
    ResidualModel,
    ScoreSums,
    compute_robust_meat,
    sum_scores,
)
from jaxreg.linear.factorization import SolverOptions
from jaxreg.linear.fit import OlsFit
from jaxreg.linear.linearization import Solution
from jaxreg.linear.predictor import Predictor, compute_min_variance
from jaxreg.runtime.control_flow import jit_highest_precision
from jaxreg.runtime.derivatives import attach_nan_derivative, stop_gradient
from jaxreg.runtime.dispatch import is_concrete
from jaxreg.runtime.dtypes import cast_result
from jaxreg.runtime.pytree import Pytree, static
from jaxreg.runtime.row_blocks import RowBlocks, jit_row_stage


class OlsOptions(Pytree):
    """The validated options of `ols`."""

    ridge: Float[Array, "*penalties"]  # a scalar, except in `ridge_path`
    solver_options: SolverOptions
    covariance: CovarianceOptions
    is_multioutput: bool = static()
    has_fallback: bool = static(default=True)  # whether QR and refinement may run


@jit_row_stage
def build_fit(rows: RowBlocks, solution: Solution, options: OlsOptions) -> OlsFit:
    """The fit of `solution`. A robust covariance takes one pass over the rows."""
    if options.covariance.kind == "classical":
        return assemble_fit(rows.get_spec(), solution, None, options)
    basis = solution.basis
    variance = _estimate_noise_variance(solution, options.ridge)
    residuals = ResidualModel(basis=basis, beta=solution.beta, variance=variance)
    sums = sum_scores(rows, residuals, options.covariance, solution.weight_summary.row_count)
    if basis.is_wide and not is_concrete(rows.X):
        sums = attach_nan_derivative(sums, rows.X, _has_dependent_rows(solution, options.ridge))
    return assemble_fit(rows.get_spec(), solution, sums, options)


@jit_highest_precision
def assemble_fit(
    spec: RowBlocks, solution: Solution, score_sums: ScoreSums | None, options: OlsOptions
) -> OlsFit:
    """The fit, with the classical covariance if `score_sums` is None. It reads no rows."""
    basis = solution.basis
    standardizer = basis.standardizer
    weight_summary = solution.weight_summary
    status = solution.status
    if options.covariance.status is not None:
        status = jnp.where(status == Status.OK.value, options.covariance.status, status)

    n = weight_summary.row_count.astype(solution.rss.dtype)
    hat = _compute_hat_matrix(solution, options.ridge)
    df_model = jnp.trace(hat)
    df_resid = n - df_model
    inverse_df = _invert_df(df_resid)
    interpolates = (df_resid == 0) & (options.ridge == 0)  # so any residual is rounding error
    rss = jnp.where(interpolates, 0, solution.rss)
    sigma = standardizer.y_scale * jnp.sqrt(rss * inverse_df)

    beta = standardizer.to_target_units(solution.beta)
    predictor = Predictor(basis=basis, beta=beta, meat=hat[None], covariance_scale=sigma)
    df_test = df_resid
    if score_sums is not None:
        meat, df_test = compute_robust_meat(score_sums, options.covariance, n, df_resid)
        predictor = predictor._replace(
            meat=meat,
            covariance_scale=jnp.where(df_resid > 0, standardizer.y_scale, jnp.nan),
            min_variance=compute_min_variance(meat, (rss * inverse_df)[:, None, None] * hat),
        )

    log_variance = jnp.log(rss / n) + 2 * jnp.log(standardizer.y_scale)
    loglik = (weight_summary.log_weight_sum - n * (log_variance + math.log(2 * math.pi) + 1)) / 2
    unexplained = jnp.where(solution.tss > 0, rss / solution.tss, jnp.nan)

    def squeeze_targets(values: Array) -> Array:
        return values if options.is_multioutput else values[0]

    fit = OlsFit(
        status=status,
        params=squeeze_targets(solution.params.T),
        stderr=squeeze_targets(predictor.compute_param_stderr().T),
        sigma=squeeze_targets(sigma),
        loglik=squeeze_targets(loglik),
        aic=squeeze_targets(2 * df_model - 2 * loglik),
        bic=squeeze_targets(jnp.log(n) * df_model - 2 * loglik),
        r2=squeeze_targets(1 - unexplained),
        r2_adj=squeeze_targets(1 - unexplained * (n - standardizer.intercept) * inverse_df),
        n_rows=weight_summary.row_count,
        rank=basis.space.rank,
        df_resid=df_resid,
        ridge=options.ridge,
        cov_type=options.covariance.kind,
        weighted=spec.weights is not None,
        counted=spec.counts is not None,
        _df=df_test,
        _predictor=predictor,
    )
    return cast_result(fill_nan_where(fit, status != Status.OK.value), spec.result_type)


def _compute_hat_matrix(solution: Solution, ridge: Float[Array, ""]) -> Float[Array, "m m"]:
    """SᵀDᵀWDS = I − SᵀΛS. Its trace is the effective degrees of freedom of the fit."""
    inverse_factor = solution.basis.inverse_factor
    identity = jnp.diag((inverse_factor != 0).any(0))  # zero for directions outside the row space
    penalty = solution.basis.standardizer.scale_ridge(ridge)[:, None]
    return identity - inverse_factor.T @ (penalty * inverse_factor)


def _has_dependent_rows(solution: Solution, ridge: Float[Array, ""]) -> Bool[Array, ""]:
    """For a wide ridge fit, whether a perturbation of X moves the scores out of the basis."""
    hat = stop_gradient(_compute_hat_matrix(solution, ridge))
    damping = jnp.finfo(hat.dtype).eps ** 0.75 * jnp.eye(len(hat), dtype=hat.dtype)
    row_rank = jnp.trace(jnp.linalg.solve(hat + damping, hat))
    return (ridge > 0) & (row_rank < solution.weight_summary.row_count - 0.1)


@jit_highest_precision
def _estimate_noise_variance(solution: Solution, ridge: Float[Array, ""]) -> Float[Array, " k"]:
    df_model = jnp.trace(_compute_hat_matrix(solution, ridge))
    return solution.rss * _invert_df(solution.weight_summary.row_count - df_model)


def _invert_df(df: Float[Array, ""]) -> Float[Array, ""]:
    """1 / `df`, or NaN unless `df` is positive. The inner `where` keeps the gradient finite."""
    return jnp.where(df > 0, 1 / jnp.where(df > 0, df, 1), jnp.nan)
