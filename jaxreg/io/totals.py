"""Detecting rows of totals and subtotals, which a fit would take for extreme observations."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxreg.formula.cells import get_text_bytes
from jaxreg.formula.numerals import pc
from jaxreg.io.readers.headers import NUMERIC_CELL

SUM_WORDS = (
    r"(sub-?)?total[est]?|sum(me|ma|a)?|(ins)?gesamt\pL*|zwischensumme|totaal|somm?[ae]|razem|"
    r"итого|всего|[合総总小][計计]|합계"
)
MEAN_WORDS = r"average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|平均"
KEYWORDS = f"(?i){SUM_WORDS}|{MEAN_WORDS}"
TOTALS_LABEL = rf"(?i)^\PL*({KEYWORDS})(\PL|$)|\PL({KEYWORDS})\PL*$"
SUM_LABEL = rf"(?i)^\PL*(grand )?({SUM_WORDS})\PL*$"
MEAN_LABEL = rf"(?i)(^|\PL)({MEAN_WORDS})(\PL|$)"
# These are names and levels too, so they mark a row only beside a confirmed sum or mean.
STATISTIC_LABEL = (
    r"(?i)^\s*(min(imum)?|max(imum)?|median|mode|range|iqr|count|n|var(iance)?|s\.?[de]|sem|"
    r"std|st(d|andard)?\.? ?(dev(iation)?|err(or)?)|\d\d?%)[\s.:]*$"
)
EXACT_TOLERANCE = 1e-9
MEAN_TOLERANCE = 1e-2
ROUNDING_TOLERANCE = 1e-3  # relative; a file may round the cells and not their sum
MIN_SUBTOTAL_SHARE = 0.8  # of the labelled rows; fewer sums are coincidences of an ordinary level
MAX_MEAN_LABEL_BYTES = 32
TAIL_ROWS = 1000  # searched for labels in a column of numbers or free text
MIN_UNLABELLED_TERMS = 5  # in a sum that only one column confirms
# Of a sum to the mean magnitude of its terms. Small signed values often equal a sum by chance.
MIN_LABELLED_SUM_RATIO = 1.5
MIN_UNLABELLED_SUM_RATIO = 2.5
MAX_FOOTER_ROWS = 20


class Row(NamedTuple):
    line_number: int
    values: np.ndarray
    cells: list[str]


class FooterRow(NamedTuple):
    line_number: int
    values: np.ndarray
    label: str
    is_statistic: bool  # whether `label` is a `STATISTIC_LABEL`, and not a `TOTALS_LABEL`
    is_mean: bool
    is_sum: bool
    is_repeated: bool = False  # whether `label` is also a level, so that only a sum is evidence


class ColumnSums:
    """Statistics of some rows, with one entry for each numeric column."""

    def __init__(self, column_count: int) -> None:
        self.sums, self.absolute_sums, self.magnitudes = np.zeros((3, column_count))
        self.counts, self.nonzero_counts = np.zeros((2, column_count), int)

    def update(self, data: np.ndarray, is_present: np.ndarray) -> None:
        """`data` has shape (columns, rows), and is zero where `is_present` is false."""
        magnitudes = np.abs(data)
        self.sums += data.sum(1)
        self.absolute_sums += magnitudes.sum(1)
        self.magnitudes = np.maximum(self.magnitudes, magnitudes.max(1, initial=0))
        self.counts += np.count_nonzero(is_present, axis=1)
        self.nonzero_counts += np.count_nonzero(data, axis=1)


class TotalsDetector:
    """Accumulates column sums over the batches of a table, to compare with its labelled rows.

    A row is *labelled* if a cell starts or ends with a word such as "Total". The other rows that
    hold a number are *data*. The *footer* is the last rows that have such a label or the name of a
    statistic. Arrays of values have one entry for each numeric column.
    """

    def __init__(self, column_count: int) -> None:
        self._data = ColumnSums(column_count)
        self._labelled = ColumnSums(column_count)
        self._first_data_rows: list[Row] = []
        self._last_data_rows: deque[Row] = deque(maxlen=2)
        self._last_rows: deque[Row] = deque(maxlen=MAX_FOOTER_ROWS)
        # For each batch: line numbers, values, and three cumulative sums of the data above.
        self._labelled_rows: list[tuple[np.ndarray, ...]] = []

    def update(
        self, cells: Mapping[int, pa.Array], values: Sequence[np.ndarray], line_numbers: np.ndarray
    ) -> None:
        """`cells` holds every column as text, and `values` the numeric ones, NaN if missing."""
        if not len(values):
            return
        table = np.stack(values)
        is_finite = np.isfinite(table)
        has_number = is_finite.any(0)
        is_labelled = _find_labels(cells, len(line_numbers))
        is_present = is_finite & ~is_labelled
        data = np.where(is_present, table, 0)
        if is_labelled.any():
            rows = (
                line_numbers[is_labelled],
                table.T[is_labelled],
                self._data.sums + data.cumsum(1).T[is_labelled],
                self._data.absolute_sums + np.abs(data).cumsum(1).T[is_labelled],
                self._data.nonzero_counts + (data != 0).cumsum(1).T[is_labelled],
            )
            self._labelled_rows.append(rows)
            labelled_data = np.nan_to_num(table[:, is_labelled], posinf=0, neginf=0)
            self._labelled.update(labelled_data, is_finite[:, is_labelled])
        self._data.update(data, is_present)

        def get_rows(indices: np.ndarray) -> list[Row]:
            text = zip(
                *(column.take(indices).to_pylist() for column in cells.values()), strict=True
            )
            return [
                Row(int(line_numbers[index]), table[:, index].copy(), list(row_cells))
                for index, row_cells in zip(indices, text, strict=True)
            ]

        data_indices = np.flatnonzero(has_number & ~is_labelled)
        self._first_data_rows += get_rows(data_indices[: 2 - len(self._first_data_rows)])
        self._last_data_rows.extend(get_rows(data_indices[-2:]))
        self._last_rows.extend(get_rows(np.flatnonzero(has_number)[-MAX_FOOTER_ROWS:]))

    def find_lines(self) -> list[int]:
        """Return the line numbers of the totals rows, in order."""
        lines = set(self._find_unlabelled_lines() if len(self._last_data_rows) > 1 else ())
        if self._labelled_rows and self._last_rows:
            footer = _parse_footer(self._last_rows)
            lines.update(self._find_labelled_lines(footer), self._find_footer_lines(footer))
        return sorted(lines)

    def _find_labelled_lines(self, footer: list[FooterRow]) -> list[int]:
        """Compare the labelled rows with the data, as is right if none of them is a record."""
        lines, values, *cumulative_sums = (
            np.concatenate(arrays) for arrays in zip(*self._labelled_rows, strict=True)
        )
        data = self._data
        is_large = _is_large_sum(data.sums, data.absolute_sums, data.nonzero_counts)
        is_total = (_is_close(values, data.sums) & is_large).any(1)
        sums, absolute_sums, counts = (np.diff(a, axis=0, prepend=0) for a in cumulative_sums)
        matches_section = _is_close(values, sums)
        is_subtotal = matches_section.any(1)
        is_trailing = lines > max((row.line_number for row in self._last_data_rows), default=0)
        if not is_trailing.all():
            is_sum = (is_total | is_subtotal)[~is_trailing]
            has_terms = (matches_section & _is_large_sum(sums, absolute_sums, counts)).any()
            if is_sum.mean() < MIN_SUBTOTAL_SHARE or not (has_terms or is_total.any()):
                return lines[is_trailing & is_total].tolist()
        summary_lines = [
            row.line_number
            for row in footer
            if _holds_means(row, data.sums, data.counts)
            or (row.is_sum and not row.is_repeated and _is_outlier(row, data))
        ]
        return [*lines[is_total | is_subtotal].tolist(), *summary_lines]

    def _find_footer_lines(self, footer: list[FooterRow]) -> list[int]:
        """Compare the footer with all the rows above it, which may have levels such as "Average".

        Its first rows may be records, so choose the start at which the most sums agree.
        """
        starts = range(len(footer))
        scores = [self._score_footer(footer[start:]) for start in starts]
        best = max(starts, key=scores.__getitem__, default=None)
        if best is None or not any(scores[best]):
            return []
        return [row.line_number for row in footer[best:]]

    def _score_footer(self, rows: list[FooterRow]) -> tuple[int, int, bool]:
        """Return the counts of exact and of rounded sums in `rows`, and whether one holds means."""
        data = self._data
        labelled = self._labelled
        values = np.stack([row.values for row in rows])
        values = np.where(is_finite := np.isfinite(values), values, 0)
        sums = data.sums + labelled.sums - values.sum(0)
        counts = data.counts + labelled.counts - is_finite.sum(0)
        is_large = _is_large_sum(
            sums,
            data.absolute_sums + labelled.absolute_sums - np.abs(values).sum(0),
            data.nonzero_counts + labelled.nonzero_counts - (values != 0).sum(0),
        )
        candidates = values[[not row.is_statistic for row in rows]]
        exact_count, rounded_count = (
            int((_is_close(candidates, sums, tolerance) & is_large).sum())
            for tolerance in (EXACT_TOLERANCE, ROUNDING_TOLERANCE)
        )
        # A record is often near the means, so they count only if no record has a label.
        first_labelled_line = self._labelled_rows[0][0][0]
        has_means = first_labelled_line >= rows[0].line_number and any(
            _holds_means(row, sums, counts) for row in rows
        )
        return exact_count, rounded_count, bool(has_means)

    def _find_unlabelled_lines(self) -> list[int]:
        ends = (self._first_data_rows, list(reversed(self._last_data_rows)))
        return [
            row.line_number
            for row, neighbor in ends
            if _holds_sums(row, neighbor, [self._data])
            or _holds_sums(row, neighbor, [self._data, self._labelled])
        ]


def _is_large_sum(
    sums: np.ndarray,
    absolute_sums: np.ndarray,
    term_counts: np.ndarray,
    min_ratio: float = MIN_LABELLED_SUM_RATIO,
) -> np.ndarray:
    return np.abs(sums) * term_counts > min_ratio * absolute_sums


def _holds_sums(row: Row, neighbor: Row, parts: list[ColumnSums]) -> bool:
    """Without a label, require the agreement of two columns, or an exact sum of many terms."""
    sums = sum(part.sums for part in parts) - row.values
    absolute_sums = sum(part.absolute_sums for part in parts) - np.abs(row.values)
    term_counts = np.sum([part.nonzero_counts for part in parts], axis=0) - 1
    is_close = _is_close(row.values, sums) & (term_counts > 2)
    is_exact = _is_close(row.values, sums, EXACT_TOLERANCE) & (term_counts >= MIN_UNLABELLED_TERMS)
    is_large = _is_large_sum(sums, absolute_sums, term_counts, MIN_UNLABELLED_SUM_RATIO)
    # In a column that doubles, each value is close to the sum of the smaller ones.
    is_evidence = is_close & is_large & ~_is_close(row.values, 2 * neighbor.values)
    return bool((is_evidence & (is_exact | (is_close.sum() > 1))).any())


def _holds_means(row: FooterRow, sums: np.ndarray, counts: np.ndarray) -> bool:
    """Unless the label says so, require every column: any year is near the mean of the years."""
    is_close = _is_close(row.values, sums / np.maximum(counts, 1), MEAN_TOLERANCE)
    agrees = is_close.any() if row.is_mean else is_close[np.isfinite(row.values)].all()
    return bool(agrees) and not (row.is_statistic or row.is_repeated)


def _is_outlier(row: FooterRow, data: ColumnSums) -> bool:
    """Whether a value is missing, or larger than all the data in its column."""
    return bool((~(np.abs(row.values) <= data.magnitudes) & (data.counts > 0)).any())


def _parse_footer(last_rows: Sequence[Row]) -> list[FooterRow]:
    """Return the footer, which starts after any repeated label but the last row's."""
    cells = pa.array([cell for row in last_rows for cell in row.cells], pa.string())
    is_total, is_statistic, is_mean, is_sum = (
        np.asarray(pc.match_substring_regex(cells, pattern)).reshape(len(last_rows), -1)
        for pattern in (TOTALS_LABEL, STATISTIC_LABEL, MEAN_LABEL, SUM_LABEL)
    )
    rows = []
    for index, row in enumerate(last_rows):
        has_totals_label = bool(is_total[index].any())
        is_label = is_total[index] if has_totals_label else is_statistic[index]
        label = row.cells[is_label.argmax()] if is_label.any() else ""
        flags = (not has_totals_label, bool(is_mean[index].any()), bool(is_sum[index].any()))
        rows.append(FooterRow(row.line_number, row.values, label, *flags))
    labels = [row.label for row in takewhile(lambda row: row.label, reversed(rows))]
    row_count = len(list(takewhile(lambda label: labels.count(label) == 1, labels)))
    if labels and not row_count:
        return [rows[-1]._replace(is_repeated=True)]
    return rows[len(rows) - row_count :]


