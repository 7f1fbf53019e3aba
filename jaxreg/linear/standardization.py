"""Standardized coordinates: each column is centered, and then scaled by a power of two."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg.numerics.compensated import floor_power_of_two
from jaxreg.numerics.small_matmul import multiply_small, sum_weighted_rows
from jaxreg.runtime.column_padding import resize_last_axis
from jaxreg.runtime.pytree import Pytree, Static, static
from jaxreg.runtime.row_blocks import Block, RowBlocks


class Standardizer(Pytree):
    """The map from the raw data to the standardized design D and targets.

    D has q columns: ones if there is an intercept, and then (X − x_shift) / x_scale. Throughout,
    `beta` holds coefficients of D, and `params` coefficients of the raw columns.
    """

    x_shift: Float[Array, " p"]
    x_scale: Float[Array, " p"]
    y_shift: Float[Array, " k"]
    y_scale: Float[Array, " k"]
    intercept: bool = static()

    @property
    def q(self) -> int:
        return self.x_shift.shape[-1] + self.intercept

    def resize_columns(self, p: int) -> "Standardizer":
        """With padding columns added or removed, so that there are `p`."""
        return self.replace(
            x_shift=resize_last_axis(self.x_shift, p), x_scale=resize_last_axis(self.x_scale, p, 1)
        )

    def prepend_constant(
        self, value: float, features: Float[Array, "*b p"]
    ) -> Float[Array, "*b q"]:
        """Prepend `value` to the last axis if there is an intercept."""
        widths = [(0, 0)] * (features.ndim - 1) + [(int(self.intercept), 0)]
        return jnp.pad(features, widths, constant_values=value)

    def build_design(self, block: Block) -> Float[Array, "b q"]:
        """The block's rows of D, which are zero outside `block.mask`."""
        features = (block.X - self.x_shift) * (1 / self.x_scale)
        return jnp.where(block.mask[:, None], self.prepend_constant(1, features), 0)

    def standardize_features(self, block: Block) -> Float[Array, "b p"]:
        """The block's rows of D, without the column of ones."""
        standardizer = self.replace(intercept=False)
        return standardizer.build_design(block)

    def standardize_targets(self, block: Block) -> Float[Array, "b k"]:
        """The block's standardized y, which is zero outside `block.mask`."""
        return jnp.where(block.mask[:, None], (block.y - self.y_shift) * (1 / self.y_scale), 0)

    def multiply_design(
        self, block: Block, matrix: Float[Array, "q m"]
    ) -> tuple[Float[Array, "b 1"], Float[Array, "b m-1"]]:
        """The first column of D @ `matrix` and the other columns, valid within `block.mask`.

        In this form an intercept adds no row or column, and so no tile, to a GPU's product.
        """
        features = self.standardize_features(block)
        slopes = matrix[self.intercept :]
        constant = self.intercept * matrix[0]
        first_column = features @ slopes[:, :1] + constant[:1]
        return first_column, features @ slopes[:, 1:] + constant[1:]

    def mask_rows(self, block: Block) -> Block:
        """Move the rows outside `block.mask` to the center, where they add zero to `rmatvec`."""
        return block._replace(X=jnp.where(block.mask[:, None], block.X, self.x_shift))

    def matvec(
        self,
        block: Block,
        beta: Float[Array, "q *k"],
        multiply: Callable[..., Array] = multiply_small,
    ) -> Float[Array, "b *k"]:
        """D @ `beta` without forming D, for the rows outside `block.mask` too."""
        slopes = (beta[self.intercept :].T / self.x_scale).T
        return multiply(block.X - self.x_shift, slopes) + (beta[0] if self.intercept else 0)

    def rmatvec(self, block: Block, values: Float[Array, " b"]) -> Float[Array, " q"]:
        """Dᵀ @ `values`, the transpose of `matvec`."""
        slopes = sum_weighted_rows(values, block.X - self.x_shift) / self.x_scale
        return jnp.append(values.sum(), slopes) if self.intercept else slopes

    def scale_ridge(self, ridge: Float[Array, ""]) -> Float[Array, " q"]:
        """The diagonal of Λ: the penalty on `beta` that equals `ridge` on the raw slopes."""
        inverse_scale = self.prepend_constant(0, 1 / self.x_scale)
        return ridge * inverse_scale * inverse_scale

    def to_target_units(self, beta: Float[Array, "q k"]) -> Float[Array, "q k"]:
        """Convert coefficients that predict the standardized targets to ones that predict y."""
        beta = beta * self.y_scale
        return beta.at[0].add(self.y_shift) if self.intercept else beta

    def to_params(self, beta: Float[Array, "q k"]) -> Float[Array, "q k"]:
        """Convert coefficients of D to coefficients of the raw columns."""
        slopes = beta[self.intercept :] / self.x_scale[:, None]
        if not self.intercept:
            return slopes
        return jnp.concatenate([beta[:1] - (self.x_shift / self.x_scale) @ beta[1:], slopes])

    def from_params(self, params: Float[Array, "q k"]) -> Float[Array, "q k"]:
        """The inverse of `to_params`."""
        slopes = params[self.intercept :]
        beta = slopes * self.x_scale[:, None]
        if not self.intercept:
            return beta
        return jnp.concatenate([params[:1] + self.x_shift @ slopes, beta])

    def to_design(self, combinations: Float[Array, "r q"]) -> Float[Array, "r q"]:
        """Convert linear combinations of the raw parameters to rows of D."""
        if self.intercept:
            combinations -= combinations[:, :1] * self.prepend_constant(0, self.x_shift)
        return combinations / self.prepend_constant(1, self.x_scale)


