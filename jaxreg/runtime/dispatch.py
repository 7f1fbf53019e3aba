"""Choices that depend on the platform or on tracing, for packages that may not query either."""

from collections.abc import Callable
from functools import wraps

import jax

from jaxreg.runtime.platform import is_cpu
from jaxreg.runtime.tracing import is_tracing


def select_for_platform[T](*, cpu: T, accelerator: T) -> T:
    """One of two kernels or tuning constants that give the same result."""
    return cpu if is_cpu() else accelerator


def select_for_tracing[T](*, eager: T, traced: T) -> T:
    """One of two functions or values, by whether a transformation is active."""
    return traced if is_tracing() else eager


def eager_only[**P](check: Callable[P, None]) -> Callable[P, None]:
    """Skip `check` under a transformation, where a status reports what it would raise."""

    @wraps(check)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        if not is_tracing():
            check(*args, **kwargs)

    return call


def finalize_eagerly[T](function: Callable[[T], T], result: T) -> T:
    """`function(result)`, or under a transformation `result`, whose shapes cannot change there."""
    return result if is_tracing() else function(result)


def require_eager(message: str) -> None:
    """Raise `ValueError(message)` under a transformation."""
    if is_tracing():
        raise ValueError(message)


def is_concrete(*values: object) -> bool:
    """Whether no leaf of `values` is a tracer."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
