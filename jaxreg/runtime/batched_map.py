"""Many fits of the same rows, in batches of bounded memory."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxreg.runtime.closures import call_closure, convert_closure
from jaxreg.runtime.control_flow import jit_highest_precision
from jaxreg.runtime.dtypes import AnyArray
from jaxreg.runtime.platform import get_core_count, is_cpu
from jaxreg.runtime.progress import track_progress
from jaxreg.runtime.pytree import Static
from jaxreg.runtime.sharding import MeshAxes, get_mesh_axes
from jaxreg.runtime.threads import map_tasks
from jaxreg.runtime.tracing import is_tracing


class _BatchProgram[T](NamedTuple):
    """The static part of a program that loops over batches."""

    function: Callable[..., T]
    axes: MeshAxes | None
    fingerprint: Hashable  # of the values that the caller's functions read


def map_batches[A, T](
    function: Callable[..., T],
    count: int,
    batch_size: int,
    args: A,
    label: str,
    show_progress: bool,
    *,
    get_fast_args: Callable[[A], A | None] | None = None,
    retrace: bool = False,
) -> Iterator[T]:
    """Yield `function(indices, args)` for `batch_size` indices at a time, until `count` are done.

    Each array of a result needs a leading axis, along which several batches may be yielded as one.
    If `args` are sharded, each device gets a copy of them and a share of the batches.

    Args:
        get_fast_args: Gives arguments to try first, or None. Their result is kept if its last
            array is all true, so that the program for `args` compiles only if a batch needs it.
        retrace: Whether `args` hold a function of the caller's, which may read new values.
    """
    index_count = -(-count // batch_size) * batch_size
    batches = np.arange(index_count, dtype="int32").reshape(-1, batch_size)
    axes = get_mesh_axes(args)
    run_round: Callable[[np.ndarray], list[T]]
    if is_tracing() or axes:
        # The trace differs inside shard_map, so the closure serves only as a cache key.
        closure = convert_closure(function, batches[0], args) if retrace else None
        program = Static(_BatchProgram(function, axes, closure and closure.get_value_fingerprint()))
        round_size = axes.size if axes and not is_tracing() else len(batches)

        def run_round(batches: np.ndarray) -> list[T]:
            return [_run_batches(program, batches, args)]

    else:
        run_batch = _bind_with_fallback(function, batches[0], args, get_fast_args, retrace)
        round_size = 2 * get_core_count() if is_cpu() else 1

        def run_round(batches: np.ndarray) -> list[T]:
            return map_tasks(run_batch, list(batches))

    with track_progress(label, count, show_progress) as report_progress:
        for start in range(0, len(batches), round_size):
            current = batches[start : start + round_size]
            yield from run_round(current)
            report_progress(current[-1, -1] + 1)


def _bind_with_fallback[A, T](
    function: Callable[..., T],
    example_indices: np.ndarray,
    args: A,
    get_fast_args: Callable[[A], A | None] | None,
    retrace: bool,
) -> Callable[[np.ndarray], T]:
    """A compiled function of one batch's indices."""

    def bind(args: A) -> Callable[[np.ndarray], T]:
        if not retrace:
            return lambda indices: _run_batch(Static(function), indices, args)
        closure = jax.device_put(convert_closure(function, example_indices, args))
        return lambda indices: call_closure(closure, [indices, *jax.tree.leaves(args)])

    args = jax.device_put(args)
    fast_args = None if get_fast_args is None else get_fast_args(args)
    if fast_args is None:
        return bind(args)
    run_fast = bind(fast_args)
    get_fallback = cache(lambda: bind(args))

    def run_batch(indices: np.ndarray) -> T:
        result = run_fast(indices)
        is_done = np.asarray(jax.tree.leaves(result)[-1]).all()
        return result if is_done else get_fallback()(indices)

    return run_batch


@jit_highest_precision
def _run_batch[T](function: Static[Callable[..., T]], indices: AnyArray, args: object) -> T:
    return function.value(indices, args)


@jit_highest_precision
def _run_batches[T](program: Static[_BatchProgram[T]], batches: AnyArray, args: object) -> T:
    function, axes, _ = program.value
    batch_count = len(batches)

    def run_in_sequence(batches: AnyArray, args: object) -> T:
        return lax.map(lambda indices: function(indices, args), batches)

    def concatenate(results: Array) -> Array:
        return results[:batch_count].reshape(batch_count * results.shape[1], *results.shape[2:])

    if axes is None:
        return jax.tree.map(concatenate, run_in_sequence(batches, args))
    padded = jnp.pad(batches, [(0, -batch_count % axes.size), (0, 0)], "edge")
    results = axes.run_sharded(lambda *own: axes.all_gather(run_in_sequence(*own)), padded, args)
    return jax.tree.map(concatenate, results)


def concatenate_batches[T](batches: Iterator[T], count: int) -> T:
    """The first `count` results of `map_batches`, on the host when eager."""
    module = jnp if is_tracing() else np
    return jax.tree.map(lambda *arrays: module.concatenate(arrays)[:count], *batches)


def balance_batch_size(count: int, max_size: int) -> int:
    """A batch size of at most `max_size` that leaves the last batch nearly full."""
    batch_count = -(-count // max(max_size, 1))
    return -(-count // batch_count)


def count_workers(args: object) -> int:
    """How many batches of `args` can run at once."""
    if axes := get_mesh_axes(args):
        return axes.size
    return get_core_count() if is_cpu() and not is_tracing() else 1
