"""Writing a table in the format that a file's name specifies."""

__lazy_modules__ = ["pyarrow.feather", "pyarrow.parquet"]

import bz2
import datetime
import gzip
import json
import lzma
import math
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

# A spreadsheet would evaluate such text, unless it is a plain number.
FORMULA_START = r"^(?![+-]?[\d.,]+(?:[eE][+-]?\d+)?$)(?=\s*[=+\-@＝＋－＠]|[\t\r\n])"  # noqa: RUF001
MAX_SHEET_ROWS = 2**20
MAX_CELL_CHARACTERS = 32_767
MAX_EXACT_INTEGER = 10**15  # a spreadsheet keeps 15 digits
COMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
UNSUPPORTED_SUFFIXES = (
    ".xls", ".xlsm", ".xlsb", ".ods", ".dta", ".sav", ".rds", ".orc", ".avro", ".h5", ".npy",
    ".npz", ".pkl", ".db", ".sqlite", ".html", ".xml", ".pdf", ".zip", ".zst",
)  # fmt: skip


class OutputTable(NamedTuple):
    table: pa.Table
    copied_names: Collection[str]  # columns from the input, whose missing values stay empty


type Worksheet = Any  # of xlsxwriter, which is imported on first use
type Writer = Callable[[OutputTable, IO[bytes]], None]


def select_writer(path: Path | None, as_json: bool = False) -> Writer:
    """Return the writer for the suffix of `path`. The default is CSV, or JSON if `as_json`."""
    suffix = path.suffix.lower() if path else ""
    if path and suffix in COMPRESSORS:
        return partial(_write_compressed, suffix, select_writer(path.with_suffix(""), as_json))
    if suffix in UNSUPPORTED_SUFFIXES:
        raise ValueError(f"--out cannot write {suffix}; use one of {', '.join(WRITERS)}.")
    if as_json and WRITERS.get(suffix, _write_json) not in (_write_json, _write_json_lines):
        raise ValueError(f"--json conflicts with the suffix {suffix} of --out; omit one.")
    return WRITERS.get(suffix, WRITERS[".json" if as_json else ".csv"])


def convert_to_json(value: object) -> object:
    """Return `value` in JSON's own types, with None for a number that is not finite."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {name: convert_to_json(element) for name, element in value.items()}
    if isinstance(value, list):
        return [convert_to_json(element) for element in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write_compressed(suffix: str, write: Writer, output: OutputTable, file: IO[bytes]) -> None:
    with COMPRESSORS[suffix](file, "wb") as stream:
        write(output, stream)


def _write_delimited(delimiter: str, output: OutputTable, file: IO[bytes]) -> None:
    frame = output.table.to_pandas(integer_object_nulls=True)
    for name, column in frame.items():
        if column.dtype.kind not in "biuf":
            column = frame[name] = _escape_formulas(column)
        if name in output.copied_names and column.hasnans:
            frame[name] = column.astype(str).where(column.notna(), "")
    frame.columns = _escape_formulas(frame.columns.to_series())
    frame.to_csv(file, sep=delimiter, index=False, na_rep="NaN", lineterminator="\n", mode="wb")


def _escape_formulas(values: pd.Series) -> pd.Series:
    text = values.astype(object).map(str, na_action="ignore").astype(object)
    return text.str.replace(FORMULA_START, "'", regex=True) if text.notna().any() else text


def _write_json(output: OutputTable, file: IO[bytes]) -> None:
    file.write(_encode_json_line(output.table.to_pydict()))


def _write_json_lines(output: OutputTable, file: IO[bytes]) -> None:
    for batch in output.table.to_batches():
        file.writelines(map(_encode_json_line, batch.to_pylist()))


def _encode_json_line(value: object) -> bytes:
    return json.dumps(convert_to_json(value), default=str).encode() + b"\n"


def _write_parquet(output: OutputTable, file: IO[bytes]) -> None:
    pyarrow.parquet.write_table(output.table, file)


def _write_feather(output: OutputTable, file: IO[bytes]) -> None:
    pyarrow.feather.write_feather(output.table.unify_dictionaries(), file)


def _write_workbook(output: OutputTable, file: IO[bytes]) -> None:
    import xlsxwriter  # here, so that only .xlsx output requires it

    table = output.table
    if len(table) >= MAX_SHEET_ROWS:
        raise ValueError(
            f"A sheet holds {MAX_SHEET_ROWS - 1:,} rows below its header, and the output has "
            f"{len(table):,}. Write .csv or .parquet."
        )
    options = {"constant_memory": True, "nan_inf_to_errors": True}
    with xlsxwriter.Workbook(file, options) as workbook:
        sheet = workbook.add_worksheet()
        date_format = workbook.add_format({"num_format": "yyyy-mm-dd"})
        rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
        for row_index, row in enumerate([table.column_names, *rows]):
            for column_index, value in enumerate(row):
                _write_cell(sheet, (row_index, column_index), value, date_format)


def _write_cell(
    sheet: Worksheet, position: tuple[int, int], value: object, date_format: object
) -> None:
    """Text is always a string cell, which a spreadsheet never evaluates."""
    if value is None or value == "":
        return
    if isinstance(value, float) and math.isnan(value):
        # Readers drop empty rows at the end of a sheet, and read #N/A as missing.
        sheet.write_formula(*position, "=NA()", None, "#N/A")
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) < MAX_EXACT_INTEGER):
        sheet.write(*position, value)
    elif type(value) is datetime.date:
        sheet.write_datetime(*position, value, date_format)
    elif len(text := str(value)) <= MAX_CELL_CHARACTERS:
        sheet.write_string(*position, text)
    else:
        raise ValueError(
            f"A cell of a sheet holds {MAX_CELL_CHARACTERS:,} characters, and row {position[0]} "
            f"has a value of {len(text):,}. Write .csv or .parquet."
        )


WRITERS: dict[str, Writer] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet,
    ".pq": _write_parquet,
    ".feather": _write_feather,
    ".arrow": _write_feather,
    ".json": _write_json,
    ".jsonl": _write_json_lines,
    ".ndjson": _write_json_lines,
}
