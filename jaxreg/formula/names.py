"""Matching the names in a formula to the column names of a table."""

import unicodedata
from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def resolve_column_name(name: str, available: Sequence[str]) -> str | None:
    """The column that `name` refers to, or None if there is none or the match is ambiguous.

    An exact match takes precedence over one up to Unicode normal form, which takes precedence over
    one up to letter case. The form is NFKC, which Python's parser applies to identifiers.
    """
    if name in available:
        return name
    for normalize in (_normalize_unicode, _normalize_case):
        key = normalize(name)
        if matches := {other for other in available if normalize(other) == key}:
            return matches.pop() if len(matches) == 1 else None
    return None


def resolve_column_names(names: Iterable[str], available: Sequence[str]) -> dict[str, str]:
    """The column for each name. Two names that differ in letter case cannot share a column."""
    resolved: dict[str, str] = {}
    first_names: dict[str, str] = {}
    for name in names:
        if (column := resolve_column_name(name, available)) is None:
            raise ValueError(_describe_missing_column(name, available))
        other = first_names.setdefault(column, name)
        if _normalize_unicode(other) != _normalize_unicode(name):
            raise ValueError(
                f"Both {other!r} and {name!r} are used, but the table has only the column "
                f"{column!r}. Spell them alike, or add the other column."
            )
        resolved[name] = column
    return resolved


def quote_column_name(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"


def _normalize_unicode(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _normalize_case(text: str) -> str:
    return _normalize_unicode(text).casefold()


def _describe_missing_column(name: str, available: Sequence[str]) -> str:
    similar = [other for other in available if _normalize_case(other) == _normalize_case(name)]
    similar = similar or get_close_matches(name, available, 1)
    listed = ", ".join(map(repr, available[:12])) + ", …" * (len(available) > 12)
    hint = f"Did you mean {' or '.join(map(repr, similar))}?" if similar else f"It has {listed}."
    return f"The table has no column {name!r}. {hint}"
