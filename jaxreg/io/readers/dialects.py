"""The delimiter and header of a text file, inferred from its first lines."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from jaxreg.io.readers.headers import NUMERIC_CELL, Header, find_header

DELIMITERS = (";", "\t", ",", "|")
WHITESPACE = " "  # any run of spaces and tabs
COMMENT_PREFIX = re.compile(r"\s*#+(\s+|$)")
ALIGNED_COMMENT = re.compile(r'^#(?!N/A ).*| +#+( [^"]*)?$')


class Dialect(NamedTuple):
    delimiter: str
    header: Header
    header_end_line: int
    column_names: list[str]  # one for each cell of a record
    is_padded: bool  # whether a space follows each delimiter


def split_lines(lines: Iterable[str], delimiter: str) -> Any:
    """Return a `csv.reader`. With `WHITESPACE` it omits comments, and keeps their lines."""
    if delimiter == WHITESPACE:
        lines = (line.replace("\t", " ").strip() for line in lines)
        lines = (ALIGNED_COMMENT.sub("", line) if "#" in line else line for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def infer_dialect(lines: list[str], expected_names: Collection[str]) -> Dialect:
    """Return the first dialect whose header has the most expected names."""
    candidates = []
    for variant in _list_comment_variants(lines):
        dialects = [_apply_delimiter(variant, d, expected_names) for d in DELIMITERS]
        candidates.append(max(dialects, key=lambda d: (d.header.match_count, len(d.header.names))))
        candidates.append(_apply_delimiter(variant, WHITESPACE, expected_names))
    return max(candidates, key=lambda dialect: dialect.header.match_count)


def _list_comment_variants(lines: list[str]) -> Iterator[list[str]]:
    """A line that starts with # is a comment, or a header such as "# of rooms,y" or "# x y"."""
    yield ["\n" if COMMENT_PREFIX.match(line) else line for line in lines]
    preamble = list(takewhile(lambda line: line.lstrip()[:1] in ("", "#"), lines))
    if any(map(COMMENT_PREFIX.match, lines)):
        yield lines
    if comment_indices := [i for i, line in enumerate(preamble) if line.strip("# \t\r\n-=")]:
        index = comment_indices[-1]
        yield ["\n"] * index + [lines[index].lstrip("# \t"), *lines[index + 1 :]]


def _apply_delimiter(lines: list[str], delimiter: str, expected_names: Collection[str]) -> Dialect:
    reader = split_lines(lines, delimiter)
    rows = []
    end_lines = []
    for row in reader:
        rows.append(row)
        end_lines.append(reader.line_num)
    header = find_header(_clear_titles(rows) if delimiter == WHITESPACE else rows, expected_names)
    end_line = end_lines[header.row_index] if rows else 0
    records = [row for row in rows[header.row_index + 1 :] if any(row)]
    names = header.names
    if records and all(len(record) == len(names) + 1 for record in records):
        if not any(record[-1].strip() for record in records):  # a trailing delimiter
            names = [*names, ""]
        elif _has_row_names(records, lines[end_line:], delimiter):
            names = ["", *names]
    header_line = lines[end_line - 1] if rows else ""
    is_padded = 0 < header_line.count(delimiter) == header_line.count(f"{delimiter} ")
    return Dialect(delimiter, header, end_line, names, is_padded)


def _clear_titles(rows: list[list[str]]) -> list[list[str]]:
    """A title splits into words too, so a header must be about as wide as the next row."""
    cleared_rows: list[list[str]] = []
    next_width = None
    for row in reversed(rows):
        is_header_width = next_width is None or next_width - len(row) in (0, 1)
        cleared_rows.append(row if is_header_width else [])
        next_width = len(row) or next_width
    return cleared_rows[::-1]


def _has_row_names(records: list[list[str]], lines: Sequence[str], delimiter: str) -> bool:
    """Whether the first cells are R's row names, and not the start of a number split at a comma."""
    row_names = [record[0] for record in records]
    if len(set(row_names)) < len(row_names):
        return False
    is_quoted = all(line.startswith('"') for line in lines if line.strip())
    if is_quoted or not any(map(NUMERIC_CELL.fullmatch, row_names)):
        return True
    sequences = ([str(i + start) for i in range(len(records))] for start in (0, 1))
    return delimiter != "," and row_names in sequences
