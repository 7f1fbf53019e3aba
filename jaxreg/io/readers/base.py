"""The options that every reader takes, and the table that it returns."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

BATCH_ROWS = 2**16


class ReadOptions(NamedTuple):
    encoding: str = "utf-8"
    decimal: str | None = None  # None infers it from the cells
    thousands: str | None = None
    sheet: str | None = None
    na_values: Sequence[str] | None = None  # None selects the default markers
    totals: str | None = None  # "skip" or "keep"; None raises at a totals row


class RawBatch(NamedTuple):
    """Consecutive records. Both mappings are keyed by column index."""

    columns: Mapping[int, pa.Array]
    line_numbers: np.ndarray  # row numbers, in a format without lines
    # For a workbook: true where the text is the `repr` of a numeric cell.
    numeric_masks: Mapping[int, pa.Array]


class RawTable(NamedTuple):
    column_names: list[str]  # "" for a column without a name
    row_count: int  # an estimate
    read_batches: Callable[[Sequence[int]], Iterator[RawBatch]]  # yields at least these columns
    text_columns: Collection[int]  # the columns to parse; the others are typed
    is_grid: bool = False  # text or a workbook, which may have blank rows, notes and totals
    default_decimal: str | None = "."  # the mark assumed if no cell proves one
    # Finds the lines that appear as blank rows but are not records.
    find_empty_lines: Callable[[], list[int]] = list
