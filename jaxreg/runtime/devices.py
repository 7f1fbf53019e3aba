"""The device on which an eager call runs."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, cast

import jax

MAX_HOST_ELEMENTS = 2**19  # up to here, a transfer and kernel launches outweigh a GPU's speed


def select_device(arguments: Sequence[object]) -> jax.Device | None:
    """The device for a call with these arguments, or None for JAX's default device.

    Arrays committed to a device decide first, then an explicit `jax.default_device`. Otherwise
    small host data stays on the CPU.
    """
    if jax.default_backend() == "cpu":
        return None
    arrays = [
        leaf
        for argument in arguments
        if not isinstance(argument, list)
        for leaf in jax.tree.leaves(argument)
        if isinstance(leaf, jax.Array)
        and not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    ]
    if committed := [array for array in arrays if array.committed]:
        largest = max(committed, key=lambda array: array.size)
        return min(largest.sharding.addressable_devices, key=lambda device: cast(Any, device).id)
    if jax.default_device.value is not None:
        return None
    if any(device.platform != "cpu" for array in arrays for device in array.devices()):
        return None
    return _get_cpu_device() if sum(map(_count_elements, arguments)) <= MAX_HOST_ELEMENTS else None


def _count_elements(argument: object) -> float:
    if isinstance(argument, Iterator):
        return math.inf
    if isinstance(argument, list | tuple):
        return len(argument) * _count_elements(argument[0]) if argument else 0
    shape = getattr(argument, "shape", ())
    return math.prod(shape) if isinstance(shape, tuple) else 1


@cache
def _get_cpu_device() -> jax.Device | None:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS excludes the CPU
        return None