class ColumnStatistics(NamedTuple):
    """Weighted sums and extrema of the columns of [X, y]."""

    weight: Float[Array, ""]
    total: Float[Array, " columns"]
    minimum: Float[Array, " columns"]
    maximum: Float[Array, " columns"]


def center_on_first_block(rows: RowBlocks, intercept: bool) -> Standardizer:
    """A standardizer that needs no pass over the rows."""
    return rows.map_first_block(_center_on_static, Static(rows.result_type), Static(intercept))


def _center_on_static(
    block: Block, dtype: Static[np.dtype], intercept: Static[bool]
) -> Standardizer:
    return center_on_block(block, dtype.value, intercept.value)


def center_on_block(block: Block, dtype: np.dtype, intercept: bool) -> Standardizer:
    """Shift by the block's weighted means, rounded to `dtype`, and do not scale."""

    def compute_shift(values: Array) -> Array:
        # Averaging the differences from one row makes the mean of a constant column exact.
        reference = values[jnp.argmax(block.mask)]
        moments = jnp.where(block.mask[:, None], block.weights[:, None] * (values - reference), 0)
        mean = reference + moments.sum(0) / block.weights.sum()
        return jnp.where(intercept & jnp.isfinite(mean), mean, 0).astype(dtype).astype(mean.dtype)

    x_shift = compute_shift(block.X)
    y_shift = compute_shift(block.y)
    return Standardizer(
        x_shift=x_shift,
        x_scale=jnp.ones(x_shift.shape, x_shift.dtype),
        y_shift=y_shift,
        y_scale=jnp.ones(y_shift.shape, y_shift.dtype),
        intercept=intercept,
    )


def fit_standardizer(rows: RowBlocks, intercept: bool) -> Standardizer:
    """A standardizer from one pass over all the rows."""
    return make_standardizer(compute_column_statistics(rows), rows.result_type, rows.p, intercept)


def make_standardizer(
    statistics: ColumnStatistics, dtype: np.dtype, p: int, intercept: bool
) -> Standardizer:
    """Shift by the means, rounded to `dtype`, and scale so that no magnitude exceeds 2."""
    # Clipping makes the mean of a constant column exact.
    mean = jnp.clip(statistics.total / statistics.weight, statistics.minimum, statistics.maximum)
    mean = mean.astype(dtype).astype(mean.dtype)
    shift = jnp.where(intercept & (statistics.weight > 0), mean, 0)
    max_deviation = jnp.maximum(statistics.maximum - shift, shift - statistics.minimum)
    scale = floor_power_of_two(jnp.where(max_deviation > 0, max_deviation, shift))
    return Standardizer(
        x_shift=shift[:p],
        x_scale=scale[:p],
        y_shift=shift[p:],
        y_scale=scale[p:],
        intercept=intercept,
    )


def compute_column_statistics(rows: RowBlocks) -> ColumnStatistics:
    zeros = jnp.zeros(rows.p + rows.y.shape[1], rows.dtype)
    initial = ColumnStatistics(
        weight=jnp.zeros((), rows.dtype),
        total=zeros,
        minimum=zeros + jnp.inf,
        maximum=zeros - jnp.inf,
    )
    return rows.reduce_blocks(_update_column_statistics, initial, merge=merge_column_statistics)


def _update_column_statistics(statistics: ColumnStatistics, block: Block) -> ColumnStatistics:
    values = jnp.hstack([block.X, block.y])
    mask = block.mask[:, None]
    block_statistics = ColumnStatistics(
        weight=block.weights.sum(),
        total=block.weights @ jnp.where(mask, values, 0),
        minimum=jnp.where(mask, values, jnp.inf).min(0),
        maximum=jnp.where(mask, values, -jnp.inf).max(0),
    )
    return merge_column_statistics(statistics, block_statistics)


def merge_column_statistics(first: ColumnStatistics, second: ColumnStatistics) -> ColumnStatistics:
    return ColumnStatistics(
        weight=first.weight + second.weight,
        total=first.total + second.total,
        minimum=jnp.minimum(first.minimum, second.minimum),
        maximum=jnp.maximum(first.maximum, second.maximum),
    )
