"""Conversion of the caller's values to real arrays that JAX will not change."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg.runtime.dtypes import AnyArray, get_default_dtype, is_x64_enabled
from jaxreg.runtime.tracing import is_tracing

# Whatever NumPy can convert: an array, a nested sequence, or a pandas, Polars or Arrow object.
type ArrayInput = Any


def as_real_array(values: ArrayInput, name: str) -> AnyArray:
    """`values` as a real array of a type that JAX will not change."""
    if type(values) is np.ndarray and values.dtype == get_default_dtype(float):
        return values
    if not isinstance(values, jax.Array):
        if is_tracing() and any(isinstance(x, jax.Array) for x in jax.tree.leaves(values)):
            values = jnp.asarray(values)
        else:
            values = _convert_to_numpy(values, name)
    if jnp.issubdtype(values.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, not {values.dtype}.")
    if is_x64_enabled() or values.dtype.itemsize < 8 or isinstance(values, jax.core.Tracer):
        return values
    return _narrow_to_32_bits(np.asarray(values), name)


def _convert_to_numpy(values: ArrayInput, name: str) -> np.ndarray:
    if np.ma.isMaskedArray(values):
        values = values.astype(np.result_type(values.dtype, np.float32)).filled(np.nan)
    if hasattr(values, "toarray"):
        raise TypeError(f"{name} is sparse; pass {name}.toarray().")
    _check_no_dates(values, name)
    try:
        array = np.asarray(values)
        if array.dtype == object and hasattr(values, "isna"):  # pandas' NA is not a float
            array = np.where(np.asarray(values.isna()), np.nan, array)
        if array.dtype == object or array.dtype == np.longdouble:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind in "USMm":
        raise TypeError(f"{name} must hold numbers, not {array.dtype}; convert it first.")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _check_no_dates(values: ArrayInput, name: str) -> None:
    """Polars and Arrow convert the dates of a table to day numbers without saying so."""
    if not (hasattr(values, "schema") or type(values).__module__.startswith(("polars", "pyarrow"))):
        return
    import narwhals  # here, since Python 3.12 has no lazy imports and arrays do not need it

    columns = narwhals.from_native(values, allow_series=True, pass_through=True)
    schema = {name: columns.dtype} if isinstance(columns, narwhals.Series) else {}
    if isinstance(columns, narwhals.DataFrame):
        schema = dict(columns.schema)
    for column, dtype in schema.items():
        if dtype.is_temporal():
            raise TypeError(
                f"{name} must hold numbers, but {column!r} is {dtype}; convert it first."
            )


def _narrow_to_32_bits(values: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = values.astype(np.float32)
        if np.array_equal(narrowed.astype(values.dtype), values, equal_nan=True):
            return narrowed if values.dtype.kind == "f" else _narrow_integers(values, narrowed)
    raise ValueError(
        f"{name} holds {values.dtype} values that would change in 32 bits, which is all that JAX "
        "allows inside jit, vmap or grad by default. Either turn on 64 bits with "
        'jax.config.update("jax_enable_x64", True), or cast with .astype("float32").'
    )


def _narrow_integers(values: np.ndarray, as_float: np.ndarray) -> np.ndarray:
    narrowed = values.astype(np.int32)
    return narrowed if np.array_equal(narrowed, values) else as_float
