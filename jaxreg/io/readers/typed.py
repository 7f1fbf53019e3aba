"""Formats whose columns have types: Parquet, Feather, JSON Lines and Stata."""

__lazy_modules__ = ["pyarrow.dataset", "pyarrow.json"]

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.json

from jaxreg.io.readers.base import BATCH_ROWS, RawBatch, RawTable
from jaxreg.runtime.resources import check_memory

MEMORY_PER_FILE_BYTE = 2  # for the formats that are read whole
INTEGER_PARTITION = re.compile(r"0|-?[1-9]\d{0,17}|__HIVE_DEFAULT_PARTITION__")


def open_columnar(path: Path, file_format: str) -> RawTable:
    """Open a Parquet or Feather file, or a directory of them with optional Hive partitions."""
    files = [path]
    if path.is_dir():
        files = sorted(
            file
            for file in path.rglob("*")
            if file.is_file() and not any(p[0] in "._" for p in file.relative_to(path).parts)
        )
        if not files:
            raise ValueError(f"The directory {str(path)!r} holds no Parquet files.")
    paths = [str(file) for file in files]
    fragments = pyarrow.dataset.dataset(paths, format=file_format).get_fragments()
    schemas = [fragment.physical_schema for fragment in fragments]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    partition_fields = [
        f for f in _infer_partition_fields(path, files) if f.name not in schema.names
    ]
    dataset = pyarrow.dataset.dataset(
        paths,
        pa.schema([*schema, *partition_fields], schema.metadata),
        format=file_format,
        partitioning=pyarrow.dataset.partitioning(pa.schema(partition_fields), flavor="hive"),
        partition_base_dir=str(path),
    )
    return _wrap_dataset(dataset, [f.name for f in partition_fields if f.type == pa.string()])


def _infer_partition_fields(directory: Path, files: list[Path]) -> list[pa.Field]:
    """Arrow's own inference would merge the partitions code=0117 and code=117."""
    is_integer: dict[str, bool] = {}
    for name in (name for file in files for name in file.relative_to(directory).parts[:-1]):
        key, separator, value = name.partition("=")
        if separator:
            is_integer[key] = is_integer.get(key, True) and bool(INTEGER_PARTITION.fullmatch(value))
    return [pa.field(key, pa.int64() if is_integer[key] else pa.string()) for key in is_integer]


def open_json_lines(path: Path) -> RawTable:
    _check_file_size(path)
    table = pyarrow.json.read_json(path)
    # Arrow converts strings that look like dates, which would alter labels and copied columns.
    if any(pa.types.is_timestamp(field.type) for field in table.schema):
        schema = pa.schema(
            field.with_type(pa.string()) if pa.types.is_timestamp(field.type) else field
            for field in table.schema
        )
        table = pyarrow.json.read_json(path, parse_options=pyarrow.json.ParseOptions(schema))
    return _wrap_dataset(pyarrow.dataset.dataset(table))


def open_stata(path: Path) -> RawTable:
    _check_file_size(path)
    try:
        frame = pd.read_stata(path)
    except Exception as error:  # pandas raises struct.error and others for a damaged file
        raise ValueError(f"The file is not a Stata file that can be read: {error}") from None
    text_names = []
    for name, column in frame.items():
        if not isinstance(column.dtype, pd.CategoricalDtype):
            if pd.api.types.is_string_dtype(column):  # Stata's missing string is ""
                frame[name] = column.mask(column == "")
        elif column.cat.categories.inferred_type != "string":  # only some values have labels
            frame[name] = column.cat.rename_categories(str).astype("string")
            text_names.append(name)
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return _wrap_dataset(pyarrow.dataset.dataset(table), text_names)


def _check_file_size(path: Path) -> None:
    needed = MEMORY_PER_FILE_BYTE * path.stat().st_size
    check_memory(needed, "Reading the file", "Convert it to Parquet or CSV.", on_host=True)


def _wrap_dataset(dataset: "pyarrow.dataset.Dataset", text_names: Collection[str] = ()) -> RawTable:
    names = ["" if name.startswith("__index_level_") else name for name in dataset.schema.names]
    text_columns = [names.index(name) for name in text_names]
    # pandas stores its categories in order; other writers store them in order of appearance.
    keeps_category_order = dataset.schema.pandas_metadata is not None

    def convert_column(index: int, column: pa.Array) -> pa.Array:
        if index in text_columns:
            return column.cast(pa.string()).fill_null("")
        if pa.types.is_dictionary(column.type) and not (
            column.type.ordered or keeps_category_order
        ):
            return column.dictionary_decode()
        return column

    def read_batches(indices: Sequence[int]) -> Iterator[RawBatch]:
        next_row = 1
        for batch in dataset.to_batches(
            {names[index]: pyarrow.dataset.field(names[index]) for index in indices},
            batch_size=BATCH_ROWS,
            batch_readahead=1,
            fragment_readahead=1,
        ):
            columns = {index: convert_column(index, batch[names[index]]) for index in indices}
            yield RawBatch(columns, np.arange(next_row, next_row + batch.num_rows), {})
            next_row += batch.num_rows

    return RawTable(names, dataset.count_rows(), read_batches, text_columns)
