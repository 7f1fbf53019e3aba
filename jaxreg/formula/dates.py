"""Dates and durations, as dtypes or as text."""

import numpy as np
import pandas as pd
from jaxtyping import Float

ISO_DATE = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?: ?Z| ?[+-]\d\d(?::?\d\d)?)?)?"
# As Python, pandas and spreadsheets print one. A time of day is the duration since midnight.
DURATION = r"(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)"
MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
# Formats that are recognized, so that they do not become levels, but are not parsed.
OTHER_DATE = (
    r"(?:\d{4}[/.-]\d\d?[/.-]\d\d?|\d\d?[/.-]\d\d?[/.-]\d{4}|\d\d?/\d\d?/\d\d"
    rf"|\d\d?[ /-]{MONTH}[ /-]\d\d(?:\d\d)?|\d\d?{MONTH}\d{{4}}|\d{{4}}年\d\d?月\d\d?日"
    rf"|(?:[A-Za-z]{{3,9}}, )?(?:{MONTH} \d\d?(?:st|nd|rd|th)?|\d\d? {MONTH}),? \d{{4}})"
    r"(?:(?:T|,? )\d\d?:\d\d.*)?"
)
TEMPORAL_TEXT = f"^(?:{ISO_DATE}|{OTHER_DATE}|{DURATION})$"
OBJECT_KINDS = ("date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period")


def is_temporal(column: pd.Series) -> bool:
    """Whether the dtype, or the type of the objects, is a date, a time or a duration."""
    return column.dtype.kind in "Mm" or pd.api.types.infer_dtype(column) in OBJECT_KINDS


def parse_durations(column: pd.Series) -> Float[np.ndarray, " n"]:
    """Text of the form `DURATION` in days. NaN for any other value."""
    codes, unique_values = pd.factorize(column)
    text = pd.Series(unique_values.astype(str), dtype=object).str.strip()
    days, hours, minutes, seconds = text.str.extract(f"^{DURATION}$").to_numpy(float).T
    durations = np.nan_to_num(days) + (3600 * hours + 60 * minutes + seconds) / 86400
    return np.append(durations, np.nan)[codes]


def convert_to_days(column: pd.Series) -> Float[np.ndarray, " n"]:
    """Days since 1970-01-01 UTC, or a duration in days. NaN if missing or not in ISO 8601."""
    kind = pd.api.types.infer_dtype(column)
    if kind in ("timedelta", "timedelta64"):
        return pd.to_timedelta(column).to_numpy() / np.timedelta64(1, "D")
    if kind == "period":
        column = column.astype(object).map(lambda period: period.start_time, na_action="ignore")
    if column.dtype.kind != "M":
        codes, unique_values = pd.factorize(column)
        text = pd.Series(unique_values.astype(str)).str.strip()
        text = text.where(text.str.fullmatch(ISO_DATE))
        parsed = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
        return np.append(convert_to_days(parsed), np.nan)[codes]
    instants = (column.dt.tz_convert(None) if column.dt.tz else column).to_numpy()
    return (instants - np.datetime64(0, "D")) / np.timedelta64(1, "D")
