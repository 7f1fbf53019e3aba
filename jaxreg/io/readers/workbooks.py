"""xlsx, xls and ods workbooks."""

import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import python_calamine as calamine

from jaxreg.io.readers.base import RawBatch, RawTable, ReadOptions
from jaxreg.io.readers.headers import MAX_HEADER_ROW, Header, find_header
from jaxreg.runtime.resources import check_memory, get_host_memory

BYTES_PER_CELL = 40  # calamine allocates the whole used range, including its empty cells
CELL_WITH_VALUE = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>/]*><(?!/c>)')
DIMENSION = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')


def open_workbook(path: Path, options: ReadOptions, expected_names: Collection[str]) -> RawTable:
    _check_used_ranges(path)
    try:
        with path.open("rb") as file:
            workbook = calamine.CalamineWorkbook.from_filelike(file)
        sheet, header = _select_sheet(workbook, options.sheet, expected_names)
        rows = _read_rows(sheet)
    except calamine.CalamineError as error:
        raise ValueError(f"The file is not a workbook that can be read: {error}.") from None
    start = header.row_index + 1
    while start < len(rows) and rows[start] == rows[header.row_index]:  # a merged header
        start += 1
    columns = {}
    numeric_masks = {}
    for index, cells in enumerate(zip(*rows[start:], strict=True)):
        columns[index] = pa.array(map(_format_cell, cells), pa.string(), size=len(cells))
        numeric_masks[index] = pa.array([type(cell) in (int, float) for cell in cells])

    def read_batches(_: Sequence[int]) -> Iterator[RawBatch]:
        if columns:
            yield RawBatch(columns, np.arange(start, len(rows)) + 1, numeric_masks)

    text_columns = range(len(header.names))
    return RawTable(header.names, len(rows) - start, read_batches, text_columns, is_grid=True)


def _check_used_ranges(path: Path) -> None:
    """One stray value in the last row and column of a sheet would exhaust the memory."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                declared_corner = DIMENSION.findall(member.read(4096))
            if _estimate_range_bytes(declared_corner) > get_host_memory():
                # The declared range includes cells that are only formatted, which cost nothing.
                check_memory(
                    _estimate_range_bytes(CELL_WITH_VALUE.findall(archive.read(name))),
                    f"The used range of the sheet {Path(name).stem!r}",
                    "Delete the rows and columns beyond the table, or save it as CSV.",
                    on_host=True,
                )


def _estimate_range_bytes(references: list[tuple[bytes, bytes]]) -> int:
    """Return the memory for the range from A1 that contains each (column letters, row number)."""
    last_column = max((column for column, _ in references), key=lambda c: (len(c), c), default=b"")
    column_count = sum((letter - 64) * 26**k for k, letter in enumerate(reversed(last_column)))
    return BYTES_PER_CELL * column_count * max((int(row) for _, row in references), default=0)


def _select_sheet(
    workbook: calamine.CalamineWorkbook, sheet_name: str | None, expected_names: Collection[str]
) -> tuple[calamine.CalamineSheet, Header]:
    if sheet_name not in (None, *workbook.sheet_names):
        raise ValueError(f"There is no sheet {sheet_name!r}, only {workbook.sheet_names}.")
    candidates = []
    for name in [sheet_name] if sheet_name else workbook.sheet_names:
        try:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        except calamine.MergedCellsNotSupported:  # ods
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        if rows := _read_rows(sheet, MAX_HEADER_ROW):
            text_rows = [[_format_cell(cell) for cell in row] for row in rows]
            candidates.append((sheet, find_header(text_rows, expected_names)))
    if not candidates:
        raise ValueError("The workbook is empty.")
    match_count = max(header.match_count for _, header in candidates)
    best = [(sheet, header) for sheet, header in candidates if header.match_count == match_count]
    if len(best) > 1 and match_count:
        names = [sheet.name for sheet, _ in best]
        raise ValueError(f"The sheets {names} all have these columns; choose one with --sheet.")
    return best[0]


def _read_rows(sheet: calamine.CalamineSheet, row_limit: int | None = None) -> list[list[object]]:
    """Return the rows from the top of the sheet. A merged cell's value is in each of its rows."""
    rows: list[list[Any]] = sheet.to_python(False, row_limit, preserve_errors=True)
    try:
        merged_ranges = sheet.merged_cell_ranges
    except calamine.MergedCellsNotSupported:  # ods
        merged_ranges = []
    for (first_row, column), (last_row, _) in merged_ranges:
        for row in rows[first_row + 1 : last_row + 1]:
            if column < len(row):
                row[column] = rows[first_row][column]
    return rows


def _format_cell(cell: object) -> str:
    """Return the cell as a CSV would hold it. The text of a number parses to the same number."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else repr(cell)
    return cell.value if isinstance(cell, calamine.CellError) else str(cell)
