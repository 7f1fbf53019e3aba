"""Compilation, and control flow that is Python when eager and XLA under a transformation.

Eager execution can do two things that one XLA program cannot: compile a rare branch only when it
is taken, and run serial kernels on several cores.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool

from jaxreg.runtime.batching import unvmap_any
from jaxreg.runtime.executable_cache import EXECUTABLE_CACHE, JittedFunction
from jaxreg.runtime.tracing import is_tracing


@contextmanager
def pin_numerics() -> Iterator[None]:
    """Trace with full-precision products (no TF32) and the default promotion rules."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def jit_highest_precision[F: Callable[..., object]](function: F, donate: tuple[int, ...] = ()) -> F:
    """`jax.jit`, traced under `pin_numerics`. `donate` lists the arguments to update in place."""

    @wraps(function)
    def trace(*args: object) -> object:
        EXECUTABLE_CACHE.evict_if_near_map_limit()
        with pin_numerics():
            return function(*args)

    jitted = jax.jit(trace, donate_argnums=donate)
    EXECUTABLE_CACHE.functions.add(cast(JittedFunction, jitted))
    return cast(F, jitted)


def jit_donating[F: Callable[..., object]](function: F) -> F:
    """`jit_highest_precision`, updating the first argument in place."""
    return jit_highest_precision(function, donate=(0,))


def jit_when_tracing[F: Callable[..., object]](
    function: F, runs_from_python: Callable[..., bool] = lambda *_: True
) -> F:
    """Compile a sequence of stages as one program, unless eager and `runs_from_python`."""
    jitted = jit_highest_precision(function)

    @wraps(function)
    def call(*args: object) -> object:
        if not is_tracing() and runs_from_python(*args):
            return function(*args)
        return jitted(*args)

    return cast(F, call)


def while_loop[T](condition: Callable[[T], ArrayLike], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop` under a transformation, and a Python loop when eager."""
    if is_tracing():
        return lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def run_with_fallback[T](is_done: Bool[Array, ""], fallback: Callable[[T], T], result: T) -> T:
    """`result` if `is_done`, and otherwise `fallback(result)`.

    When eager, `fallback` compiles only if it runs. Under `vmap`, unlike a branch of `lax.cond`,
    it runs only if some batch element needs it.
    """
    if not is_tracing():
        return result if is_done else fallback(result)

    def run_fallback(result: T) -> T:
        return tree_where(is_done, result, fallback(result))

    return lax.cond(unvmap_any(~is_done), run_fallback, lambda result: result, result)


def tree_where[T](condition: ArrayLike, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
