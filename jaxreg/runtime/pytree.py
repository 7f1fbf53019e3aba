"""Frozen dataclasses that are pytrees."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax


def static(*, default: object = dataclasses.MISSING) -> Any:
    """A field that belongs to a pytree's structure rather than to its leaves."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
class Pytree:
    """Subclasses are frozen dataclasses that JAX can pass through transformations."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
        jax.tree_util.register_dataclass(cls)

    def replace(self, **changes: object) -> Self:
        """As `dataclasses.replace`, which would take a tenth of a small prediction's time."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}.")
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def __repr__(self) -> str:
        fields = (f"{k}={v!r}" for k, v in vars(self).items() if not k.startswith("_"))
        return f"{type(self).__name__}({', '.join(fields)})"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static[T]:
    """A hashable argument of a compiled function, which compiles once for each value."""

    value: T
