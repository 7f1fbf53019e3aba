"""Aligned copies with a length from a short list, so that nearby lengths share a program."""

import math
from ctypes import addressof, c_char

import jax
import jax.custom_batching
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped

from jaxreg.runtime.control_flow import jit_highest_precision
from jaxreg.runtime.dtypes import AnyArray
from jaxreg.runtime.platform import is_cpu
from jaxreg.runtime.pytree import Static
from jaxreg.runtime.tracing import is_tracing
from jaxreg.runtime.xla_compat import is_vmap_tracer

ALIGNMENT = 64  # bytes; JAX shares a host buffer only if it starts on such a boundary
MIN_HUGE_PAGE_BYTES = 2**22


def round_to_power_of_two(size: int, minimum: int = 32) -> int:
    return max(minimum, 1 << (size - 1).bit_length())


def round_to_bucket_size(size: int) -> int:
    """Round up to one of eight sizes for each doubling, so that at most an eighth is padding."""
    step = _get_bucket_step(size)
    return -(-size // step) * step


def _get_bucket_step(size: int) -> int:
    return round_to_power_of_two(size) // 16


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An uninitialised array that JAX can read without a copy."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    offset = -addressof(c_char.from_buffer(memory)) % ALIGNMENT
    return np.ndarray(shape, np.dtype(dtype), memory, offset)


def pad_rows(array: Shaped[np.ndarray, "n ..."], row_count: int) -> Shaped[np.ndarray, "m ..."]:
    """An aligned copy, extended to `row_count` rows with zeros."""
    copy = allocate_aligned((row_count, *array.shape[1:]), array.dtype)
    copy[: len(array)] = array
    copy[len(array) :] = 0
    return copy


def pad_rows_on_device(array: AnyArray, row_count: int) -> Shaped[Array, "m ..."]:
    """`pad_rows` on an accelerator, where a JAX array costs one tiny program for each length."""
    if len(array) == row_count:
        return jnp.asarray(array)
    if isinstance(array, jax.Array):
        return _write_slices([array], [0], Static(row_count))
    # Two overlapping slices have the same lengths for all nearby sizes, and need no host copy.
    step = _get_bucket_step(row_count)
    head = array[: row_count - step]
    tail = array[-step:]
    return _write_slices([head, tail], [0, len(array) - len(tail)], Static(row_count))


@jit_highest_precision
def _write_slices(
    slices: list[AnyArray], starts: list[Array | int], row_count: Static[int]
) -> Array:
    output = jnp.zeros((row_count.value, *slices[0].shape[1:]), slices[0].dtype)
    for values, start in zip(slices, starts, strict=True):
        output = lax.dynamic_update_slice_in_dim(output, values, start, 0)
    return output


def align_numpy_batch(array: AnyArray) -> AnyArray:
    """Under eager `vmap` of a large NumPy array, the same values in memory that JAX can share.

    JAX's own copy faults in fresh memory a page at a time. NumPy asks Linux for huge pages, and is
    four times as fast or more.
    """
    return _copy_batch(array) if is_vmap_tracer(array) and is_cpu() else array


@jax.custom_batching.custom_vmap
def _copy_batch(array: AnyArray) -> AnyArray:
    return array


@_copy_batch.def_vmap
def _copy_host_batch(size: int, _is_batched: object, batch: AnyArray) -> tuple[AnyArray, bool]:
    if type(batch) is np.ndarray and batch.nbytes >= MIN_HUGE_PAGE_BYTES and not is_tracing():
        return jax.device_put(pad_rows(batch, size)), True
    return batch, True
