"""Locating the header row below any titles and notes."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxreg.formula.names import resolve_column_name

MAX_HEADER_ROW = 200
NUMERIC_CELL = re.compile(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")


class Header(NamedTuple):
    row_index: int
    names: list[str]
    match_count: int  # the number of expected names among `names`


def find_header(rows: Sequence[Sequence[str]], expected_names: Collection[str]) -> Header:
    """Return the first row that has the most expected names and is not a title.

    If no row has any, return the widest row, so that an error can list its names.
    """
    stripped_rows = [
        [cell.removeprefix("\ufeff").strip() for cell in row] for row in rows[:MAX_HEADER_ROW]
    ]
    headers = []
    for index, row in enumerate(stripped_rows):
        headers.append(Header(index, row, len(_match_names(row, expected_names))))
        if expected_names and index == 0 and headers[0].match_count == len(expected_names) > 2:
            return headers[0]
    match_count = max((header.match_count for header in headers), default=0)
    if not match_count:
        return max(headers, key=lambda h: len(h.names) * any(h.names), default=Header(0, [], 0))
    best, *candidates = (header for header in headers if header.match_count == match_count)
    for candidate in candidates:
        rows_between = stripped_rows[best.row_index + 1 : candidate.row_index]
        indices = [best.names.index(name) for name in _match_names(best.names, expected_names)]
        if any(
            NUMERIC_CELL.fullmatch(row[j]) for row in rows_between for j in indices if j < len(row)
        ):
            break  # `best` has data below it
        width = _count_names(best)
        has_numbers = any(map(NUMERIC_CELL.fullmatch, candidate.names))
        if _count_names(candidate) > width and (width == 1 or not has_numbers):
            best = candidate
    return best


def _match_names(names: Sequence[str], expected_names: Collection[str]) -> list[str]:
    distinct_names = list(dict.fromkeys(names))
    matches = (resolve_column_name(name, distinct_names) for name in expected_names)
    return [match for match in matches if match is not None]


def _count_names(header: Header) -> int:
    return sum(map(bool, header.names))
