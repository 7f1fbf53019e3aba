"""The least-squares solution of a factorization, and the number of refinements that it needs."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxreg.core.results import select_first_status
from jaxreg.core.status import Status
from jaxreg.linear.factorization import (
    MAX_VIF,
    Factorization,
    SolverOptions,
    get_max_error_amplification,
)
from jaxreg.linear.linearization import Solution
from jaxreg.runtime.control_flow import jit_highest_precision
from jaxreg.runtime.row_blocks import RowBlocks

MAX_REFINEMENTS = 5
MAX_TSS_TO_RSS = 1e5, 160  # the cancellation that needs no refinement, in float64 and float32
# Compensated residuals carry about this many times the digits of the working precision.
COMPENSATED_DIGIT_RATIO = 1.6


class SolverState(NamedTuple):
    """A solution, and which fallbacks it needs."""

    solution: Solution
    is_accurate: Bool[Array, ""]  # false if the factorization must be replaced by QR
    refinement_count: Int[Array, ""]  # the passes of iterative refinement still to run

    def with_status(self, condition: Bool[Array, ""], status: Status) -> "SolverState":
        """Set the solution's status to `status` if `condition` holds."""
        selected = select_first_status((condition, status), (True, self.solution.status))
        return self._replace(solution=self.solution._replace(status=selected))


@jit_highest_precision
def solve_factorization(
    spec: RowBlocks, factorization: Factorization, ridge: Float[Array, ""], options: SolverOptions
) -> SolverState:
    """Back substitution: β = S SᵀDᵀWy, where S Sᵀ = (DᵀWD + Λ)⁻¹."""
    basis = factorization.basis
    standardizer = basis.standardizer
    beta = basis.inverse_factor @ factorization.projection
    rss = jnp.maximum(factorization.penalized_rss - standardizer.scale_ridge(ridge) @ beta**2, 0)
    solution = Solution(
        basis=basis,
        beta=beta,
        params=standardizer.to_params(standardizer.to_target_units(beta)),
        rss=rss,
        tss=factorization.tss,
        weight_summary=factorization.weight_summary,
        status=factorization.status,
    )
    return SolverState(
        solution=solution,
        is_accurate=factorization.is_accurate,
        refinement_count=_count_refinements(spec, factorization, rss, options),
    )


def _count_refinements(
    spec: RowBlocks, factorization: Factorization, rss: Float[Array, " k"], options: SolverOptions
) -> Int[Array, ""]:
    """Zero, unless the design is ill-conditioned or `rss` lost its digits to cancellation."""
    is_ill_conditioned = factorization.max_vif > get_max_error_amplification(spec, *MAX_VIF)
    max_tss = get_max_error_amplification(spec, *MAX_TSS_TO_RSS) * rss
    needs_refinement = is_ill_conditioned | (factorization.tss > max_tss).any()
    needs_refinement &= (options.solver == "auto") & (factorization.status == Status.OK)

    # Each pass multiplies the error by `contraction`, down to the compensated precision.
    eps = jnp.finfo(spec.dtype).eps
    contraction = jnp.clip(factorization.relative_error, eps, 0.5)
    pass_count = jnp.ceil(COMPENSATED_DIGIT_RATIO * jnp.log(eps) / jnp.log(contraction)) - 1
    return jnp.where(needs_refinement, jnp.clip(pass_count, 1, MAX_REFINEMENTS), 0).astype("int32")
