"""Closure conversion of the caller's functions.

`jit` caches by a function's identity, so it would reuse the values that a function read at its
first call, and compile again for an equal new lambda. Here a function is traced at every call. Its
jaxpr becomes a static argument that compares by structure, and the values that it read become
traced arguments, which `grad` and `vmap` can act on.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime.control_flow import jit_highest_precision, pin_numerics
from jaxreg.runtime.pytree import Pytree, static
from jaxreg.runtime.xla_compat import Jaxpr, Literal, Var, dce_jaxpr

# The parameters of these primitives hold derivative or batching rules, as new closures.
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")

_FINGERPRINTS: WeakKeyDictionary[Jaxpr, Hashable] = WeakKeyDictionary()


@dataclass(frozen=True)
class Fingerprinted[T]:
    """A static value that equals any other with the same fingerprint."""

    value: T = field(compare=False)
    fingerprint: Hashable
    _hash: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash(self.fingerprint))

    def __hash__(self) -> int:
        return self._hash


class Closure(Pytree):
    """A function for arguments of fixed types, with the values that it read as leaves."""

    jaxpr: Fingerprinted[Jaxpr] = static()
    output_structure: Any = static()
    constants: list[Any]

    def __call__(self, *args: object) -> Any:
        outputs = jax.core.eval_jaxpr(self.jaxpr.value, [], *self.constants, *jax.tree.leaves(args))
        return self.output_structure.unflatten(outputs)

    def list_inputs(self) -> list[Any]:
        """The variables of the constants, and then of the arguments."""
        return self.jaxpr.value.invars

    def find_used_arguments(self) -> list[bool]:
        """For each leaf of the arguments, whether any output depends on it."""
        jaxpr = self.jaxpr.value
        return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][len(self.constants) :]

    def get_value_fingerprint(self) -> Hashable:
        """Equal for two closures only if their structures and their constants are."""
        return self.jaxpr, *map(_fingerprint_array, self.constants)


def convert_closure(function: Callable[..., Any], *args: object, derivatives: int = 0) -> Closure:
    """Trace `function` at the shapes and types of `args`.

    `derivatives` is the order to which the function's one scalar output will be differentiated.
    Custom derivative rules up to that order are traced too, since they also can read new values.
    """
    with pin_numerics():
        # The new lambda keeps make_jaxpr from returning a cached trace.
        traced, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
    jaxpr, constants = _hoist_constants(traced)
    fingerprint = _fingerprint_jaxpr(jaxpr)
    if derivatives and any(eqn.primitive.name in CUSTOM_RULES for eqn in jaxpr.eqns):

        def sum_gradient(*values: Any) -> Any:
            return sum(jax.grad(lambda a: function(*a))(values))

        gradient = convert_closure(sum_gradient, *args, derivatives=derivatives - 1)
        fingerprint = fingerprint, gradient.get_value_fingerprint()
    return Closure(
        jaxpr=Fingerprinted(jaxpr, fingerprint),
        output_structure=jax.tree.structure(shapes),
        constants=constants,
    )


def call_retraced[T](function: Callable[..., T], *args: object) -> T:
    """`function(*args)` as a compiled program, with the values that `function` reads now."""
    return call_closure(convert_closure(function, *args), jax.tree.leaves(args))


@jit_highest_precision
def call_closure(closure: Closure, leaves: list[object]) -> Any:
    return closure(leaves)


def _hoist_constants(traced: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr whose first inputs are the constants and top-level float literals; their values."""
    variables, constants = list(traced.constvars), list(traced.consts)

    def hoist_literal(atom: Any) -> Any:
        aval = atom.aval
        if not isinstance(atom, Literal) or not jnp.issubdtype(aval.dtype, jnp.floating):
            return atom
        variables.append(Var(aval))
        constants.append(np.asarray(atom.val, aval.dtype))
        return variables[-1]

    eqns = [eqn.replace(invars=list(map(hoist_literal, eqn.invars))) for eqn in traced.eqns]
    debug_info = traced.debug_info.with_unknown_names()
    inputs = [*variables, *traced.invars]
    return Jaxpr([], inputs, traced.outvars, eqns, traced.effects, debug_info), constants


def _fingerprint_jaxpr(jaxpr: Jaxpr) -> Hashable:
    if jaxpr in _FINGERPRINTS:
        return _FINGERPRINTS[jaxpr]
    numbers: dict[Var, int] = {}

    def describe(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            _fingerprint_array(atom.val)
            if isinstance(atom, Literal)
            else (numbers.setdefault(atom, len(numbers)), atom.aval)
            for atom in atoms
        )

    parts = [tuple(map(_fingerprint_array, jaxpr.consts)), describe(jaxpr.all_invars)]
    for eqn in jaxpr.eqns:
        has_rules = eqn.primitive.name in CUSTOM_RULES
        parameters = tuple(
            (name, _fingerprint_parameter(value))
            for name, value in eqn.params.items()
            if not has_rules or isinstance(value, Jaxpr | int)
        )
        parts.append((eqn.primitive, parameters, describe(eqn.invars), describe(eqn.outvars)))
    _FINGERPRINTS[jaxpr] = Fingerprinted(None, (*parts, describe(jaxpr.outvars)))
    return _FINGERPRINTS[jaxpr]


def _fingerprint_parameter(value: object) -> Hashable:
    if isinstance(value, Jaxpr):
        return _fingerprint_jaxpr(value)
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint_parameter, value))
    return value if isinstance(value, Hashable) else object()


def _fingerprint_array(value: object) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        return object()  # equal to nothing else
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, blake2b(array.tobytes(), digest_size=16).digest()
