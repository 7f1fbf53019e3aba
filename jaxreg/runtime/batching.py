"""Rules for `vmap`, where the default ones would waste time or memory."""

from collections.abc import Callable
from functools import partial

import jax
import jax.custom_batching
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

BATCH_AXIS = "batch"  # the name of the axis that `chunked_vmap` maps


@jax.custom_batching.custom_vmap
def unvmap_any(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Under `vmap`, whether `flag` is true for any batch element.

    A branch on this stays a branch, and a loop on it updates its buffers in place.
    """
    return flag


@unvmap_any.def_vmap
def _reduce_flags(_size: int, _is_batched: object, flags: Array) -> tuple[Array, bool]:
    return unvmap_any(flags.any()), False


def chunked_vmap[T](
    function: Callable[..., T], is_batched: object, *args: object, chunk_size: int = 0
) -> T:
    """`vmap` over the leaves of `args` that the pytree `is_batched` marks.

    With a positive `chunk_size`, a loop maps that many batch elements at a time.
    """
    leaves, structure = jax.tree.flatten(args)
    flags = jax.tree.leaves(is_batched)
    batched_leaves = [leaf for leaf, flag in zip(leaves, flags, strict=True) if flag]

    @partial(jax.vmap, axis_name=BATCH_AXIS)
    def map_batch(elements: list[Array]) -> T:
        remaining = iter(elements)
        merged = [next(remaining) if flag else a for a, flag in zip(leaves, flags, strict=True)]
        return function(*jax.tree.unflatten(structure, merged))

    batch_size = len(batched_leaves[0])
    if not 0 < chunk_size <= batch_size // 2:
        return map_batch(batched_leaves)

    @jax.jit
    def map_chunk(start: Array) -> T:
        return map_batch([lax.dynamic_slice_in_dim(a, start, chunk_size) for a in batched_leaves])

    def write_chunk(index: Array, output: T) -> T:
        start = jnp.minimum(index * chunk_size, batch_size - chunk_size)  # the last one overlaps
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, output, map_chunk(start))

    specs = jax.eval_shape(map_chunk, jnp.int32(0))
    output = jax.tree.map(lambda spec: jnp.zeros((batch_size, *spec.shape[1:]), spec.dtype), specs)
    chunk_count = jnp.int32(-(-batch_size // chunk_size))
    return lax.fori_loop(jnp.int32(0), chunk_count, write_chunk, output)
