"""Large NumPy input is transferred to a GPU one block at a time."""

import gc

import jax
import numpy as np
import pytest

import jaxreg
from jaxreg.runtime import block_sizes, resources, streaming
from tests.support import add_intercept_column, assert_allclose, make_regression_data, make_weights

ROW_COUNT = 20_001
BLOCK_ROWS = 1024
BLOCK_COUNT = 20


@pytest.fixture(autouse=True)
def transferred_rows(as_gpu, monkeypatch):
    """Shrink the blocks, and record the first new row of each that is transferred."""
    monkeypatch.setattr(block_sizes, "GPU_BLOCK_ELEMENTS", 2**14)
    monkeypatch.setattr(block_sizes, "TRANSFER_BLOCK_ELEMENTS", 3 * BLOCK_ROWS)
    first_rows = []
    transfer_block = streaming.StreamingExecutor._transfer_block

    def record_transfer(stream, first_unvisited):
        first_rows.append(first_unvisited)
        return transfer_block(stream, first_unvisited)

    monkeypatch.setattr(streaming.StreamingExecutor, "_transfer_block", record_transfer)
    with jax.default_device(jax.devices()[0]):  # or data this small would stay on the CPU
        yield first_rows


def test_multi_pass_fit_transfers_each_block_once(transferred_rows):
    X, y = make_regression_data(ROW_COUNT)
    row_weights = make_weights(ROW_COUNT)
    groups = np.arange(ROW_COUNT) // 700
    fit = jaxreg.ols(np.asfortranarray(X), y, weights=row_weights, cov="cluster", groups=groups)
    assert sorted(transferred_rows) == list(range(0, ROW_COUNT, BLOCK_ROWS))
    design = add_intercept_column(X)
    bread = np.linalg.inv(design.T * row_weights @ design)
    params = bread @ design.T @ (row_weights * y)
    scores = design * (row_weights * (y - design @ params))[:, None]
    sums = np.add.reduceat(scores, np.arange(0, ROW_COUNT, 700)) @ bread
    correction = len(sums) / (len(sums) - 1) * (ROW_COUNT - 1) / (ROW_COUNT - 4)
    assert_allclose(fit.params, params)
    assert_allclose(fit.stderr, np.sqrt(correction * (sums**2).sum(0)))


def test_new_row_count_does_not_recompile(compiled):
    for row_count in (ROW_COUNT, BLOCK_COUNT * BLOCK_ROWS):
        compiled.clear()
        X, y = make_regression_data(row_count)
        predicted = jaxreg.ols(X, y).predict(X)
        assert type(predicted) is np.ndarray
        assert_allclose(
            predicted,
            add_intercept_column(X) @ np.linalg.lstsq(add_intercept_column(X), y)[0],
            atol=1e-10,
        )
    assert compiled == []


def test_input_larger_than_memory_keeps_two_block_groups_resident(transferred_rows, monkeypatch):
    X, y = make_regression_data(ROW_COUNT)
    X[:, 2] = X[:, 0] - X[:, 1]
    monkeypatch.setattr(streaming, "get_memory_limit", lambda: X.nbytes // 2)
    monkeypatch.setattr(streaming, "BLOCKS_PER_GROUP", 2)
    resident_counts = []
    map_tasks = streaming.map_tasks

    def count_resident_blocks(*arguments):
        blocks = map_tasks(*arguments)
        resident_counts.append(sum(a.shape == (BLOCK_ROWS, 3) for a in jax.live_arrays()))
        return blocks

    monkeypatch.setattr(streaming, "map_tasks", count_resident_blocks)
    gc.collect()
    fit = jaxreg.ols(X, y)
    assert fit.rank == 3 and len(transferred_rows) >= 3 * BLOCK_COUNT
    assert max(resident_counts) == 4
    design = add_intercept_column(X)
    assert_allclose(design @ fit.params, design @ np.linalg.lstsq(design, y)[0], atol=1e-10)


def test_only_non_streaming_fit_raises_memory_error(monkeypatch):
    monkeypatch.setattr(resources, "get_memory_limit", lambda: 2**20)
    monkeypatch.setattr(block_sizes, "TRANSFER_BLOCK_ELEMENTS", 2**23)
    X = np.broadcast_to(np.float32(1), (2**25, 3))
    with pytest.raises(MemoryError, match="33,554,432 × 3"):
        jaxreg.mle(X, X[:, 0])
    with pytest.raises(ValueError, match="groups"):  # raised after the memory check passes
        jaxreg.ols(X, X[:, 0], cov="cluster")


def test_error_names_row_of_nan_in_last_block():
    X, y = make_regression_data(ROW_COUNT)
    X[-1, 1] = np.nan
    with pytest.raises(ValueError, match=f"row {ROW_COUNT - 1}, column 1"):
        jaxreg.ols(X, y)
