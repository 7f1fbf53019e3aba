"""Columns from any library as pandas columns, with integers exact and categories in order."""

from collections.abc import Iterable
from decimal import Decimal

import narwhals
import numpy as np
import pandas as pd
import pyarrow as pa


def convert_column(values: object) -> pd.Series:
    """`values` is a pandas, Polars, Arrow or narwhals column, an array or a sequence."""
    if isinstance(values, pd.Series):
        if isinstance(values.dtype, pd.ArrowDtype):
            return _convert_arrow(pa.array(values)).set_axis(values.index)
        return _convert_objects(values) if values.dtype == object else values
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _convert_arrow(values)
    series = narwhals.from_native(values, series_only=True, pass_through=True)
    if isinstance(series, narwhals.Series):
        # Polars categories, unlike its enums, have no order.
        if series.implementation.is_polars() and series.dtype == narwhals.Categorical:
            series = series.cast(narwhals.String)
        if series.dtype in (narwhals.Int128, narwhals.UInt128):  # which Arrow lacks
            return convert_column(series.to_list())
        is_arrow = series.implementation.is_pyarrow()
        return _convert_arrow(series.to_native() if is_arrow else series.to_arrow())
    if isinstance(values, list | tuple):  # pandas would read integers and None as floats
        column = _convert_objects(pd.Series(values, dtype=object))
        return column if pd.api.types.infer_dtype(column) == "integer" else column.infer_objects()
    if hasattr(values, "__array__") and not hasattr(values, "isna"):
        values = np.asanyarray(values)
    return convert_column(pd.Series(values))


def _convert_arrow(array: pa.Array | pa.ChunkedArray) -> pd.Series:
    if array.null_count and pa.types.is_integer(array.type):
        dtype = pd.UInt64Dtype() if array.type == pa.uint64() else pd.Int64Dtype()
        return array.to_pandas(types_mapper=lambda _: dtype)
    return convert_column(array.to_pandas(date_as_object=False))


def _convert_objects(column: pd.Series) -> pd.Series:
    kind = pd.api.types.infer_dtype(column)
    if kind == "boolean":
        return column.astype("boolean")
    if kind in ("integer", "integer-na") or (kind == "decimal" and _are_integral(column.dropna())):
        return _convert_integers(column)
    if kind in ("floating", "mixed-integer-float", "decimal", "empty"):
        return pd.Series(column.to_numpy(float, na_value=np.nan), column.index)
    return column


def _are_integral(decimals: Iterable[Decimal]) -> bool:
    return all(value.is_finite() and value == int(value) for value in decimals)


def _convert_integers(column: pd.Series) -> pd.Series:
    """As int64 where they fit, and otherwise as Python integers."""
    is_missing = column.isna().to_numpy()
    integers = np.where(is_missing, 0, column.to_numpy())
    try:
        values = pd.arrays.IntegerArray(integers.astype("int64"), is_missing)
    except OverflowError:
        values = np.where(is_missing, None, np.frompyfunc(int, 1, 1)(integers))
        return pd.Series(values, column.index, object)
    return pd.Series(values, column.index)
