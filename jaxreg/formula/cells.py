"""Parsing a column of text cells into numbers or labels, with one type for the whole file."""

import enum
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxreg.formula.dates import TEMPORAL_TEXT
from jaxreg.formula.numerals import NumberFormat, cast_to_floats, pc

DEFAULT_NA_VALUES = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>")
# In any letter case, these are missing among numbers; among words they are labels.
NUMERIC_NA_VALUES = ("na", "n/a", "n.a.", "nan", "null", "#n/a", "-", "--", "–", "—", ".", "?")  # noqa: RUF001
NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
SPREADSHEET_ERROR = r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!)"
CURRENCY = r"([A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|Rs\.?|kr\.?)"
# Without a space, other suffixes usually belong to labels, such as 2A and 1st.
ATTACHED_UNIT = r"([kcmµμ]?(g|m|l|s)|[kM]|bn|mL|lbs?|oz|ft|min|h|[kMGT][BW]h?|m[2²3³]|[円元])"
# A number with a unit, a currency or an unknown format, or a formula that failed to give one.
NUMBER_LIKE = (
    rf"^[\s(+\-−<>~]*({CURRENCY}[\s\pZ\-]*)?[.,]?\p{{Nd}}[\p{{Nd}}\s\pZ.,'’]*([eE][+-]?\d+)?"  # noqa: RUF001
    rf"({CURRENCY}|{ATTACHED_UNIT}|°[CF]?|[\s\pZ][\pL°][\pL/²³23.]*)?[\s\pZ%)*\-]*$"
    rf"|^{SPREADSHEET_ERROR}$"
)


class Role(enum.Enum):
    VALUE = enum.auto()  # floats, or text if most cells are words
    LABEL = enum.auto()  # text; if all are numbers, with a decimal point and their own digits
    TEXT = enum.auto()


class InvalidCell(NamedTuple):
    text: str
    line_number: int


class ColumnParser:
    """Parses the batches of one column, and accumulates what `raise_if_invalid` needs."""

    def __init__(
        self,
        name: str,
        role: Role,
        number_format: NumberFormat,
        na_values: Sequence[str] | None,
        known_levels: Collection[str] = (),
    ) -> None:
        """`known_levels` are a model's levels, which the default markers must not hide."""
        self.name = name
        self.role = role
        self.number_format = number_format
        self.is_numeric = role is not Role.TEXT  # until a cell proves otherwise
        if na_values is None:
            markers = [marker for marker in DEFAULT_NA_VALUES if marker not in known_levels]
            self._numeric_markers = [*NUMERIC_NA_VALUES, *["none"] * (role is Role.VALUE)]
        else:
            markers = list(na_values)
            self._numeric_markers = []
        self._markers = pa.array(["", *markers])
        self._sentinels = parse_sentinels(na_values or ())
        self._number_count = 0
        self._word_count = 0
        self._first_word: InvalidCell | None = None
        self._first_malformed_number: InvalidCell | None = None
        self._first_spreadsheet_error: InvalidCell | None = None
        self.decimal_marks: Counter[str] = Counter()  # proven by the cells of a text column

    @property
    def is_malformed(self) -> bool:
        """Whether the cells so far are text, though at least half resemble numbers."""
        is_text = self.role is Role.VALUE and not self.is_numeric
        return is_text and self._number_count >= self._word_count

    def parse(
        self, cells: pa.Array, numeric_mask: pa.Array | None, line_numbers: np.ndarray
    ) -> pa.Array:
        """Return `cells` as floats or text. `is_numeric` is false from the first other cell on."""
        text = mask_values(pc.utf8_trim_whitespace(cells), self._markers)
        if self.is_numeric:
            if (values := self._parse_numbers(text, numeric_mask)) is not None:
                return values
            self.is_numeric = False
        self._inspect_text(text, numeric_mask, line_numbers)
        return _normalize_unicode(text)

    def raise_if_invalid(self, row_noun: str) -> None:
        """Call this after the last batch. `row_noun` is "line" or "row"."""
        quoted_name = self.name if self.name.isidentifier() else f"`{self.name}`"
        if self.is_malformed:
            cell = self._first_word or self._first_spreadsheet_error or self._first_malformed_number
            remedy = (
                "Remove any units, or say how numbers are written with --decimal and --thousands."
                if cell is self._first_malformed_number
                else "Correct it, or name it as a missing value with --na-values."
            )
            problem = f"not a number. {remedy} If its values are categories, write C({quoted_name})"
        else:
            cell = self._first_spreadsheet_error
            problem = "a spreadsheet error. Correct it, or name it with --na-values"
        if cell:
            raise ValueError(
                f"Column {self.name!r} holds {cell.text!r} at {row_noun} {cell.line_number}, "
                f"which is {problem}."
            )

    def _normalize_numbers(self, text: pa.Array, numeric_mask: pa.Array | None) -> pa.Array:
        normalized = self.number_format.normalize(text)
        if numeric_mask is not None:
            normalized = pc.if_else(numeric_mask, text, normalized)
        markers = pa.array(self._numeric_markers, pa.string())
        return pc.if_else(pc.is_in(pc.utf8_lower(text), markers), None, normalized)

    def _parse_numbers(self, text: pa.Array, numeric_mask: pa.Array | None) -> pa.Array | None:
        numbers = cast_to_floats(text) if self.number_format == (".", None) else None
        if numbers is None:
            # The first cells spare a column of words the cost of normalization.
            head_mask = None if numeric_mask is None else numeric_mask[:64]
            if cast_to_floats(self._normalize_numbers(text[:64], head_mask)) is None:
                return None
            text = self._normalize_numbers(text, numeric_mask)
            if (numbers := cast_to_floats(text)) is None:
                return None
        self._number_count += len(numbers) - numbers.null_count
        numbers = mask_values(numbers, self._sentinels)
        return numbers if self.role is Role.VALUE else pc.if_else(numbers.is_valid(), text, None)

    def _inspect_text(
        self, text: pa.Array, numeric_mask: pa.Array | None, line_numbers: np.ndarray
    ) -> None:
        if numeric_mask is not None:
            self._number_count += len(text.filter(numeric_mask).drop_null())
            text = pc.if_else(numeric_mask, None, text)

        def find_first(candidates: pa.Array) -> InvalidCell | None:
            if not len(candidates):
                return None
            row = pc.index(text, candidates[0]).as_py()
            return InvalidCell(candidates[0].as_py(), int(line_numbers[row]))

        if b"#" in get_text_bytes(text):
            errors = text.filter(pc.match_substring_regex(text, f"^{SPREADSHEET_ERROR}$"))
            self._first_spreadsheet_error = self._first_spreadsheet_error or find_first(errors)
        if self.role is not Role.VALUE:
            return
        distinct, counts = text.drop_null().value_counts().flatten()  # in order of appearance
        is_number = pc.match_substring_regex(self._normalize_numbers(distinct, None), NUMBER)
        is_number_like = pc.or_(is_number, pc.match_substring_regex(distinct, NUMBER_LIKE))
        if is_number_like.true_count:  # a date such as 31.01.2020 resembles a number
            is_date = pc.match_substring_regex(distinct, TEMPORAL_TEXT)
            is_number_like = pc.and_not(is_number_like, is_date)
        is_word = pc.invert(is_number_like)  # null for a missing marker, which `filter` drops
        self._number_count += pc.sum(counts.filter(is_number_like), min_count=0).as_py()
        self._word_count += pc.sum(counts.filter(is_word), min_count=0).as_py()
        malformed = distinct.filter(pc.and_not(is_number_like, is_number))
        self._first_word = self._first_word or find_first(distinct.filter(is_word))
        self._first_malformed_number = self._first_malformed_number or find_first(malformed)
        self.decimal_marks += self.number_format.count_decimal_marks(malformed)


