"""CSV, TSV and space-aligned text."""

import csv
import io
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jaxreg.formula.cells import get_text_bytes
from jaxreg.formula.numerals import pc
from jaxreg.io.readers.base import BATCH_ROWS, RawBatch, RawTable, ReadOptions
from jaxreg.io.readers.dialects import (
    COMMENT_PREFIX,
    WHITESPACE,
    Dialect,
    infer_dialect,
    split_lines,
)
from jaxreg.io.readers.headers import MAX_HEADER_ROW

HEAD_CHARACTERS = 2**20  # in which to search for the header
BLOCK_BYTES = 2**23


def open_delimited(path: Path, options: ReadOptions, expected_names: Collection[str]) -> RawTable:
    encoding = options.encoding
    with _translate_errors(encoding):
        with path.open(encoding=encoding, newline="") as file:
            head = file.read(HEAD_CHARACTERS).removeprefix("\ufeff")
        if "\0" in head:
            raise ValueError(
                f"The file has NUL bytes, so it is not {encoding} text or a supported format. If "
                "it is text, name its encoding with --encoding, such as utf-16."
            )
        lines = io.StringIO(head, newline="").readlines()
        if len(lines) > 1 and len(head) >= HEAD_CHARACTERS - 1:
            lines.pop()  # it is probably incomplete
        dialect = infer_dialect(lines[:MAX_HEADER_ROW], expected_names)
    if not any(dialect.column_names):
        raise ValueError("The file has no header row.")
    column_count = len(dialect.column_names)

    def read_batches(_: Sequence[int]) -> Iterator[RawBatch]:
        read = _read_aligned if dialect.delimiter == WHITESPACE else _read_separated
        with _translate_errors(encoding):
            yield from read(path, encoding, dialect)

    def find_empty_lines() -> list[int]:
        if column_count == 1:  # an empty line is then a record with one empty cell
            return []
        with path.open(encoding=encoding) as file:
            return [number for number, line in enumerate(file, 1) if line == "\n"]

    return RawTable(
        dialect.column_names,
        path.stat().st_size * len(lines) // len(head),
        read_batches,
        text_columns=range(column_count),
        is_grid=True,
        default_decimal=None if dialect.delimiter == ";" and column_count > 1 else ".",
        find_empty_lines=find_empty_lines,
    )


@contextmanager
def _translate_errors(encoding: str) -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise ValueError(
            f"The file is not a table, or has a quote that is never closed: {error}."
        ) from None
    except (UnicodeError, pa.ArrowInvalid) as error:
        if isinstance(error, pa.ArrowInvalid) and "UTF8" not in str(error):
            raise
        raise ValueError(
            f"The file is not {encoding} text. Name its encoding with --encoding, such as "
            "cp1252, shift_jis or utf-16."
        ) from None


def _read_separated(path: Path, encoding: str, dialect: Dialect) -> Iterator[RawBatch]:
    keys = [str(index) for index in range(len(dialect.column_names))]
    skipped_records: list[int] = []
    invalid_rows: list[pyarrow.csv.InvalidRow] = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        is_blank = not row.text.strip(f' \t"\x1a{dialect.delimiter}')
        is_comment = COMMENT_PREFIX.match(row.text) or (
            row.text.startswith("#") and row.actual_columns == 1
        )
        if is_blank or is_comment:
            skipped_records.append(row.number)
            return "skip"
        invalid_rows.append(row)
        return "error"

    next_record = dialect.header_end_line + 1
    line_offset = 0  # the line breaks inside cells so far
    last_cell = ""
    try:
        reader = pyarrow.csv.open_csv(
            path,
            pyarrow.csv.ReadOptions(
                column_names=keys,
                skip_rows=dialect.header_end_line - 1,
                skip_rows_after_names=1,
                encoding=encoding,
                block_size=BLOCK_BYTES,
                use_threads=False,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
        for batch in filter(len, reader):
            skipped = [number for number in skipped_records if number >= next_record]
            records = np.arange(next_record, next_record + len(batch) + len(skipped))
            records = records[~np.isin(records, skipped)][: len(batch)]
            line_breaks = _count_line_breaks(batch)
            line_numbers = records + line_offset + np.cumsum(line_breaks) - line_breaks
            next_record = int(records[-1]) + 1
            line_offset += int(line_breaks.sum())
            last_cell = batch.columns[-1][-1].as_py()
            columns = map(_strip_padding, batch.columns) if dialect.is_padded else batch.columns
            yield RawBatch(dict(enumerate(columns)), line_numbers, {})
    except pa.ArrowInvalid:
        if not invalid_rows:
            raise
        row = invalid_rows[0]
        raise ValueError(
            _describe_invalid_row(row.number + line_offset, row.text, row.actual_columns, dialect)
        ) from None
    _check_quote_is_closed(path, last_cell)


def _count_line_breaks(batch: pa.RecordBatch) -> np.ndarray:
    counts = np.zeros(len(batch), int)
    for column in batch.columns:
        data = get_text_bytes(column)
        if b"\n" in data or b"\r" in data:
            counts += pc.count_substring_regex(column, r"\r\n|\r|\n").to_numpy()
    return counts


def _strip_padding(column: pa.Array) -> pa.Array:
    """Arrow does not recognize a quote that follows a space."""
    text = pc.utf8_trim_whitespace(column)
    is_quoted = pc.starts_with(column, ' "')
    if not pc.any(is_quoted).as_py():
        return text
    unquoted = pc.replace_substring(pc.replace_substring_regex(text, '^"(.*)"$', r"\1"), '""', '"')
    return pc.if_else(is_quoted, unquoted, text)


def _check_quote_is_closed(path: Path, last_cell: str) -> None:
    """Arrow reads the rest of the file into one cell after a quote that is never closed."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 256))
        ends_with_quote = file.read().rstrip(b" \r\n\0").endswith(b'"')
    if len(last_cell.splitlines()) > 1 and not ends_with_quote:
        raise ValueError(f"A quote is never closed, before {last_cell[:40]!r}.")


def _read_aligned(path: Path, encoding: str, dialect: Dialect) -> Iterator[RawBatch]:
    column_count = len(dialect.column_names)

    def read_records() -> Iterator[tuple[int, list[str]]]:
        with path.open(encoding=encoding) as file:
            reader = split_lines(islice(file, dialect.header_end_line, None), WHITESPACE)
            for row in filter(None, reader):
                line_number = dialect.header_end_line + reader.line_num
                if len(row) != column_count:
                    text = " ".join(row)
                    raise ValueError(_describe_invalid_row(line_number, text, len(row), dialect))
                yield line_number, row

    for records in batched(read_records(), BATCH_ROWS):
        line_numbers, rows = zip(*records, strict=True)
        columns = (pa.array(column, pa.string()) for column in zip(*rows, strict=True))
        yield RawBatch(dict(enumerate(columns)), np.array(line_numbers), {})


def _describe_invalid_row(line_number: int, text: str, cell_count: int, dialect: Dialect) -> str:
    return (
        f"Line {line_number} has {cell_count} cells where the header has "
        f"{len(dialect.column_names)}: {text[:60]!r}. Remove any note or second table, and put "
        f"any value that holds {dialect.delimiter!r} in quotes."
    )
