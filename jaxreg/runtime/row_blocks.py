"""The data of one call as blocks of rows, so that no pass builds an array the size of X."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxreg.runtime import block_sizes
from jaxreg.runtime.control_flow import jit_highest_precision, jit_when_tracing
from jaxreg.runtime.dtypes import AnyArray, get_default_dtype, get_result_dtype
from jaxreg.runtime.platform import is_cpu
from jaxreg.runtime.pytree import Pytree, static
from jaxreg.runtime.sharding import MeshAxes
from jaxreg.runtime.zero_copy import Matrix, ZeroCopyMatrix, gather_rows, read_all, read_rows

MAX_ROWS = 2**30 - 1  # row indices are 32-bit, and trees keep two flags beside them


class Block(NamedTuple):
    """Some rows. Those outside `mask` have weight zero, and their values may be NaN."""

    X: Float[Array, "b p"]
    y: Float[Array, "b k"]
    weights: Float[Array, " b"]  # of all of a row's copies together
    mask: Bool[Array, " b"]
    index: Int[Array, " b"]  # type: ignore[assignment]
    frequencies: Float[Array, " b"]  # the row's count, or 1 outside `mask`
    columns: dict[str, Float[Array, " b"]]  # the per-row columns other than weights and counts


class WeightSummary(NamedTuple):
    row_count: Int[Array, ""]  # of positive weight, copies included
    log_weight_sum: Float[Array, ""]
    is_valid: Bool[Array, ""]


def tree_add[T](first: T, second: T) -> T:
    return jax.tree.map(jnp.add, first, second)


class BlockFunction(Pytree):
    """A pure function of one block, as a static argument of a compiled pass."""

    function: Callable[..., Any] = static()
    merge: Callable[[Any, Any], Any] | None = static(default=None)  # None if order matters

    def update[T](self, state: T | None, block: Block, args: Sequence[object], is_sum: bool) -> T:
        """The state after `block`. A sum starts from None."""
        if not is_sum:
            return self.function(state, block, *args)
        term = self.function(block, *args)
        return term if state is None else tree_add(state, term)


class Executor(Protocol):
    """How passes over the rows run. `placement.make_row_blocks` selects one for each call."""

    @property
    def runs_from_python(self) -> bool:
        """Whether eager passes are several programs, so that no stage with a pass can be one."""

    @property
    def mesh_axes(self) -> MeshAxes | None:
        """The axes over which the rows are sharded."""

    def reduce_blocks[T](
        self, reducer: BlockFunction, rows: "RowBlocks", state: T | None, args: Sequence[object]
    ) -> T: ...

    def map_blocks(
        self, mapper: BlockFunction, rows: "RowBlocks", args: Sequence[object]
    ) -> Any: ...

    def map_first_block(
        self, mapper: BlockFunction, rows: "RowBlocks", args: Sequence[object]
    ) -> Any: ...

    def get_column_rows(self, rows: "RowBlocks") -> "RowBlocks":
        """Rows that a compiled function can take, for a pass that reads neither X nor y."""

    def to_sequential(self) -> "Executor": ...


class RowBlocks(Pytree):
    """X, y and named per-row columns, placed for JAX to read.

    The functions given to its passes must be defined once, at module level, and take their arrays
    through `args`, since they are static arguments of compiled programs.
    """

    X: Matrix
    y: Matrix
    columns: dict[str, Matrix]  # each of shape (n, 1); "weights" and "counts" weight the rows
    unpadded_row_count: Int[Array, ""] | None  # None if the arrays have no padding
    block_rows: int = static()
    dtype: np.dtype = static()  # of the arithmetic
    executor: Executor = static()
    unpadded_feature_count: Int[Array, ""] | None = None  # see `column_padding.pad_columns`

    @property
    def weights(self) -> Matrix | None:
        return self.columns.get("weights")

    @property
    def counts(self) -> Matrix | None:
        return self.columns.get("counts")

    @property
    def capacity(self) -> int:
        """The row count of the arrays, padding included."""
        return self.X.shape[0]

    @property
    def n(self) -> Int[Array, ""] | int:
        return self.capacity if self.unpadded_row_count is None else self.unpadded_row_count

    @property
    def p(self) -> int:
        return self.X.shape[1]

    @property
    def feature_count(self) -> Int[Array, ""] | int:
        """The columns of X that are not padding; `p` counts all of them."""
        return self.p if self.unpadded_feature_count is None else self.unpadded_feature_count

    def fill_column_padding(self, values: Array, fill_value: float, offset: int = 0) -> Array:
        """Overwrite the padding in `values`, whose last axis has X's columns from `offset`."""
        if self.unpadded_feature_count is None:
            return values
        index = np.arange(values.shape[-1], dtype="int32") - offset
        is_padding = (index < self.p) & (self.unpadded_feature_count <= index)
        return jnp.where(is_padding, fill_value, values)

    @property
    def result_type(self) -> np.dtype:
        return get_result_dtype(*[matrix for matrix in (self.X, self.y) if matrix.shape[1]])

    @property
    def is_single_block(self) -> bool:
        """Sharded rows are one block, which XLA divides, except inside their executor's passes."""
        return self.executor.mesh_axes is not None or self.capacity <= self.block_rows

    def with_columns(self, **columns: Matrix | None) -> "RowBlocks":
        """With these per-row columns replaced, or removed where they are None."""
        merged = self.columns | columns
        return self.replace(
            columns={k: values for k, values in merged.items() if values is not None}
        )

    def with_sequential_executor(self) -> "RowBlocks":
        return self.replace(executor=self.executor.to_sequential())

    def with_long_blocks(self, factor: int = block_sizes.LONG_BLOCK_FACTOR) -> "RowBlocks":
        """For a pass that does much work for each block, or little for each row."""
        block_rows = block_sizes.lengthen_block(self.block_rows, self.capacity, self.p, factor)
        return self.replace(block_rows=block_rows)

    def with_elements_per_row(self, element_count: int) -> "RowBlocks":
        """For a pass that holds `element_count` temporary values for each row."""
        block_rows = block_sizes.limit_block_memory(self.block_rows, self.capacity, element_count)
        return self.replace(block_rows=block_rows)

    def get_spec(self) -> "RowBlocks":
        """The dtypes and widths alone, so that a stage that reads no row serves every length."""
        X, y, columns = jax.tree.map(
            lambda matrix: np.zeros((0, matrix.shape[1]), matrix.dtype),
            (self.X, self.y, self.columns),
            is_leaf=lambda node: isinstance(node, ZeroCopyMatrix),
        )
        rows = self.with_sequential_executor()
        return rows.replace(X=X, y=y, columns=columns, unpadded_row_count=None, block_rows=0)

    def read_block(self, block_index: Array | int) -> Block:
        size = self.capacity if self.is_single_block else self.block_rows
        # The last block overlaps the one before it, and masks the rows that they share.
        start = jnp.minimum(block_index * size, jnp.maximum(self.n - size, 0))
        index = start + jnp.arange(size, dtype="int32")
        is_unvisited = index >= block_index * size
        return self._make_block(lambda matrix: read_rows(matrix, start, size), index, is_unvisited)

    def read_window(self, start: Array, first_unvisited: Array) -> Block:
        """The block of `RowBlocks` whose arrays begin at row `start` of the data."""
        index = start + jnp.arange(self.capacity, dtype="int32")
        return self._make_block(read_all, index, index >= first_unvisited)

    def gather_block(self, index: Int[Array, " b"]) -> Block:
        return self._make_block(lambda matrix: gather_rows(matrix, index), index, True)

    def read_all_rows(self) -> Block:
        """One block, whose mask includes finite rows of weight zero, for their derivatives."""
        block = self._make_block(read_all, jnp.arange(self.capacity, dtype="int32"), True)
        is_finite = jnp.isfinite(block.X).all(1) & jnp.isfinite(block.y).all(1)
        return block._replace(mask=block.mask | (is_finite & (block.index < self.n)))

    def _make_block(
        self, read: Callable[[Matrix], Array], index: Array, is_unvisited: Array | bool
    ) -> Block:
        X = read(self.X).astype(self.dtype)
        y = read(self.y).astype(self.dtype)
        columns = {k: read(values)[:, 0].astype(self.dtype) for k, values in self.columns.items()}
        frequencies = columns.pop("counts", 1)
        weights = columns.pop("weights", 1) * frequencies
        weights = jnp.where(is_unvisited & (index < self.n), weights, 0).astype(self.dtype)
        return Block(
            X=X,
            y=y,
            weights=weights,
            mask=weights != 0,
            index=index,
            frequencies=jnp.where(weights != 0, frequencies, 1).astype(self.dtype),
            columns=columns,
        )

    def sum_blocks[T](self, function: Callable[..., T], *args: object) -> T:
        """The sum over blocks of `function(block, *args)`."""
        reducer = BlockFunction(function=function, merge=tree_add)
        return self.executor.reduce_blocks(reducer, self, None, args)

    def reduce_blocks[T](
        self,
        update: Callable[..., T],
        initial: T,
        *args: object,
        merge: Callable[[T, T], T] | None = None,
    ) -> T:
        """Fold `update(state, block, *args)` over the blocks, in order unless given `merge`."""
        reducer = BlockFunction(function=update, merge=merge)
        return self.executor.reduce_blocks(reducer, self, initial, args)

    def map_blocks[T](self, function: Callable[..., T], *args: object) -> T:
        """`function(block, *args)` for all rows. Its arrays have a leading axis for the rows."""
        return self.executor.map_blocks(BlockFunction(function=function), self, args)

    def map_first_block[T](self, function: Callable[..., T], *args: object) -> T:
        """`function(block, *args)` for the first block alone."""
        return self.executor.map_first_block(BlockFunction(function=function), self, args)

    def trim_padding[T](self, by_row: T, X: AnyArray) -> T:
        """Results of `map_blocks` without the padding, on the host unless `X` is on a GPU."""
        if (row_count := self.unpadded_row_count) is None:
            return by_row
        if isinstance(X, jax.Array) and not is_cpu():
            return jax.tree.map(lambda a: jax.lax.slice_in_dim(a, 0, len(X)), by_row)
        return jax.tree.map(lambda a: np.require(np.asarray(a)[:row_count], None, "W"), by_row)

    def summarize_weights(self) -> WeightSummary:
        if self.weights is not None or self.counts is not None:
            return _summarize_weights(self.executor.get_column_rows(self))
        row_count = np.int32(self.n) if isinstance(self.n, int) else self.n
        return WeightSummary._make([row_count, np.zeros((), self.dtype), np.True_])


