"""A thread pool for eager calls, since one XLA program runs its serial kernels on one core."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import current_thread

import jax

from jaxreg.runtime.dtypes import is_x64_enabled
from jaxreg.runtime.platform import get_core_count
from jaxreg.runtime.tracing import is_tracing, suspend_debug_modes

THREAD_NAME_PREFIX = "jaxreg"


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(get_core_count(), thread_name_prefix=THREAD_NAME_PREFIX)


def map_tasks[S, T](function: Callable[[S], T], items: Sequence[S]) -> list[T]:
    """`function` of each item: on all cores when eager, and in sequence when tracing."""
    # A worker that waited for other workers could deadlock.
    is_worker = current_thread().name.startswith(THREAD_NAME_PREFIX)
    if is_tracing() or len(items) == 1 or is_worker:
        return [function(item) for item in items]
    is_x64 = is_x64_enabled()
    device = jax.default_device.value

    def run_task(item: S) -> T:
        # Configuration contexts are per thread.
        with jax.enable_x64(is_x64), jax.default_device(device), suspend_debug_modes():
            return jax.block_until_ready(function(item))

    return list(_get_thread_pool().map(run_task, items))
