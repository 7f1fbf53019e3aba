"""Out-of-core least squares: the QR factor of each chunk of rows, merged as in TSQR."""

from collections.abc import Iterable
from functools import partial, reduce
from itertools import islice
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike

from jaxreg.core.pickling import SchemaPickled
from jaxreg.core.precision import with_x64
from jaxreg.core.results import warn_unless_ok
from jaxreg.core.validation import check_number
from jaxreg.linear.chunks import Chunk, StreamSchema, iterate_chunks
from jaxreg.linear.covariance import CovarianceOptions
from jaxreg.linear.factorization import SolverOptions, factorize_triangular
from jaxreg.linear.fit import OlsFit
from jaxreg.linear.qr import QRFactor, compute_qr_of_rows, merge_qr_factors, restandardize_factor
from jaxreg.linear.solve import solve_factorization
from jaxreg.linear.standardization import (
    ColumnStatistics,
    Standardizer,
    compute_column_statistics,
    make_standardizer,
    merge_column_statistics,
)
from jaxreg.linear.statistics import OlsOptions, assemble_fit
from jaxreg.runtime.batched_map import count_workers
from jaxreg.runtime.control_flow import jit_highest_precision, tree_where
from jaxreg.runtime.dispatch import require_eager, select_for_platform
from jaxreg.runtime.dtypes import AnyArray
from jaxreg.runtime.placement import make_row_blocks
from jaxreg.runtime.pytree import Pytree, Static, static
from jaxreg.runtime.row_blocks import RowBlocks, WeightSummary
from jaxreg.runtime.threads import map_tasks

# How many chunks are in memory at once.
CHUNKS_PER_CPU_WORKER = 2
CHUNKS_PER_ACCELERATOR = 16


class SufficientStatistics(NamedTuple):
    column_statistics: ColumnStatistics
    standardizer: Standardizer
    qr_factor: QRFactor
    weight_summary: WeightSummary


class OlsState(Pytree, SchemaPickled):
    """The sufficient statistics of some rows for `ols`, in O(p²) memory.

    >>> first = jaxreg.OlsState.of([([0, 1], [1.0, 3.1])])
    >>> second = jaxreg.OlsState.of([([2, 3], [4.9, 7.0])])
    >>> first.merge(second).fit().params.round(2)
    array([1.03, 1.98])
    """

    _statistics: SufficientStatistics
    _schema: StreamSchema = static()

    @staticmethod
    @with_x64
    def of(batches: Iterable[object], *, intercept: bool = True) -> "OlsState":
        """Reduce a stream of batches, in one pass.

        Args:
            batches: Tuples (X, y) or (X, y, weights), of any lengths.
            intercept: Whether the fit has a constant term.

        Returns:
            The state of all the rows.

        Raises:
            ValueError: If there are no rows, the batches have different columns, a value is
                invalid, or the call is under a transformation.
            TypeError: If a batch is not such a tuple.
        """
        require_eager("batches cannot be read inside jit, vmap or grad.")
        chunks = iterate_chunks(batches)
        reduce_chunk = partial(_reduce_chunk, intercept=bool(intercept))
        group_size = select_for_platform(
            cpu=CHUNKS_PER_CPU_WORKER * count_workers(()), accelerator=CHUNKS_PER_ACCELERATOR
        )
        merged: list[OlsState] = []  # empty, or the state of the chunks so far
        while group := list(islice(chunks, group_size)):
            merged = [reduce(_merge_states, merged + map_tasks(reduce_chunk, group))]
        if not merged:
            raise ValueError("batches contains no rows.")
        return merged[0]

    @with_x64
    def merge(self, other: "OlsState") -> "OlsState":
        """Combine two states.

        Args:
            other: The state of other rows with the same columns.

        Returns:
            The state of the rows of both.

        Raises:
            ValueError: If the states differ in their columns or in `intercept`.
        """
        expected = self._statistics.standardizer.intercept
        actual = other._statistics.standardizer.intercept
        if actual != expected:
            raise ValueError(
                f"other has intercept={actual}, but this state has intercept={expected}."
            )
        return _merge_states(self, other)

    @with_x64
    def fit(self, *, ridge: ArrayLike = 0.0) -> OlsFit:
        """Solve the least-squares problem.

        Args:
            ridge: The L2 penalty on the slopes.

        Returns:
            The fit of `ols` to the rows, with classical standard errors.

        Raises:
            ValueError: If `ridge` is invalid, or all the weights are zero.
        """
        row_count = self._statistics.weight_summary.row_count
        if row_count == 0:
            raise ValueError("All weights are zero, so there are no rows to fit.")
        options = OlsOptions(
            ridge=check_number("ridge", ridge),
            solver_options=SolverOptions(intercept=self._statistics.standardizer.intercept),
            covariance=CovarianceOptions(kind="classical"),
            is_multioutput=self._schema.is_multioutput,
        )
        fit = _finalize_fit(_make_row_spec(self._schema), self._statistics, options)
        warn_unless_ok(fit)
        # The row count of a stream can exceed the range of int32.
        return fit.replace(feature_names=self._schema.feature_names, n_rows=row_count)


