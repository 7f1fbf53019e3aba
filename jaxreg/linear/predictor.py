"""A linear predictor and its standard error, at new rows or for each parameter."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg.linear.factorization import Basis
from jaxreg.numerics.small_matmul import multiply_fused, multiply_small
from jaxreg.runtime.column_padding import resize_last_axis, resize_matrix
from jaxreg.runtime.derivatives import stop_gradient, with_implicit_jvp
from jaxreg.runtime.row_blocks import Block

VARIANCE_ROUNDING_ULPS = 16


class Predictor(NamedTuple):
    """Coefficients of the standardized design, with covariance covariance_scale² · S meat Sᵀ.

    S is `basis.inverse_factor`, and the whitened form of a design row d is d S.
    """

    basis: Basis
    beta: Float[Array, "q k"]  # in the units of y
    meat: Float[Array, "#k m m"]
    covariance_scale: Float[Array, " k"]
    # For a sandwich estimator: the rounding error of the variance along each basis vector.
    min_variance: Float[Array, "k m"] | None = None

    def resize_columns(self, p: int) -> "Predictor":
        """With padding columns added or removed, so that there are `p`."""
        basis = self.basis.resize_columns(p)
        q = basis.standardizer.q
        min_variance = self.min_variance
        return self._replace(
            basis=basis,
            beta=resize_matrix(self.beta, q, self.beta.shape[1]),
            meat=resize_matrix(self.meat, q, q),
            min_variance=None if min_variance is None else resize_last_axis(min_variance, q),
        )

    def predict(self, block: Block) -> Float[Array, "b k"]:
        return self.basis.standardizer.matvec(block, self.beta, multiply_fused)

    def compute_standard_error(self, block: Block) -> Float[Array, "b k"]:
        """The standard error of each prediction; NaN for a row outside the row space."""
        design = self.basis.standardizer.build_design(block)
        whitened = multiply_small(design, self.basis.inverse_factor)
        space = self.basis.space
        is_estimable = lax.cond(
            space.rank == design.shape[1],
            lambda: jnp.ones(len(design), bool),
            lambda: space.contains(design, whitened),
        )
        # The derivative of a diagonal meat may be dense, so the JVP uses the general formula.
        inputs = whitened, self.meat
        variance = _compute_variance_fast(*stop_gradient(inputs))
        variance = with_implicit_jvp(_compute_variance, inputs, variance)
        return jnp.where(is_estimable[:, None], self._convert_to_error(whitened, variance), jnp.nan)

    def compute_param_stderr(self) -> Float[Array, "q k"]:
        """The standard error of each raw parameter; NaN where it is not identified."""
        standardizer = self.basis.standardizer
        # Dividing by the column scales last keeps the squares from overflowing.
        unit_scale = standardizer.replace(
            x_shift=standardizer.x_shift / standardizer.x_scale,
            x_scale=0 * standardizer.x_scale + 1,
        )
        whitened = unit_scale.to_params(self.basis.inverse_factor)
        errors = self._convert_to_error(whitened, _compute_variance(whitened, self.meat))
        errors /= standardizer.prepend_constant(1, standardizer.x_scale)[:, None]
        return jnp.where(self.basis.identified[:, None], errors, jnp.nan)

    def _convert_to_error(
        self, whitened: Float[Array, "b m"], variance: Float[Array, "b #k"]
    ) -> Float[Array, "b k"]:
        is_zero = variance <= 0  # the inner `where` keeps the gradient of the square root finite
        deviation = jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, variance)))
        error = self.covariance_scale * deviation
        return jnp.where(self._is_degenerate(whitened, variance), jnp.nan, error)

    def _is_degenerate(
        self, whitened: Float[Array, "b m"], variance: Float[Array, "b k"]
    ) -> Bool[Array, "b k"]:
        """Whether a sandwich variance is zero because the fit forces its residuals to zero."""
        if self.min_variance is None:
            return jnp.zeros(variance.shape, bool)
        threshold = whitened**2 @ self.min_variance.T
        return (variance < threshold) & (threshold > 0)


def compute_min_variance(
    sandwich: Float[Array, "#k m m"], classical: Float[Array, "#k m m"]
) -> Float[Array, "k m"]:
    """The rounding error of a sandwich covariance, given the classical one in the same units."""
    diagonal = jnp.diagonal(jnp.maximum(sandwich, classical), axis1=1, axis2=2)
    return lax.stop_gradient(VARIANCE_ROUNDING_ULPS * jnp.finfo(diagonal.dtype).eps * diagonal)


def _compute_variance(
    whitened: Float[Array, "b m"], meat: Float[Array, "k m m"], *_primal_result: object
) -> Float[Array, "b k"]:
    return (whitened @ meat * whitened).sum(-1).T


def _compute_variance_fast(
    whitened: Float[Array, "b m"], meat: Float[Array, "k m m"]
) -> Float[Array, "b k"]:
    """`_compute_variance`, with one product fewer if `meat` is diagonal, as a classical one is."""
    diagonal = jnp.diagonal(meat, axis1=1, axis2=2)
    return lax.cond(
        jnp.count_nonzero(meat) == jnp.count_nonzero(diagonal),
        lambda: multiply_small(whitened**2, diagonal.T),
        lambda: _compute_variance(whitened, meat),
    )
