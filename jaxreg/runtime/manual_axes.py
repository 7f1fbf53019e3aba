"""Fits inside the caller's `shard_map`, where each device fits its own data.

`shard_map` types each value by the mesh axes over which it varies, and requires a loop's initial
state to have the type of its result. A fit exchanges nothing over those axes, so it runs with the
types erased, and its results are typed as varying over every axis that an input varies over.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxreg.runtime.xla_compat import check_vma

Axes = tuple[str, ...]


def call_with_erased_axes[T](function: Callable[..., T], *args: object) -> T:
    """`function(*args)`, with varying-axis types turned off if `shard_map` checks them.

    The call is traced first, to find the values that the caller's functions close over.
    """
    if not check_vma.value:
        return function(*args)
    leaves, structure = jax.tree.flatten(args)
    tracers = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}

    def call(values: dict[int, Array]) -> T:
        arguments = [values.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, arguments))

    with check_vma(False):
        specs = {i: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for i, leaf in tracers.items()}
        jaxpr, shapes = jax.make_jaxpr(call, return_shape=True)(specs)
    inputs = [*jaxpr.consts, *tracers.values()]
    axes = tuple(sorted({axis for value in inputs for axis in _get_varying_axes(value)}))

    def erase_axes(value: Any) -> Any:
        if not isinstance(value, jax.core.Tracer):
            return value
        missing_axes = tuple(axis for axis in axes if axis not in _get_varying_axes(value))
        return _erase_axes(axes, lax.pcast(value, missing_axes, to="varying"))

    erased, constant_count = list(map(erase_axes, inputs)), len(jaxpr.consts)
    with check_vma(False):
        outputs = jax.core.eval_jaxpr(jaxpr, erased[:constant_count], *erased[constant_count:])
    restored = [_restore_axes(axes, jnp.asarray(output)) for output in outputs]
    return jax.tree.unflatten(jax.tree.structure(shapes), restored)


def _get_varying_axes(leaf: object) -> frozenset[str]:
    is_traced = isinstance(leaf, jax.core.Tracer)
    return jax.typeof(leaf).manual_axis_type.varying if is_traced else frozenset()


# Each cast is the other's transpose. That of a plain `pcast` would sum over the devices.
@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _erase_axes(_axes: Axes, values: Array) -> Array:
    with check_vma(False):
        return _copy(values)


@jax.jit  # which keeps its output type when an outer transformation evaluates the call again
def _copy(values: Array) -> Array:
    return lax.expand_dims(values, [0]).reshape(values.shape)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _restore_axes(axes: Axes, values: Array) -> Array:
    with check_vma(True):
        return lax.pcast(_erase_axes.fun(axes, values), axes, to="varying")


def _define_transpose(cast: Any, transpose: Any) -> None:
    def backward(axes: Axes, _: None, cotangent: Array) -> tuple[Array | None]:
        return (None if cotangent.dtype == jax.dtypes.float0 else transpose(axes, cotangent),)

    cast.defvjp(lambda axes, values: (cast(axes, values), None), backward)


_define_transpose(_erase_axes, _restore_axes)
_define_transpose(_restore_axes, _erase_axes)