def _is_close(
    values: np.ndarray, expected: np.ndarray, tolerance: float = ROUNDING_TOLERANCE
) -> np.ndarray:
    return (np.abs(values - expected) <= tolerance * np.abs(expected)) & (expected != 0)


def _find_labels(cells: Mapping[int, pa.Array], row_count: int) -> np.ndarray:
    """Return the mask of the rows that have a `TOTALS_LABEL`."""
    is_labelled = np.zeros(row_count, bool)
    for column in cells.values():
        start = _find_search_start(column)
        encoded = column[start:].dictionary_encode()
        # TOTALS_LABEL takes milliseconds to compile, for its Unicode classes.
        if not pc.match_substring_regex(encoded.dictionary, KEYWORDS).true_count:
            continue
        matches = pc.match_substring_regex(encoded.dictionary, TOTALS_LABEL)
        if matches.true_count:
            is_labelled[start:] |= np.asarray(matches.take(encoded.indices))
    return is_labelled


def _find_search_start(column: pa.Array) -> int:
    """Return the first row to search for labels. A search of every cell would slow reading."""
    data = get_text_bytes(column)
    if np.frombuffer(data, "uint8").max(initial=0) < ord("A"):
        return len(column)
    is_free_text = len(data) > MAX_MEAN_LABEL_BYTES * len(column)
    if is_free_text or NUMERIC_CELL.fullmatch(column[0].as_py().strip()):
        return max(0, len(column) - TAIL_ROWS)
    concatenated = pa.array([data], pa.large_binary()).view(pa.large_string())
    return 0 if pc.match_substring_regex(concatenated, KEYWORDS).true_count else len(column)
