"""Rechunking: validated batches of any lengths become chunks of one length, and one program."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxreg.core.alignment import check_index_alignment
from jaxreg.core.validation import (
    FeatureNames,
    TrainingData,
    check_prediction_input,
    check_training_data,
    validate_values,
)
from jaxreg.linear.factorization import check_memory_requirement
from jaxreg.runtime.dtypes import AnyArray
from jaxreg.runtime.padding import pad_rows, round_to_power_of_two

CHUNK_ELEMENTS = 2**19


class StreamSchema(NamedTuple):
    """The columns and dtypes of the batches so far."""

    feature_names: FeatureNames
    feature_count: int
    target_count: int
    is_multioutput: bool
    has_weights: bool = False
    has_float32_features: bool = False  # in any batch; this sets the tolerance of the rank
    is_float32: bool = True  # X and y in every batch; this sets the dtype of the results

    def merge(self, other: "StreamSchema") -> "StreamSchema":
        """The schema of the batches of both, which must have the same columns."""
        if self._describe_columns() != other._describe_columns():
            raise ValueError(
                "All batches must have the same features and targets: expected "
                f"{self._describe_columns()}; got {other._describe_columns()}."
            )
        return self._replace(
            has_weights=self.has_weights or other.has_weights,
            has_float32_features=self.has_float32_features or other.has_float32_features,
            is_float32=self.is_float32 and other.is_float32,
        )

    def _describe_columns(self) -> str:
        return (
            f"feature_names={self.feature_names}, X.shape[1]={self.feature_count}, "
            f"y.shape[1]={self.target_count}"
        )


class Chunk(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray  # zero in the padding rows
    first_row: int  # its index in the stream
    schema: StreamSchema

    def validate_values(self) -> None:
        """Raise `ValueError` for the first invalid value, with its row index in the stream."""
        data = TrainingData(
            X=self.X,
            y=self.y,
            weights=self.weights,
            counts=None,
            names=self.schema.feature_names,
            is_multioutput=True,
        )
        validate_values(data, first_row=self.first_row)


def iterate_chunks(batches: Iterable[object]) -> Iterator[Chunk]:
    """Copy the rows into chunks, since the caller may reuse a batch's memory for the next."""
    schema = None
    chunk = None
    chunk_offset = 0
    stream_offset = 0
    for batch in batches:
        if (data := _check_batch(batch, schema)) is None:
            continue
        schema = _update_schema(schema, data)
        X = np.asarray(data.X)
        y = np.asarray(data.y)
        batch_offset = 0
        while batch_offset < len(X):
            chunk = (chunk or _allocate_chunk(schema, stream_offset))._replace(schema=schema)
            row_count = min(len(X) - batch_offset, len(chunk.X) - chunk_offset)
            source = slice(batch_offset, batch_offset + row_count)
            destination = slice(chunk_offset, chunk_offset + row_count)
            chunk.X[destination] = X[source]
            chunk.y[destination] = y[source]
            chunk.weights[destination] = 1 if data.weights is None else data.weights[source]
            batch_offset += row_count
            chunk_offset += row_count
            stream_offset += row_count
            if chunk_offset == len(chunk.X):
                yield chunk
                chunk = None
                chunk_offset = 0
    if chunk is not None:
        yield chunk


def _check_batch(batch: object, schema: StreamSchema | None) -> TrainingData | None:
    """The validated batch, with named columns in the order of `schema`; None if it is empty."""
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        length = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise TypeError(
            "Each batch must be a pair (X, y), or (X, y, weights); "
            f"got a {type(batch).__name__}{length}."
        )
    X, y = batch[:2]
    weights = batch[2] if len(batch) == 3 else None
    check_index_alignment(batch, lambda: ("X", "y", "weights"))
    if len(X) == len(y) == 0:
        return None
    if schema and schema.feature_names:
        X, _ = check_prediction_input(X, schema.feature_count, schema.feature_names)
    return check_training_data(X, y, weights)


def _update_schema(schema: StreamSchema | None, data: TrainingData) -> StreamSchema:
    batch_schema = StreamSchema(
        feature_names=schema.feature_names if schema else data.names,
        feature_count=data.X.shape[1],
        target_count=data.y.shape[1],
        is_multioutput=data.is_multioutput,
        has_weights=data.weights is not None,
        has_float32_features=_is_narrow_float(data.X),
        is_float32=_is_narrow_float(data.X) and _is_narrow_float(data.y),
    )
    return schema.merge(batch_schema) if schema else batch_schema


def _is_narrow_float(values: AnyArray) -> bool:
    return values.dtype.kind == "f" and values.itemsize <= 4


def _allocate_chunk(schema: StreamSchema, first_row: int) -> Chunk:
    check_memory_requirement(schema.feature_count, schema.feature_count)
    width = schema.feature_count + schema.target_count + 1
    row_count = round_to_power_of_two(max(CHUNK_ELEMENTS // width // 2 + 1, 4 * width))
    return Chunk(
        X=pad_rows(np.zeros((0, schema.feature_count)), row_count),
        y=pad_rows(np.zeros((0, schema.target_count)), row_count),
        weights=pad_rows(np.zeros(0), row_count),
        first_row=first_row,
        schema=schema,
    )
