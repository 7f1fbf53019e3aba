"""Pickles that hold the tags and keys of the schema, so that a rename cannot break them.

Existing pickles name `restore_record` in this module, so neither may move.
"""

from collections.abc import Callable

from jaxreg.io.schema import RECORDS, find_tag

type Reduction = tuple[Callable[..., object], tuple[object, ...]]


class _Record:
    """A value of the schema, which pickles as a call of `restore_record`."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> Reduction:
        return reduce_record(self._value)


def reduce_record(value: object) -> Reduction:
    """What `__reduce__` returns for an instance of a class of the schema."""
    tag = find_tag(value)
    if tag is None:
        raise TypeError(
            f"A {type(value).__name__} is not in the saved format, so it cannot be pickled."
        )
    record = RECORDS[tag]
    keys = [*record.list_keys(), *record.unsaved_fields]
    fields = {key: _wrap_records(getattr(value, record.get_attribute(key))) for key in keys}
    return restore_record, (tag, fields)


def _wrap_records(value: object) -> object:
    if find_tag(value):
        return _Record(value)
    if type(value) is tuple or type(value) is list:
        return type(value)(map(_wrap_records, value))
    if type(value) is dict:
        return {key: _wrap_records(item) for key, item in value.items()}
    return value


def restore_record(tag: str, fields: dict[str, object]) -> object:
    record = RECORDS[tag]
    values = {**record.added_defaults, **fields}
    return record.import_class()(**{record.get_attribute(k): value for k, value in values.items()})
