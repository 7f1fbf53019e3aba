"""Columns of zeros that give a small table one of a few widths, so that they share programs.

Padding and trimming run in NumPy, since a JAX operation would compile for each width.
"""

from collections.abc import Callable
from typing import cast

import numpy as np
from jaxtyping import Array

from jaxreg.runtime.dtypes import AnyArray
from jaxreg.runtime.padding import allocate_aligned, round_to_power_of_two
from jaxreg.runtime.platform import is_cpu
from jaxreg.runtime.row_blocks import RowBlocks
from jaxreg.runtime.sharding import get_mesh_axes
from jaxreg.runtime.tracing import is_tracing

# Within these limits, the arithmetic on the padding costs less than the overhead of a call.
MAX_PADDED_WIDTH = 64
MAX_PADDED_ELEMENTS = 2**15
MAX_SHORT_TABLE_ROWS = 1024  # a short table has at least 8 columns, and a longer one at least 4


def get_padded_width(row_count: int, feature_count: int) -> int | None:
    """The padded width of a table, or None if it is large, traced or on an accelerator."""
    width = round_to_power_of_two(feature_count, 8 if row_count <= MAX_SHORT_TABLE_ROWS else 4)
    is_small = width <= MAX_PADDED_WIDTH and row_count * width <= MAX_PADDED_ELEMENTS
    return width if is_small and is_cpu() and not is_tracing() else None


def pad_columns(rows: RowBlocks) -> RowBlocks:
    """`rows` with X padded, or `rows` itself if X has no padded width or would not be tall."""
    width = get_padded_width(rows.capacity * max(rows.y.shape[1], 1), rows.p)
    if width is None or width >= rows.capacity or type(rows.X) is not np.ndarray:
        return rows
    X = allocate_aligned((rows.capacity, width), rows.X.dtype)
    X[:, : rows.p] = rows.X
    X[:, rows.p :] = 0
    return rows.replace(X=X, unpadded_feature_count=np.int32(rows.p))


def get_prediction_width(X: AnyArray) -> int | None:
    """`get_padded_width` for new rows. Sharded rows stay on their devices."""
    width = get_padded_width(round_to_power_of_two(len(X)), X.shape[1])
    return width if width and (type(X) is np.ndarray or not get_mesh_axes(X)) else None


def resize_last_axis(array: AnyArray, size: int, fill_value: float = 0) -> Array:
    """`array` on the host, with its last axis cut or padded to `size`."""
    values = np.asarray(array)
    if size <= values.shape[-1]:
        return _to_contiguous(values[..., :size])
    padded = np.empty((*values.shape[:-1], size), values.dtype)
    padded[..., : values.shape[-1]] = values
    padded[..., values.shape[-1] :] = fill_value
    return cast(Array, padded)


def resize_matrix(array: AnyArray, row_count: int, column_count: int) -> Array:
    """`array` on the host, with its last two axes cut, or padded with zeros."""
    values = np.asarray(array)
    if row_count <= values.shape[-2] and column_count <= values.shape[-1]:
        return _to_contiguous(values[..., :row_count, :column_count])
    padded = np.zeros((*values.shape[:-2], row_count, column_count), values.dtype)
    padded[..., : values.shape[-2], : values.shape[-1]] = values
    return cast(Array, padded)


def _to_contiguous(view: np.ndarray) -> Array:
    """`view` in C order and read-only, as NumPy's view of a JAX array is."""
    values = np.ascontiguousarray(view)
    values.flags.writeable = False
    return cast(Array, values)


def map_elements(function: Callable[..., Array], arrays: tuple[Array, ...], *args: object) -> Array:
    """`function(*arrays, *args)` for an elementwise function, which may add trailing axes."""
    shape = arrays[0].shape
    size = arrays[0].size
    padded_size = round_to_power_of_two(size)
    if padded_size > 2 * MAX_PADDED_WIDTH or not is_cpu() or is_tracing():
        return function(*arrays, *args)
    padded = [resize_last_axis(np.asarray(array).ravel(), padded_size, 1) for array in arrays]
    values = np.asarray(function(*padded, *args))
    return cast(Array, values[:size].reshape(shape + values.shape[1:]))
