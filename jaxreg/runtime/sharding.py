"""The mesh on which the data is sharded, and programs that run on each of its devices."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreg.runtime.dtypes import AnyArray
from jaxreg.runtime.xla_compat import is_vmap_tracer, process_allgather


class MeshAxes(NamedTuple):
    """Axes of a mesh, among whose devices work is divided."""

    mesh: Mesh | AbstractMesh
    names: tuple[str, ...]

    @property
    def size(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.names)

    def run_sharded[T](self, function: Callable[..., T], sharded: object, *replicated: object) -> T:
        """`function(shard, *replicated)` on each device. It must return the same on all of them."""
        return jax.shard_map(
            lambda shard, replicated: function(shard, *replicated),
            mesh=self.mesh,
            in_specs=(PartitionSpec(self.names), PartitionSpec()),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(sharded, replicated)

    def get_axis_index(self) -> jax.Array:
        return lax.axis_index(self.names)

    def all_gather[T](self, shards: T) -> T:
        """Inside `run_sharded`, the arrays of all the devices, concatenated."""
        return lax.all_gather(shards, self.names, tiled=True)


def run_replicated[T](axes: MeshAxes | None, function: Callable[..., T], *args: object) -> T:
    """`function(*args)`, with a copy of all of `args` on each device of `axes`."""
    if axes is None:
        return function(*args)
    return axes.run_sharded(lambda _, *copies: function(*copies), None, *args)


def to_host(array: object) -> np.ndarray:
    """`np.asarray`, which gathers an array whose shards lie in several processes.

    Every process must call it, as with any operation on such an array.
    """
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return process_allgather(array, tiled=True)


def _get_mesh(array: object) -> Mesh | AbstractMesh | None:
    if type(array) is np.ndarray or not isinstance(array, jax.Array):
        return None
    sharding = jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding
    mesh = getattr(sharding, "mesh", None)
    return None if mesh is None or mesh.empty or mesh.manual_axes else mesh


def get_mesh_axes(tree: object) -> MeshAxes | None:
    """The mesh of these arrays, if it has several devices and `vmap` is not mapping over them."""
    for array in jax.tree.leaves(tree):
        mesh = _get_mesh(array)
        if mesh is not None and mesh.size > 1 and not is_vmap_tracer(array):
            spec = () if isinstance(array, jax.core.Tracer) else array.sharding.spec
            row_axes = jax.tree.leaves(tuple(spec)[:1])  # first, so that no row has to move
            return MeshAxes(mesh=mesh, names=tuple(dict.fromkeys([*row_axes, *mesh.axis_names])))
    return None


def get_row_axes(X: AnyArray) -> MeshAxes | None:
    """As many of the mesh's axes as divide the rows evenly."""
    axes = get_mesh_axes(X)
    while axes and len(X) % axes.size:
        axes = axes._replace(names=axes.names[:-1])
    return axes if axes and axes.size > 1 else None


def with_automatic_axes[T](
    function: Callable[..., T],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    is_traced: bool,
) -> T:
    """Call `function` with explicit mesh axes made automatic.

    Under explicit axes, JAX raises for a sort or product that does not say how to shard it.
    """
    values = [*args, *kwargs.values()]
    explicit = {
        index: cast(jax.Array, value)
        for index, value in enumerate(values)
        if (mesh := _get_mesh(value)) is not None and mesh.explicit_axes
    }
    if not explicit and (is_traced or jax.sharding.get_abstract_mesh().empty):
        return function(*args, **kwargs)

    def call(*arrays: jax.Array) -> T:
        replacements = dict(zip(explicit, arrays, strict=True))
        merged = [replacements.get(index, value) for index, value in enumerate(values)]
        return function(*merged[: len(args)], **dict(zip(kwargs, merged[len(args) :], strict=True)))

    arrays = list(explicit.values())
    if is_traced:
        with jax.sharding.use_abstract_mesh(jax.typeof(arrays[0]).sharding.mesh):
            return jax.sharding.auto_axes(call, out_sharding=PartitionSpec())(*arrays)
    with jax.set_mesh(None):
        return call(*map(_put_on_automatic_mesh, arrays))


def _put_on_automatic_mesh(array: jax.Array) -> jax.Array:
    sharding = cast(NamedSharding, array.sharding)
    names = sharding.mesh.axis_names
    mesh = Mesh(cast(Mesh, sharding.mesh).devices, names, (AxisType.Auto,) * len(names))
    return jax.device_put(array, NamedSharding(mesh, sharding.spec))
