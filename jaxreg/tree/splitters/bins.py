"""Exact binning of features with few distinct values, which then need no sort or partition."""

from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, UInt8

from jaxreg.runtime.block_sizes import PREDICTION_BLOCK_FACTOR
from jaxreg.runtime.dtypes import get_result_dtype
from jaxreg.runtime.row_blocks import Block, RowBlocks
from jaxreg.tree.sort_keys import to_sort_key
from jaxreg.tree.splitters.base import NO_ROW

MAX_BINS = 48  # with more, small nodes spend longer on empty bins than sorting would take
NO_BIN = MAX_BINS  # the index of a value that has no bin yet
VALUES_PER_PASS = 12  # the bin values that a block is compared with in one pass
SAMPLE_SIZE = 1024


class Bins(NamedTuple):
    """One bin for each value. Bin 0 is for missing values, and the rest are in descending order."""

    indices: UInt8[Array, "n f"]
    values: Float[Array, "f MAX_BINS"]
    example_rows: Int[Array, "f MAX_BINS"]  # a row of X that holds each value
    bin_count: Int[Array, ""]  # the maximum over the features


def find_bins(rows: RowBlocks, X: np.ndarray) -> tuple[Int[np.ndarray, " f"], Bins | None]:
    """Find the features with fewer than `MAX_BINS` values, and bin them.

    Args:
        rows: The training data on the device.
        X: The same features on the host, without padding.
    """
    rows = rows.replace(dtype=get_result_dtype(X), columns={}, unpadded_row_count=np.int32(len(X)))
    rows = rows.with_long_blocks(PREDICTION_BLOCK_FACTOR)
    sample = np.arange(0, len(X), max(1, len(X) // SAMPLE_SIZE) | 1)
    sorted_sample = np.sort(X[sample], 0)
    candidates = np.flatnonzero((sorted_sample[1:] > sorted_sample[:-1]).sum(0) < MAX_BINS)
    examples: dict[int, np.ndarray] = dict.fromkeys(candidates.tolist(), sample)
    for _ in range(2):  # a second time if the sample missed a value
        examples = {
            feature: _deduplicate_rows(X[indices, feature].astype(rows.dtype), indices)
            for feature, indices in examples.items()
        }
        examples = {j: indices for j, indices in examples.items() if len(indices) < MAX_BINS}
        if not examples:
            break
        features = np.array(list(examples), "int32")
        bins = _make_bins(rows, X, features, list(examples.values()))
        bin_indices = np.asarray(bins.indices)[: len(X)]
        if bin_indices.max() < NO_BIN:
            return features, bins
        for feature, column in zip(examples, bin_indices.T, strict=True):
            examples[feature] = np.concatenate(
                [examples[feature], np.flatnonzero(column == NO_BIN)]
            )
    return np.zeros(0, "int32"), None


def _deduplicate_rows(values: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Keep one row for each value that is not missing, in descending order of value."""
    unique_values, first_indices = np.unique(values, return_index=True)
    return row_indices[first_indices[~np.isnan(unique_values)][::-1]]


def _make_bins(
    rows: RowBlocks, X: np.ndarray, features: np.ndarray, examples: list[np.ndarray]
) -> Bins:
    example_rows = np.full((len(features), MAX_BINS), NO_ROW, "int32")
    values = np.full(example_rows.shape, np.nan, rows.dtype)
    for i, (feature, row_indices) in enumerate(zip(features, examples, strict=True)):
        used_bins = slice(1, 1 + len(row_indices))
        example_rows[i, used_bins] = row_indices
        values[i, used_bins] = X[row_indices, feature]
    bin_count = np.int32(1 + max(map(len, examples)))
    return Bins(
        indices=rows.map_blocks(_assign_bins, features, values, bin_count),
        values=cast(Array, values),
        example_rows=cast(Array, example_rows),
        bin_count=cast(Array, bin_count),
    )


def _assign_bins(
    block: Block, features: Array, values: Array, bin_count: Array
) -> UInt8[Array, "b f"]:
    X = block.X if len(features) == block.X.shape[1] else block.X[:, features]
    keys, bin_keys = lax.optimization_barrier((to_sort_key(X), to_sort_key(values.T)))

    def compare_values(pass_index: Array, indices: Array) -> Array:
        first_bin = pass_index * VALUES_PER_PASS
        pass_keys = lax.dynamic_slice_in_dim(bin_keys, first_bin, VALUES_PER_PASS)
        matches = jnp.full_like(indices, NO_BIN)
        for i in reversed(range(VALUES_PER_PASS)):  # unused bins are NaN too; the first must win
            matches = jnp.where(keys == pass_keys[i], (first_bin + i).astype(keys.dtype), matches)
        return jnp.where(indices == NO_BIN, matches, indices)

    unassigned = jnp.full_like(keys, NO_BIN)
    pass_count = -(-bin_count // VALUES_PER_PASS)
    return lax.fori_loop(0, pass_count, compare_values, unassigned).astype("uint8")
