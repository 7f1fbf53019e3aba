"""Derivative rules: implicit derivatives of a result, and NaN where it has none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike

from jaxreg.runtime.tracing import is_tracing


def stop_gradient[T](tree: T) -> T:
    return lax.stop_gradient(tree) if is_tracing() else tree


def with_implicit_jvp[T](
    linearize_fn: Callable[..., T], inputs: tuple[object, ...], result: T
) -> T:
    """`result`, with the derivatives of `linearize_fn(*inputs, result)` in the inputs.

    `linearize_fn` need be right only to first order, and runs only if derivatives are asked for.
    """
    return _apply_jvp_rule(linearize_fn, False, inputs, result) if is_tracing() else result


def with_expansion_jvp[T](expand: Callable[..., T], inputs: tuple[object, ...], result: T) -> T:
    """As `with_implicit_jvp`, for `expand(*inputs, *primal_inputs, result)`: a Taylor expansion."""
    return _apply_jvp_rule(expand, True, inputs, result) if is_tracing() else result


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _apply_jvp_rule[T](
    linearize_fn: Callable[..., T], takes_primals: bool, inputs: object, result: T
) -> T:
    return result


@partial(_apply_jvp_rule.defjvp, symbolic_zeros=True)
def _apply_jvp_rule_jvp(
    linearize_fn: Callable[..., object], takes_primals: bool, primals: Any, tangents: Any
) -> Any:
    # Applying the rule again lets the expansion point move, as higher derivatives require.
    result = _apply_jvp_rule(linearize_fn, takes_primals, *primals)
    point = (*primals[0], result) if takes_primals else (result,)
    return result, compute_jvp(
        lambda *inputs: linearize_fn(*inputs, *point), primals[0], tangents[0]
    )[1]


def compute_jvp[T](function: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    """`jax.jvp` in only the leaves whose tangent is not a `SymbolicZero`.

    An array of zeros would turn a NaN derivative in one input into NaN derivatives in all.
    """
    leaves, structure = jax.tree.flatten(tuple(primals))
    perturbed = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tuple(tangents)))
        if _is_perturbation(tangent)
    }

    def call(values: dict[int, Array]) -> T:
        arguments = [values.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(structure, arguments))

    return jax.jvp(call, ({index: leaves[index] for index in perturbed},), (perturbed,))


def _is_perturbation(tangent: Any) -> bool:
    return type(tangent) is not SymbolicZero and tangent.dtype != jax.dtypes.float0


def with_nan_derivative[T](values: T, is_undefined: ArrayLike) -> T:
    """An input, whose elements have NaN derivatives where `is_undefined` broadcasts to true."""
    if not isinstance(values, jax.core.Tracer) or not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    return _scale_tangent(values, jnp.where(is_undefined, np.nan, 1).astype(values.dtype))


@jax.custom_jvp
def _scale_tangent(values: Any, factor: Array) -> Any:
    return values - _compute_empty_sum(factor)


@_scale_tangent.defjvp
def _scale_tangent_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _scale_tangent(*primals), tangents[0] * primals[1]


def _compute_empty_sum(values: Array) -> Array:
    """Zero, batched as `values` is. Under `vmap`, a result must be batched if its tangent is."""
    return jnp.ravel(values)[:0].sum()


def attach_nan_derivative[T](result: T, inputs: object, is_undefined: ArrayLike = True) -> T:
    """`result`, whose floats have NaN derivatives in all of `inputs` if `is_undefined`."""
    if not is_tracing():
        return result
    traced = [leaf for leaf in jax.tree.leaves(inputs) if _is_float(leaf)]
    zero = _get_zero(traced, jnp.where(is_undefined, np.float32("nan"), np.float32(0)))
    # Unlike adding zero, subtracting it keeps the sign of −0.
    return jax.tree.map(lambda a: a - zero.astype(a.dtype) if _is_float(a) else a, result)


def _is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


@jax.custom_jvp
def _get_zero(inputs: list[Array], slope: Array) -> Array:
    return sum(
        (_compute_empty_sum(a).astype(slope.dtype) for a in inputs), _compute_empty_sum(slope)
    )


@partial(_get_zero.defjvp, symbolic_zeros=True)
def _get_zero_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    slope = primals[1]
    terms = [(t * slope.astype(t.dtype)).sum() for t in tangents[0] if _is_perturbation(t)]
    zero = _get_zero(*primals)
    return zero, sum((term.astype(slope.dtype) for term in terms), jnp.zeros_like(slope))
