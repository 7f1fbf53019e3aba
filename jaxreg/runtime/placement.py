"""From the caller's arrays to `RowBlocks`: their padding, their device and their executor."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime import block_sizes
from jaxreg.runtime.dtypes import AnyArray, get_default_dtype, get_result_dtype
from jaxreg.runtime.executors import SequentialExecutor, ShardedExecutor, ThreadedExecutor
from jaxreg.runtime.padding import (
    pad_rows,
    pad_rows_on_device,
    round_to_bucket_size,
    round_to_power_of_two,
)
from jaxreg.runtime.platform import is_cpu
from jaxreg.runtime.resources import check_memory
from jaxreg.runtime.row_blocks import Executor, RowBlocks
from jaxreg.runtime.sharding import get_mesh_axes, get_row_axes
from jaxreg.runtime.streaming import StreamingExecutor
from jaxreg.runtime.tracing import is_tracing
from jaxreg.runtime.zero_copy import Matrix, make_zero_copy_matrix

MAX_PADDED_GPU_BLOCKS = 4  # longer data is not padded, since that would double its memory


def make_row_blocks(
    X: AnyArray,
    y: AnyArray | None,
    *,
    widen: bool = True,
    has_few_passes: bool = False,
    **columns: AnyArray | None,
) -> RowBlocks:
    """Place the matrices X and y, and the per-row vectors in `columns` that are not None.

    Args:
        widen: Whether a CPU may compute in float64 on narrower data.
        has_few_passes: Whether a copy of X would be much of the work. On a GPU, an X longer than
            one block is then read in place if it is on the device, and streamed if on the host.
    """
    n, p = X.shape
    is_prediction = y is None
    y = np.zeros((n, 0), "float32") if y is None else y
    is_streamed = has_few_passes and _can_stream(X)
    is_read_in_place = has_few_passes and not is_cpu() and X.size > block_sizes.GPU_BLOCK_ELEMENTS
    is_padded = _can_pad(X) and not is_read_in_place
    capacity = _get_padded_length(X) if is_padded else n
    if is_streamed:
        block_rows = block_sizes.get_transfer_block_rows(p)
    else:
        block_rows = block_sizes.get_block_rows(capacity, p)

    def place_array(array: AnyArray) -> Matrix:
        if is_streamed:
            return cast(Matrix, np.asarray(array))
        if not is_padded:
            return jnp.asarray(array)
        if not is_cpu() and array.size and (isinstance(array, jax.Array) or not _is_small(X)):
            return pad_rows_on_device(array, capacity)
        if _is_small(X) or not array.size:
            return cast(Matrix, pad_rows(np.asarray(array), capacity))
        return make_zero_copy_matrix(np.asarray(array), block_rows * block_sizes.LONG_BLOCK_FACTOR)

    rows = RowBlocks(
        X=place_array(X),
        y=place_array(y),
        columns={name: place_array(a[:, None]) for name, a in columns.items() if a is not None},
        unpadded_row_count=cast(jax.Array, np.int32(n)) if is_padded else None,
        block_rows=block_rows,
        dtype=get_default_dtype(float) if widen and is_cpu() else get_result_dtype(X, y),
        executor=_select_executor(X, is_padded),
    )
    if is_streamed:  # a prediction makes one pass, so it has no use for cached blocks
        return rows.replace(executor=StreamingExecutor(rows, use_cache=not is_prediction))
    return rows


def _select_executor(X: AnyArray, is_padded: bool) -> Executor:
    if not is_padded and (axes := get_row_axes(X)):
        return ShardedExecutor(axes)
    is_large = len(X) * max(X.shape[1], 1) > block_sizes.MAX_SMALL_ELEMENTS
    return (
        ThreadedExecutor() if is_large and is_cpu() and not is_tracing() else SequentialExecutor()
    )


def check_device_memory(X: AnyArray, *, has_few_passes: bool = False) -> None:
    """Raise `MemoryError` if `make_row_blocks` would put more of X on an accelerator than fits."""
    if is_cpu() or _is_small(X) or (has_few_passes and _can_stream(X)):
        return
    n, p = X.shape
    remedy = "Use ols_stream, or shard the rows over several devices."
    check_memory(4 * n * p / jax.device_count(), f"X, of {n:,} × {p:,},", remedy)


def get_capacity(X: AnyArray) -> int:
    """The row count, padding included, that `make_row_blocks` gives X by default."""
    return _get_padded_length(X) if _can_pad(X) else len(X)


def _can_stream(X: AnyArray) -> bool:
    if type(X) is not np.ndarray or is_cpu() or is_tracing():
        return False
    is_large = X.size > block_sizes.GPU_BLOCK_ELEMENTS
    return is_large and len(X) > block_sizes.get_transfer_block_rows(X.shape[1])


def _can_pad(X: AnyArray) -> bool:
    if is_tracing() or (type(X) is not np.ndarray and get_mesh_axes(X)):
        return False
    return is_cpu() or X.size <= MAX_PADDED_GPU_BLOCKS * block_sizes.GPU_BLOCK_ELEMENTS


def _get_padded_length(X: AnyArray) -> int:
    return round_to_power_of_two(len(X)) if _is_small(X) else round_to_bucket_size(len(X))


def _is_small(X: AnyArray) -> bool:
    limit = block_sizes.MAX_SMALL_ELEMENTS
    return X.size <= limit and len(X) <= limit // 2