def parse_sentinels(na_values: Sequence[str]) -> pa.Array:
    """Return the markers that are numbers, such as -999. They match by value, so also -999.0."""
    markers = pa.array(na_values, pa.string())
    return markers.filter(pc.match_substring_regex(markers, NUMBER)).cast(pa.float64())


def mask_values(column: pa.Array, missing_values: pa.Array) -> pa.Array:
    if not len(missing_values):
        return column
    is_missing = pc.is_in(column, missing_values)
    return pc.if_else(is_missing, None, column) if is_missing.true_count else column


def mask_typed_column(column: pa.Array, na_values: Sequence[str]) -> pa.Array:
    """Apply explicit markers to a column that its file has already typed."""
    is_dictionary = pa.types.is_dictionary(column.type)
    values = column.dictionary_decode() if is_dictionary else column
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        sentinels = parse_sentinels(na_values)
        if pa.types.is_floating(values.type):
            sentinels = sentinels.cast(values.type).cast(pa.float64())
        is_missing = pc.is_in(values.cast(pa.float64(), safe=False), sentinels)
    elif values.type in (pa.string(), pa.large_string(), pa.string_view()):
        is_missing = pc.is_in(values.cast(pa.large_string()), pa.array(na_values, pa.string()))
    else:
        return column
    return column.take(pc.if_else(is_missing, None, np.arange(len(column))))


def get_text_bytes(text: pa.Array) -> bytes:
    """Return the concatenated cells, in which one search replaces a search of each cell."""
    data = text.buffers()[2]
    return b"" if data is None else data.to_pybytes()


def _normalize_unicode(text: pa.Array) -> pa.Array:
    if get_text_bytes(text).isascii():
        return text
    encoded = text.dictionary_encode()
    labels = [unicodedata.normalize("NFC", label) for label in encoded.dictionary.to_pylist()]
    return pa.array(labels, pa.string()).take(encoded.indices)