def ols_stream(
    batches: Iterable[object], *, intercept: bool = True, ridge: ArrayLike = 0.0
) -> OlsFit:
    """`ols` for data that does not fit in memory, in one pass.

    Args:
        batches: Tuples (X, y) or (X, y, weights), of any lengths.
        intercept: Whether to fit a constant term. It is never penalized.
        ridge: The L2 penalty on the slopes.

    Returns:
        The fit, with classical standard errors.

    Raises:
        ValueError: As `OlsState.of` and `OlsState.fit` do.
        TypeError: If a batch is not such a tuple.
    """
    check_number("ridge", ridge)
    return OlsState.of(batches, intercept=intercept).fit(ridge=ridge)


def _reduce_chunk(chunk: Chunk, intercept: bool) -> OlsState:
    statistics = _compute_statistics(chunk.X, chunk.y, chunk.weights, Static(intercept))
    if not statistics.weight_summary.is_valid:
        chunk.validate_values()
        if chunk.weights.any():
            raise ValueError(
                "The data's sums overflow; rescale the largest columns or the weights."
            )
    return OlsState(_statistics=statistics, _schema=chunk.schema)


@jit_highest_precision
def _compute_statistics(
    X: AnyArray, y: AnyArray, weights: AnyArray, intercept: Static[bool]
) -> SufficientStatistics:
    rows = make_row_blocks(X, y, weights=weights)
    column_statistics = compute_column_statistics(rows)
    standardizer = make_standardizer(column_statistics, rows.dtype, rows.p, intercept.value)
    qr_factor = compute_qr_of_rows(rows, standardizer)
    is_finite = jnp.isfinite(qr_factor.compute_rss(jnp.ones((standardizer.q, 1)))).all()
    weight_summary = rows.summarize_weights()
    return SufficientStatistics(
        column_statistics=column_statistics,
        standardizer=standardizer,
        qr_factor=qr_factor,
        weight_summary=weight_summary._replace(
            row_count=weight_summary.row_count.astype("int64"),
            is_valid=weight_summary.is_valid & is_finite,
        ),
    )


def _merge_states(first: OlsState, second: OlsState) -> OlsState:
    schema = first._schema.merge(second._schema)  # first, since it validates the shapes
    statistics = _merge_statistics(first._statistics, second._statistics)
    return OlsState(_statistics=statistics, _schema=schema)


@jit_highest_precision
def _merge_statistics(
    first: SufficientStatistics, second: SufficientStatistics
) -> SufficientStatistics:
    """Convert both factors to the standardization of all the rows, and factorize their stack."""
    column_statistics = merge_column_statistics(first.column_statistics, second.column_statistics)
    x_shift = first.standardizer.x_shift
    intercept = first.standardizer.intercept
    standardizer = make_standardizer(column_statistics, x_shift.dtype, len(x_shift), intercept)
    first_weights = first.weight_summary
    second_weights = second.weight_summary
    row_count = first_weights.row_count + second_weights.row_count
    merged = SufficientStatistics(
        column_statistics=column_statistics,
        standardizer=standardizer,
        qr_factor=merge_qr_factors(
            restandardize_factor(first.qr_factor, first.standardizer, standardizer),
            restandardize_factor(second.qr_factor, second.standardizer, standardizer),
        ),
        weight_summary=WeightSummary(
            row_count=row_count,
            log_weight_sum=first_weights.log_weight_sum + second_weights.log_weight_sum,
            is_valid=row_count > 0,
        ),
    )
    merged = tree_where(second_weights.row_count == 0, first, merged)
    return tree_where(first_weights.row_count == 0, second, merged)


def _make_row_spec(schema: StreamSchema) -> RowBlocks:
    """`RowBlocks` with the stream's widths and dtypes, and no rows."""
    X = np.zeros((1, schema.feature_count), "float32" if schema.has_float32_features else "float64")
    y = np.zeros((1, schema.target_count), "float32" if schema.is_float32 else "float64")
    rows = make_row_blocks(X, y, weights=np.ones(1) if schema.has_weights else None)
    return rows.replace(dtype=np.dtype(float)).get_spec()


@jit_highest_precision
def _finalize_fit(spec: RowBlocks, statistics: SufficientStatistics, options: OlsOptions) -> OlsFit:
    factorization = factorize_triangular(
        spec,
        statistics.standardizer,
        statistics.qr_factor,
        statistics.weight_summary,
        options.ridge,
        options.solver_options,
    )
    state = solve_factorization(spec, factorization, options.ridge, options.solver_options)
    return assemble_fit(spec, state.solution, None, options)
