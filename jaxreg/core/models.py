"""Dispatch of a public function to a formula model, which a later package defines."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def dispatch_to_model[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Make `function(model, frame, ...)` call the model's method `_<name of function>`."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        method: Any = getattr(type(args[0]), f"_{function.__name__}", None) if args else None
        if method is not None and len(args) > 2:
            raise TypeError(
                f"{function.__name__} takes a model and its frame, and no y: the formula names it."
            )
        return (method or function)(*args, **kwargs)

    return call
