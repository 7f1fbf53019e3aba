"""The columns of a pandas, Polars or Arrow table, and whether each is numbers or levels."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals
import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float

from jaxreg.formula import dates, levels
from jaxreg.formula.cells import NUMBER_LIKE
from jaxreg.formula.dtypes import convert_column
from jaxreg.formula.names import quote_column_name, resolve_column_names
from jaxreg.formula.numerals import pc
from jaxreg.formula.types import DataFrameLike, Level

UNREAD_COLUMNS = "jaxreg.unread_columns"  # a key of DataFrame.attrs, set by the file reader


def list_column_names(frame: DataFrameLike) -> list[str]:
    if isinstance(frame, Mapping):
        return [str(name) for name in frame]
    if isinstance(frame, pd.DataFrame):
        return [str(name) for name in frame.columns]
    try:
        return _wrap_table(frame).columns
    except TypeError:
        raise TypeError(
            f"A formula needs a pandas, Polars or Arrow table, not {type(frame).__name__}."
        ) from None


def _wrap_table(frame: Any) -> "narwhals.DataFrame[Any]":
    return narwhals.from_native(frame, eager_only=True)


def get_source_names(frame: DataFrameLike) -> list[str]:
    """The names in `frame`, and those that a reader left out of it."""
    unread = frame.attrs.get(UNREAD_COLUMNS, []) if isinstance(frame, pd.DataFrame) else []
    return [*unread, *list_column_names(frame)]


def select_columns(frame: DataFrameLike, names: Iterable[str]) -> pd.DataFrame:
    """The columns that `names` refer to, under those names."""
    frame = frame.to_dict() if isinstance(frame, pd.Series) else frame  # one row
    available = list_column_names(frame)
    resolved = resolve_column_names(names, available)
    for actual in resolved.values():
        if available.count(actual) > 1:
            raise ValueError(f"The table has two columns named {actual!r}; rename one.")
    if isinstance(frame, Mapping):
        frame = _convert_mapping(frame)
    if isinstance(frame, pd.DataFrame):
        index = frame.index
        sources = {name: frame.iloc[:, available.index(a)] for name, a in resolved.items()}
    else:
        table = _wrap_table(frame)
        index = pd.RangeIndex(len(table))
        sources = {name: table.get_column(actual) for name, actual in resolved.items()}
    converted = {name: convert_column(values) for name, values in sources.items()}
    return pd.DataFrame(converted, index=index, copy=False)


def _convert_mapping(mapping: Mapping[str, object]) -> pd.DataFrame:
    """A scalar is a column of one row. pandas objects keep their index, and are aligned by it."""
    converted = {}
    for name, values in mapping.items():
        values = [values] if pd.api.types.is_scalar(values) else values
        has_index = isinstance(values, pd.Series | Mapping)
        converted[str(name)] = values if has_index else convert_column(values).array
    return pd.DataFrame(converted)


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf" or (
        column.dtype == object and pd.api.types.infer_dtype(column) == "integer"
    )


def is_boolean(column: pd.Series) -> bool:
    """Whether it has a boolean dtype, or is text that spells only true and false."""
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return column.dtype.kind == "b"
    return _parse_booleans(column) is not None


def _parse_booleans(column: pd.Series) -> Float[np.ndarray, " n"] | None:
    """0, 1 and NaN, or None if the column has some other value or no values."""
    if None in map(levels.parse_boolean, column.iloc[:16].dropna()):
        return None
    codes, labels = pd.factorize(column)
    if not len(labels) or None in map(levels.parse_boolean, labels):
        return None
    return np.array([*map(levels.parse_boolean, labels), np.nan])[codes]


def describe_row(index: pd.Index, position: int | np.integer) -> str:
    """Name a row by its index label, which for a file is the line number."""
    return f"{'line' if index.name == 'line' else 'row'} {index[int(position)]}"


def convert_to_floats(column: pd.Series, name: str) -> np.ndarray:
    """Return the column as floats, or raise `ValueError` with the first invalid value."""
    if is_numeric(column):
        dtype = "float32" if column.dtype == "float32" else "float64"
        return column.to_numpy(dtype, na_value=np.nan)
    if column.isna().all():
        return np.full(len(column), np.nan)
    if (booleans := _parse_booleans(column)) is not None:
        return booleans
    reject_dates(column, name)
    raise ValueError(
        _describe_non_number(column, name) or f"Column {name!r} holds text; convert it to numbers."
    )


def check_numeric_strings(column: pd.Series, name: str) -> None:
    """Raise if a text column is mostly numbers, which would each become a level."""
    if _is_majority_match(column, NUMBER_LIKE) and (message := _describe_non_number(column, name)):
        raise ValueError(
            f"{message} If its values are categories, write C({quote_column_name(name)})."
        )


def check_level_spellings(labels: list[Level], codes: np.ndarray, column: pd.Series) -> None:
    """Raise if two levels differ only in case, character width, spaces or a final period."""
    first_indices: dict[str, int] = {}
    for i, level in enumerate(labels):
        normalized = " ".join(unicodedata.normalize("NFKC", str(level)).casefold().split()).rstrip(
            "."
        )
        if (j := first_indices.setdefault(normalized, i)) != i:
            first, second = (
                f"{labels[k]!r} at {describe_row(column.index, (codes == k).argmax())}"
                for k in (j, i)
            )
            raise ValueError(
                f"Column {column.name!r} holds {first} and {second}. Spell them alike, or write "
                f"C({quote_column_name(str(column.name))}) if they are different levels."
            )


def _is_majority_match(column: pd.Series, pattern: str) -> bool:
    """Whether at least half of a sample of the text matches. A categorical dtype never does."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    sample = column.iloc[:: len(column) // 2000 | 1].dropna()
    if len(sample) < 1000:
        sample = column.dropna()
        sample = sample.iloc[:: len(sample) // 2000 | 1]
    return len(sample) > 0 and _match_text(sample.astype(str).astype(object), pattern).mean() >= 0.5


def has_dates(column: pd.Series) -> bool:
    return dates.is_temporal(column) or _is_majority_match(column, dates.TEMPORAL_TEXT)


def reject_dates(column: pd.Series, name: str) -> None:
    if has_dates(column):
        quoted = quote_column_name(name)
        raise ValueError(
            f"Column {name!r} holds dates or times. Write days({quoted}) for the days since 1970, "
            f"or C({quoted}) for a level for each value."
        )


def reject_compound_values(column: pd.Series, name: str) -> None:
    for value in column.iloc[:16]:
        if isinstance(value, complex | list | dict | np.ndarray):
            raise ValueError(
                f"Column {name!r} holds {value!r}, which is neither a real number nor a label."
            )


def convert_dates(column: pd.Series) -> Float[np.ndarray, " n"]:
    """As `dates.convert_to_days`, or durations as text if there is no date. Other values raise."""
    days = dates.convert_to_days(column)
    if np.isnan(days).all():
        days = dates.parse_durations(column)
    if (is_invalid := np.isnan(days) & column.notna().to_numpy()).any():
        index = is_invalid.argmax()
        source = "days got" if column.name is None else f"Column {column.name!r} holds"
        raise ValueError(
            f"{source} {levels.convert_level(column.iloc[index])!r} at "
            f"{describe_row(column.index, index)}, which is not a date of the form YYYY-MM-DD, or "
            "a duration of the form HH:MM:SS in a column without dates."
        )
    return days


def _describe_non_number(column: pd.Series, name: str) -> str | None:
    """Return an error message for the first value that is not a number, if there is one."""
    text = column.astype(object).where(column.notna(), "0").astype(str).astype(object)
    is_invalid = pd.to_numeric(text, errors="coerce").isna().to_numpy()
    if not is_invalid.any():
        return None
    is_word = is_invalid & ~_match_text(text, NUMBER_LIKE)
    index = (is_word if is_word.any() else is_invalid).argmax()
    remedy = "Correct it, or leave the cell empty."
    if not is_word.any():
        remedy = "Remove any units and separators, and convert the column to numbers."
    row = describe_row(column.index, index)
    return f"Column {name!r} holds {text.iloc[index]!r} at {row}, which is not a number. {remedy}"


def _match_text(text: pd.Series, pattern: str) -> Bool[np.ndarray, " n"]:
    """`pattern` is in Arrow's syntax, as the file readers' patterns are."""
    return np.asarray(pc.match_substring_regex(pa.array(text, pa.string()), pattern))
