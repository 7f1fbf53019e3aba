"""The caller's optax transformation, traced at each call so that new values compile nothing."""

__lazy_modules__ = ["optax"]

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from jaxreg.optimization.objective import Theta
from jaxreg.runtime.closures import Closure, Fingerprinted, convert_closure
from jaxreg.runtime.pytree import Pytree, static


@runtime_checkable
class Transformation(Protocol):
    """The interface of an optax gradient transformation."""

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def update(self) -> Callable[..., tuple[Array, PyTree]]: ...


class TracedTransformation(Pytree):
    """An optax transformation for one shape of parameters, with its hyperparameters as leaves."""

    init: Closure
    traced_update: Closure | None
    # An update that evaluates the loss cannot be traced apart from it. It is static instead, and
    # compiles for each value of its hyperparameters.
    line_search: Fingerprinted[Transformation] | None = static()

    @property
    def has_line_search(self) -> bool:
        return self.line_search is not None

    def update(
        self, gradient: Theta, state: PyTree, params: Theta, **extra_args: object
    ) -> tuple[Theta, PyTree]:
        if self.line_search is not None:
            return self.line_search.value.update(gradient, state, params, **extra_args)
        assert self.traced_update is not None
        return self.traced_update(gradient, state, params, extra_args["value"])


def trace_transformation(transformation: Transformation, theta: Theta) -> TracedTransformation:
    """Trace `transformation` for the shape and dtype of `theta`.

    Raises:
        TypeError: If it cannot be traced, or needs more than a flat array and its gradient.
    """
    transformation = optax.with_extra_args_support(transformation)
    params_spec = jax.ShapeDtypeStruct(theta.shape, theta.dtype)
    loss_spec = jax.ShapeDtypeStruct((), theta.dtype)
    evaluates_loss = False

    def compute_placeholder_loss(params: Array) -> Array:
        nonlocal evaluates_loss
        evaluates_loss = True
        return jnp.sum(params**2)

    def update(gradient: Array, state: PyTree, params: Array, loss: Array) -> tuple[Array, PyTree]:
        return transformation.update(
            gradient, state, params, value=loss, grad=gradient, value_fn=compute_placeholder_loss
        )

    try:
        init = convert_closure(transformation.init, params_spec)
        state_spec = jax.eval_shape(init, params_spec)
        traced_update = convert_closure(update, params_spec, state_spec, params_spec, loss_spec)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "A learning_rate schedule or an optimizer is traced by JAX, so it must use jnp.where "
            f"and not a Python `if` or NumPy on the step count: {error}"
        ) from error
    except (AttributeError, TypeError) as error:
        raise TypeError(
            "optimizer must update one flat array of parameters from its gradient. One that needs "
            "its own type of parameters, as optax.lookahead needs LookaheadParams, or further "
            f"arguments cannot be used: {error}"
        ) from error
    if not evaluates_loss:
        return TracedTransformation(init=init, traced_update=traced_update, line_search=None)
    line_search = Fingerprinted(transformation, traced_update.get_value_fingerprint())
    return TracedTransformation(init=init, traced_update=None, line_search=line_search)
