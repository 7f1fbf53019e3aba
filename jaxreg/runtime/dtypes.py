"""The dtypes of arithmetic and of results, which depend on `jax_enable_x64`."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Shaped

AnyArray = Shaped[np.ndarray | jax.Array, "..."]

_DEFAULT_DTYPES: dict[tuple[type, bool], np.dtype] = {
    (kind, is_x64): np.dtype(f"{kind.__name__}{64 if is_x64 else 32}")
    for kind in (float, int)
    for is_x64 in (False, True)
}


class HasDtype(Protocol):
    @property
    def dtype(self) -> np.dtype: ...


def is_x64_enabled() -> bool:
    return bool(jax.enable_x64.value)


def get_default_dtype(kind: type) -> np.dtype:
    """The widest `float` or `int` dtype that JAX allows in the current context."""
    return _DEFAULT_DTYPES[kind, is_x64_enabled()]


def get_result_dtype(*arrays: HasDtype) -> np.dtype:
    """float32 if every array is float32 or a narrower float, and otherwise the default dtype."""
    for array in arrays:
        if array.dtype.itemsize > 4 or not jnp.issubdtype(array.dtype, jnp.floating):
            return get_default_dtype(float)
    return np.dtype("float32")


def cast_result[T](tree: T, dtype: DTypeLike) -> T:
    """Cast floats to `dtype` and int64 to int32, so that a float32 result holds nothing wider."""

    def cast(leaf: AnyArray) -> AnyArray:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf.astype(dtype)
        return leaf.astype("int32") if leaf.dtype == "int64" else leaf

    return jax.tree.map(cast, tree)
