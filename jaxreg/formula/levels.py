"""The levels of a categorical column, and how values of any dtype are matched to them."""

import datetime
import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxreg.formula.dates import ISO_DATE
from jaxreg.formula.types import Level

# Sentinels in place of a level's index.
MISSING = -1
UNSEEN = -2
AMBIGUOUS = -3
BOOLEAN_TEXT = {"false": False, "true": True}
INTEGER_TEXT = re.compile(r"([+-]?\d{1,100})(?:\.0*)?", re.ASCII)
FLOAT_TEXT = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def factorize_labels(column: pd.Series) -> tuple[Int[np.ndarray, " n"], pd.Index]:
    """As `pd.factorize`. Canonically equivalent Unicode merges into its most frequent spelling."""
    codes, labels = pd.factorize(column)
    if labels.dtype.kind != "O" or labels.astype(str).str.isascii().all():
        return codes, labels
    keys = [unicodedata.normalize("NFC", v) if isinstance(v, str) else v for v in labels.tolist()]
    merged_codes, merged_keys = pd.factorize(pd.Series(keys, dtype=object))
    if len(merged_keys) == len(labels):
        return codes, labels
    frequencies = pd.Series(np.bincount(codes[codes >= 0]))
    representatives = frequencies.groupby(merged_codes).idxmax().to_numpy()
    return np.append(merged_codes, MISSING)[codes], labels[representatives]


def convert_level(value: object) -> Level:
    """A bool, number or string. 2007.0 is 2007, since a column with NaN holds it as a float."""
    value = value.item() if isinstance(value, np.number | np.bool) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return value if isinstance(value, int | float) else str(value)


def parse_boolean(value: object) -> bool | None:
    if isinstance(value, str):
        return BOOLEAN_TEXT.get(value.lower())
    return bool(value) if isinstance(value, bool | np.bool) else None


def parse_number(value: Level) -> Level:
    if not isinstance(value, str):
        return value
    if match := INTEGER_TEXT.fullmatch(value):
        return int(match[1])
    return convert_level(float(value)) if FLOAT_TEXT.fullmatch(value) else parse_boolean(value)


def infer_levels(values: Sequence[Any], is_untyped_text: bool) -> list[Level]:
    """The distinct `values`, in order.

    Boolean text becomes booleans. Text from a file has no type, so if it is all numbers it is
    ordered as numbers, and becomes numbers unless that would lose a spelling such as 0117.
    """
    if None not in (booleans := set(map(parse_boolean, values))):
        return [*sorted(map(bool, booleans))]
    if is_untyped_text and None not in (numbers := list(map(parse_number, values))):
        pairs = sorted(zip(numbers, map(str, values), strict=True))
        is_lossless = len(set(numbers)) == len(values) and all(
            text in (str(number), f"{number}.0") for number, text in pairs
        )
        return [number if is_lossless else text for number, text in pairs]
    ordered = sorted(
        values, key=lambda v: (True, _get_nfc(v)) if isinstance(v, str) else (False, v)
    )
    return list({str(value): value for value in ordered}.values())


def match_levels(values: Sequence[Level], levels: Sequence[Level]) -> Int[np.ndarray, " m"]:
    """The index in `levels` of each value, or UNSEEN, or AMBIGUOUS if several levels fit.

    Text matches text up to Unicode normal form, and never by numeric value: "0117" is not "117".
    A number matches any spelling of itself, and booleans match 0 and 1.
    """
    text_levels = [level if isinstance(level, str) else None for level in levels]
    typed_levels = [None if isinstance(level, str) else level for level in levels]
    # Each rule is: whether it is for text values, the levels it considers, and the key to compare.
    rules: list[tuple[bool, Sequence[Level], Callable[..., Hashable]]] = [
        (False, levels, parse_number),
        (True, levels, str),
        (True, text_levels, _get_nfc),
        (True, typed_levels, parse_number),
        (True, text_levels, parse_boolean),
        (True, text_levels, _parse_instant),
        (True, text_levels, lambda text: unicodedata.normalize("NFKC", text)),
    ]
    indices = np.full(len(values), UNSEEN)
    for is_for_text, candidates, get_key in rules:
        unmatched = np.flatnonzero(indices == UNSEEN).tolist()
        pending = [i for i in unmatched if isinstance(values[i], str) == is_for_text]
        if not pending:
            continue
        lookup: dict[Hashable, int] = {}
        for index, level in enumerate(candidates):
            if level is not None and (key := get_key(level)) is not None:
                lookup[key] = AMBIGUOUS if key in lookup else index
        indices[pending] = [lookup.get(get_key(values[i]), UNSEEN) for i in pending]
    return indices


def _get_nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _parse_instant(text: str) -> datetime.datetime | None:
    try:
        return datetime.datetime.fromisoformat(text) if re.fullmatch(ISO_DATE, text) else None
    except ValueError:
        return None