def jit_row_stage[F: Callable[..., object]](function: F) -> F:
    """Compile a stage whose first argument is `RowBlocks`, unless its passes run from Python."""
    return jit_when_tracing(function, lambda rows, *_: rows.executor.runs_from_python)


@jit_highest_precision
def _summarize_weights(rows: RowBlocks) -> WeightSummary:
    has_only_counts = rows.weights is None and rows.columns["counts"].dtype.kind in "biu"
    function = _sum_integer_counts if has_only_counts else _sum_weights
    row_count, log_weight_sum, invalid_count = rows.with_long_blocks().sum_blocks(function)
    return WeightSummary(
        row_count=row_count.astype("int32"),
        log_weight_sum=log_weight_sum,
        is_valid=(invalid_count == 0) & (row_count > 0) & (row_count <= MAX_ROWS),
    )


def _sum_weights(block: Block) -> tuple[Array, Array, Array]:
    weights, frequencies = block.weights, block.frequencies
    is_whole = (frequencies >= 1) & (frequencies == jnp.floor(frequencies))
    is_valid = (weights >= 0) & (weights < jnp.inf) & is_whole
    row_count = jnp.where(weights > 0, frequencies, 0).astype(get_default_dtype(int)).sum()
    log_weight_sum = frequencies @ jnp.log(jnp.where(weights > 0, weights / frequencies, 1))
    return row_count, log_weight_sum, (~is_valid).sum(dtype="int32")


def _sum_integer_counts(block: Block) -> tuple[Array, Array, Array]:
    """`_sum_weights` for integer counts and no weights, which spares resampling the logarithms."""
    counts = block.weights
    # float64 sums are exact, and faster than converting each count.
    addends = counts if counts.dtype == "float64" else counts.astype(get_default_dtype(int))
    row_count = jnp.minimum(addends.sum(), MAX_ROWS + 1).astype(get_default_dtype(int))
    return row_count, jnp.zeros((), counts.dtype), jnp.int32(counts.min() < 0)
