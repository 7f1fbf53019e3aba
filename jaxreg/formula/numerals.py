"""How a file writes numbers: its decimal mark and thousands separator."""

import re
from collections import Counter
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute

pc: Any = pyarrow.compute  # its functions are generated at import, so mypy cannot see them


class NumberFormat(NamedTuple):
    decimal: str | None  # None accepts neither mark
    thousands: str | None

    def normalize(self, text: pa.Array) -> pa.Array:
        """Rewrite numbers in this format as Arrow parses them. Arrow rejects every other cell."""
        text = self._remove_thousands(pc.replace_substring(text, "−", "-"))
        if self.decimal != ".":
            text = pc.replace_substring(text, ".", "·")
        return pc.replace_substring(text, ",", ".") if self.decimal == "," else text

    def count_decimal_marks(self, text: pa.Array) -> Counter[str]:
        """Count the cells that prove each mark. 1,234 and 1.234 prove neither."""
        text = self._remove_thousands(pc.utf8_trim_whitespace(text))
        text = text.filter(pc.invert(pc.match_substring_regex(text, r"^\D?[1-9]\d?\d?[.,]\d{3}$")))
        matches = pc.extract_regex(text, r"^[+\-−]?\d*(?P<mark>[.,])\d+(?:[eE][+-]?\d+)?$")
        return Counter(matches.drop_null().field("mark").to_pylist())

    def _remove_thousands(self, text: pa.Array) -> pa.Array:
        if not self.thousands:
            return text
        mark = r"[ \x{a0}\x{202f}]" if self.thousands == " " else re.escape(self.thousands)
        pattern = rf"^[+-]?[1-9]\d?\d?({mark}\d{{2,3}})*{mark}\d{{3}}($|\D)"
        is_grouped = pc.match_substring_regex(text, pattern)
        return pc.if_else(is_grouped, pc.replace_substring_regex(text, mark, ""), text)


def get_declared_decimal(decimal: str | None, thousands: str | None) -> str | None:
    """Return the decimal mark that the options state or imply, if any."""
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be . or , and not {decimal!r}.")
    if decimal is not None and decimal == thousands:
        raise ValueError("--decimal and --thousands must differ.")
    return decimal or {".": ",", ",": "."}.get(thousands or "")


def cast_to_floats(text: pa.Array) -> pa.Array | None:
    """Return None if any cell is not a number."""
    try:
        text[:64].cast(pa.float64())  # fails sooner for most columns that would fail
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
