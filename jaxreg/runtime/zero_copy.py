"""Large host matrices that JAX reads in place, since on a CPU a copy takes longer than a fit.

JAX shares a NumPy buffer only if it starts on a 64-byte boundary, which NumPy's do not, and
compiles again for each length. A matrix is therefore shared as two overlapping flat views, which
are aligned and have a bucketed length, with a copy of the first and last rows, which they omit.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int, Shaped

from jaxreg.runtime.padding import ALIGNMENT, allocate_aligned, pad_rows, round_to_bucket_size
from jaxreg.runtime.pytree import Pytree, static

MARGIN_ROWS = 64  # read from the copy at each end; covers the alignment skip for any element size


class ZeroCopyMatrix(Pytree):
    """A row-major or column-major matrix in the caller's memory."""

    front: Shaped[Array, " elements"]
    back: Shaped[Array, " elements"]
    boundary_rows: Shaped[Array, "boundary p"]
    # The offsets of the two views, the row count and the column stride. They are traced, so that
    # a change compiles nothing.
    layout: Int[Array, " 4"]
    shape: tuple[int, int] = static()  # with the row count rounded up
    row_stride: int = static()

    @property
    def dtype(self) -> np.dtype:
        return self.front.dtype

    def read_contiguous(
        self, row: ArrayLike, column: ArrayLike, length: int, view_index: int | None = None
    ) -> Shaped[Array, " length"]:
        """Consecutive elements from (row, column). `view_index` names their view, if known."""
        offset = jnp.int64(row) * self.row_stride + jnp.int64(column) * self.layout[3]

        def read_view(index: int) -> Array:
            view = (self.front, self.back)[index]
            start = offset - self.layout[index]
            return lax.dynamic_slice_in_dim(view, start, length, allow_negative_indices=False)

        if view_index is not None:
            return read_view(view_index)
        return jnp.where(offset < self.layout[1], read_view(0), read_view(1))

    def locate_in_boundary(
        self, start: Array | int, size: int
    ) -> tuple[Bool[Array, ""], Int[Array, ""]]:
        """Whether `size` rows from `start` must be read from `boundary_rows`, and at what index."""
        row_count = self.layout[2]
        is_head = start < MARGIN_ROWS
        index = jnp.where(is_head, start, start - (row_count - len(self.boundary_rows)))
        return is_head | (start + size > row_count - MARGIN_ROWS), index


Matrix = ZeroCopyMatrix | Shaped[Array, "n p"]


def make_zero_copy_matrix(array: Shaped[np.ndarray, "n p"], max_read_rows: int) -> Matrix:
    """`array` for reads of up to `max_read_rows` rows: in place if its layout allows, or a copy."""
    n, p = array.shape
    boundary_count = max_read_rows + MARGIN_ROWS
    capacity = round_to_bucket_size(n)
    row_stride, column_stride = (stride // array.itemsize for stride in array.strides)
    is_row_major = (column_stride == 1 or p == 1) and 0 < p <= row_stride <= 2 * p
    is_column_major = row_stride == 1 and column_stride >= n and p > 0
    if n < 4 * boundary_count or not array.flags.aligned or not (is_row_major or is_column_major):
        return jax.device_put(pad_rows(array, capacity))

    if is_row_major:
        column_stride = 1
        padded_extent = capacity * row_stride
    else:
        padded_extent = (p - 1) * round_to_bucket_size(column_stride) + capacity
    extent = (n - 1) * row_stride + (p - 1) * column_stride + 1
    flat = np.lib.stride_tricks.as_strided(array, (extent,), (array.itemsize,), writeable=False)
    view_length = padded_extent * 3 // 4
    step = ALIGNMENT // array.itemsize
    front_offset = -flat.ctypes.data % ALIGNMENT // array.itemsize
    back_offset = front_offset + (extent - view_length - front_offset) // step * step
    boundary_rows = allocate_aligned((2 * boundary_count, p), array.dtype)
    np.concatenate([array[:boundary_count], array[-boundary_count:]], out=boundary_rows)
    return ZeroCopyMatrix(
        front=flat[front_offset : front_offset + view_length],  # type: ignore[arg-type]
        back=flat[back_offset : back_offset + view_length],  # type: ignore[arg-type]
        boundary_rows=boundary_rows,  # type: ignore[arg-type]
        layout=np.array([front_offset, back_offset, n, column_stride], "int64"),  # type: ignore[arg-type]
        shape=(capacity, p),
        row_stride=row_stride,
    )


def read_rows(matrix: Matrix, start: Array | int, size: int) -> Shaped[Array, "size p"]:
    if not isinstance(matrix, ZeroCopyMatrix):
        if size == len(matrix):  # under vmap a slice would be a gather, which copies
            return matrix
        return lax.dynamic_slice_in_dim(matrix, start, size, allow_negative_indices=False)
    p = matrix.shape[1]
    if matrix.row_stride >= p:
        elements = matrix.read_contiguous(start, 0, size * matrix.row_stride)
        rows = elements.reshape(size, matrix.row_stride)[:, :p]
    else:
        halves = [
            jax.vmap(partial(matrix.read_contiguous, start, length=size, view_index=index))(columns)
            for index, columns in enumerate(np.array_split(np.arange(p), 2))
        ]
        rows = lax.optimization_barrier(jnp.concatenate(halves)).T  # much slower if fused
    is_boundary, index = matrix.locate_in_boundary(start, size)
    return jnp.where(is_boundary, read_rows(matrix.boundary_rows, index, size), rows)


def read_element(matrix: Matrix, row: Array | int, column: Array | int) -> Shaped[Array, ""]:
    if not isinstance(matrix, ZeroCopyMatrix):
        return lax.dynamic_slice(matrix, (jnp.uint32(row), jnp.uint32(column)), (1, 1))[0, 0]
    element = matrix.read_contiguous(row, column, 1)[0]
    is_boundary, index = matrix.locate_in_boundary(row, 1)
    boundary_element = read_element(matrix.boundary_rows, jnp.maximum(index, 0), column)
    return jnp.where(is_boundary, boundary_element, element)


def gather_rows(matrix: Matrix, indices: Int[Array, " size"]) -> Shaped[Array, "size p"]:
    if not isinstance(matrix, ZeroCopyMatrix):
        return jnp.asarray(matrix)[indices]
    read_row = jax.vmap(partial(read_element, matrix), (None, 0))
    return jax.vmap(read_row, (0, None))(indices, jnp.arange(matrix.shape[1]))


def read_all(matrix: Matrix) -> Shaped[Array, "n p"]:
    if isinstance(matrix, ZeroCopyMatrix):
        return gather_rows(matrix, jnp.arange(matrix.shape[0]))
    return matrix
