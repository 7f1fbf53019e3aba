"""A file's columns as data frames, whose index holds the line numbers."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxreg.formula import columns
from jaxreg.formula.cells import ColumnParser, Role, mask_typed_column
from jaxreg.formula.names import resolve_column_name
from jaxreg.formula.numerals import NumberFormat, get_declared_decimal, pc
from jaxreg.io.readers.base import RawBatch, RawTable, ReadOptions
from jaxreg.io.readers.formats import open_raw_table
from jaxreg.io.totals import TotalsDetector
from jaxreg.runtime.progress import track_progress
from jaxreg.runtime.resources import check_memory

DECIMAL_SAMPLE_ROWS = 200
NULLABLE_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


class Selection(NamedTuple):
    """The columns to read, by the names that a formula or an option gives them."""

    roles: Mapping[str, Role]
    copied_names: Sequence[str] = ()  # columns to return unparsed
    known_levels: Mapping[str, Collection[str]] = {}
    keep_blank_rows: bool = False


class Batch(NamedTuple):
    table: pa.Table
    index: pd.Index
    copied_columns: dict[str, pa.Array]

    def to_frame(self) -> pd.DataFrame:
        if not self.table.num_columns:
            return pd.DataFrame(index=self.index)
        return self.table.to_pandas(types_mapper=NULLABLE_INTEGERS.get).set_axis(self.index)


class _RestartRequiredError(Exception):
    """Later rows changed how the batches already yielded should have been parsed."""


@contextmanager
def open_table(
    path: Path, options: ReadOptions, expected_names: Collection[str]
) -> Iterator[RawTable]:
    """Open a file of any supported format. `expected_names` identify its header row."""
    get_declared_decimal(options.decimal, options.thousands)
    try:
        with open_raw_table(path, options, expected_names) as table:
            if options.totals == "skip" and not table.is_grid:
                raise ValueError(
                    "--totals skip applies only to text and workbooks; remove any totals rows "
                    "from the file."
                )
            yield table
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise ValueError(f"{str(path)!r} cannot be read: {error}") from None


class TableReader:
    """Reads the selected columns, each with one type whatever the number of batches.

    The first batch suggests the types. If a later one contradicts them, the reader scans the rest
    of the file to determine them, and starts again.
    """

    def __init__(self, table: RawTable, options: ReadOptions, selection: Selection) -> None:
        self._table = table
        self._options = options
        self._selection = selection
        self._row_noun = "line" if table.is_grid else "row"
        names = [name for name in table.column_names if name]
        requested_names = [*selection.roles, *selection.copied_names]
        for group in (selection.roles, selection.copied_names):
            columns.select_columns(pd.DataFrame(columns=names), group)  # raises if one is absent
        self._indices = {
            name: table.column_names.index(resolve_column_name(name, names) or name)
            for name in requested_names
        }
        self._decimal = get_declared_decimal(options.decimal, options.thousands)
        self._skipped_lines: list[int] = []
        self._empty_lines: list[int] | None = None
        self._parsers: dict[str, ColumnParser] = {}
        self._is_validated = False  # whether a complete pass has confirmed the parsers

    @property
    def required_bytes(self) -> int:
        """The memory for the selected columns, and for the two copies that a fit makes."""
        return 3 * 8 * self._table.row_count * len(self._indices)

    def read_frame(self) -> pd.DataFrame:
        check_memory(
            self.required_bytes,
            f"Reading about {self._table.row_count:,} rows",
            "Only ols with classical errors can fit a file in batches; or fit a sample of rows.",
            on_host=True,
        )
        first, *others = self.process_batches(lambda read_batches: list(read_batches()))
        table = pa.concat_tables([batch.table for batch in (first, *others)])
        frame = Batch(table, first.index.append([batch.index for batch in others]), {}).to_frame()
        frame.attrs[columns.UNREAD_COLUMNS] = sorted({*self._table.column_names} - {*frame})
        return frame

    def process_batches[T](self, function: Callable[[Callable[[], Iterator[Batch]]], T]) -> T:
        """Return `function(read_batches)`, which is called again if the reader restarts.

        `function` must exhaust the batches at least once. There is always at least one batch.
        """
        while True:
            try:
                return function(self._read_batches)
            except _RestartRequiredError:
                continue

    def _read_batches(self) -> Iterator[Batch]:
        raw_batches = self._read_raw_batches()
        if (first := next(raw_batches, None)) is None:
            yield self._make_empty_batch()
            return
        if not self._is_validated:
            self._decimal = self._decimal or self._infer_decimal(first)
            self._parsers = self._make_parsers()
        parsers = self._parsers
        value_names = [name for name, parser in parsers.items() if parser.role is Role.VALUE]
        detector = TotalsDetector(len(value_names))
        detects_totals = self._table.is_grid and self._options.totals != "keep"
        detects_totals &= not (self._is_validated or self._skipped_lines)
        must_restart = detects_totals and self._options.totals == "skip"
        yielded_types = None
        for raw_batch in chain([first], raw_batches):
            batch = self._parse_batch(raw_batch, parsers)
            if detects_totals:
                values = [_to_floats(batch.table[name]) for name in value_names]
                detector.update(raw_batch.columns, values, raw_batch.line_numbers)
            if not self._is_validated:
                cell_types = [parser.is_numeric for parser in parsers.values()]
                must_restart |= yielded_types not in (None, cell_types)
                must_restart |= any(parser.is_malformed for parser in parsers.values())
                yielded_types = cell_types
            if not must_restart:
                yield batch
        if not self._is_validated:
            self._validate_pass(parsers.values(), detector.find_lines())
        if must_restart:
            raise _RestartRequiredError

    def _validate_pass(self, parsers: Collection[ColumnParser], totals_lines: list[int]) -> None:
        malformed = [parser for parser in parsers if parser.is_malformed]
        marks = sum((parser.decimal_marks for parser in malformed), Counter[str]())
        if marks and self._decimal is None:  # proven only below the sampled rows
            self._decimal = marks.most_common(1)[0][0]
            raise _RestartRequiredError
        if totals_lines and self._options.totals == "skip":
            self._skipped_lines = totals_lines
            raise _RestartRequiredError
        if totals_lines:
            raise ValueError(
                f"The row at line {totals_lines[0]} holds totals of other rows"
                + f", as do {len(totals_lines) - 1} more" * (len(totals_lines) > 1)
                + ". Leave totals out with --totals skip, or fit them as data with --totals keep."
            )
        for parser in parsers:
            parser.raise_if_invalid(self._row_noun)
        self._is_validated = True

    def _read_raw_batches(self) -> Iterator[RawBatch]:
        """Yield the records to parse, in batches that are not empty."""
        row_count = 0
        with track_progress("Reading", self._table.row_count, True) as report:
            for batch in self._table.read_batches(sorted(set(self._indices.values()))):
                row_count += len(batch.line_numbers)
                if self._table.is_grid:
                    self._check_header_is_not_repeated(batch)
                    batch = self._filter_rows(batch)
                if len(batch.line_numbers):
                    yield batch
                report(row_count)

    def _check_header_is_not_repeated(self, batch: RawBatch) -> None:
        indices = set(self._indices.values())
        rows = np.arange(len(batch.line_numbers))
        for index in indices:
            rows = _match_rows(batch.columns[index], rows, self._table.column_names[index])
        if len(indices) > 1 and len(rows):
            raise ValueError(
                f"The header is repeated at line {batch.line_numbers[rows[0]]}. Remove that line, "
                "or put the second table in its own file."
            )

    def _filter_rows(self, batch: RawBatch) -> RawBatch:
        blank_rows = np.arange(len(batch.line_numbers))
        for column in batch.columns.values():
            blank_rows = _match_rows(column, blank_rows, "")
        blank_lines = batch.line_numbers[blank_rows]
        if self._selection.keep_blank_rows and len(blank_lines):
            if self._empty_lines is None:
                self._empty_lines = self._table.find_empty_lines()
            blank_lines = np.intersect1d(blank_lines, self._empty_lines)
        if not len(blank_lines) and not self._skipped_lines:
            return batch
        is_kept = ~np.isin(batch.line_numbers, np.append(blank_lines, self._skipped_lines))
        mask = pa.array(is_kept)
        return RawBatch(
            {index: column.filter(mask) for index, column in batch.columns.items()},
            batch.line_numbers[is_kept],
            {index: column.filter(mask) for index, column in batch.numeric_masks.items()},
        )

    def _infer_decimal(self, batch: RawBatch) -> str | None:
        """Return the mark that most cells prove: those of the value columns, or else of all."""
        roles = self._selection.roles
        value_indices = [self._indices[name] for name in roles if roles[name] is Role.VALUE]
        number_format = NumberFormat(None, self._options.thousands)
        for indices in (value_indices, batch.columns):
            samples = [pa.array([], pa.string())]
            for index in set(indices) & set(self._table.text_columns):
                sample = batch.columns[index][:DECIMAL_SAMPLE_ROWS]
                if index in batch.numeric_masks:
                    sample = sample.filter(pc.invert(batch.numeric_masks[index][: len(sample)]))
                samples.append(sample)
            if marks := number_format.count_decimal_marks(pa.concat_arrays(samples)):
                return max(".," if self._table.default_decimal else ",.", key=marks.__getitem__)
        return None

    def _make_parsers(self) -> dict[str, ColumnParser]:
        decimal = self._decimal or self._table.default_decimal
        number_format = NumberFormat(decimal, self._options.thousands)
        levels = self._selection.known_levels
        return {
            name: ColumnParser(
                name, role, number_format, self._options.na_values, levels.get(name, ())
            )
            for name, role in self._selection.roles.items()
            if self._indices[name] in self._table.text_columns
        }

    def _parse_batch(self, batch: RawBatch, parsers: Mapping[str, ColumnParser]) -> Batch:
        parsed_columns = {}
        for name in self._selection.roles:
            column = batch.columns[self._indices[name]]
            if name in parsers:
                numeric_mask = batch.numeric_masks.get(self._indices[name])
                column = parsers[name].parse(column, numeric_mask, batch.line_numbers)
            elif self._options.na_values is not None:
                column = mask_typed_column(column, self._options.na_values)
            parsed_columns[name] = column
        copied_columns = {
            name: batch.columns[self._indices[name]] for name in self._selection.copied_names
        }
        index = pd.Index(batch.line_numbers, name=self._row_noun)
        return Batch(pa.table(parsed_columns), index, copied_columns)

    def _make_empty_batch(self) -> Batch:
        table = pa.table({name: pa.array([], pa.float64()) for name in self._selection.roles})
        copied_columns = {name: pa.array([], pa.string()) for name in self._selection.copied_names}
        return Batch(table, pd.Index([], int, name=self._row_noun), copied_columns)


def _match_rows(column: pa.Array, rows: np.ndarray, text: str) -> np.ndarray:
    """Return those of `rows` whose cell is `text`, apart from surrounding whitespace."""
    if not len(rows):
        return rows
    cells = column if len(rows) == len(column) else column.take(rows)
    return rows[np.asarray(pc.equal(pc.utf8_trim_whitespace(cells), text))]


def _to_floats(column: pa.ChunkedArray) -> np.ndarray:
    return column.to_numpy() if column.type == pa.float64() else np.full(len(column), np.nan)
