"""The code that a GPU would run: lowered for CUDA, and run on the CPU."""

import re
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import jaxreg
from experiments.benchmarks import device
from experiments.benchmarks.device_workloads import WORKLOADS, bind_options
from jaxreg.resampling import refit
from jaxreg.runtime import block_sizes
from jaxreg.tree.splitters import segmented
from tests.support import add_intercept_column, assert_allclose, make_regression_data

N = 3001
X, Y = (a.astype("float32") for a in make_regression_data(N))
KEY = jax.random.key(0)
FITS = {
    "ols": lambda X, y: jaxreg.ols(X, y, cov="hc3").predict_interval(X),
    "grad of ols": jax.grad(lambda X, y: jaxreg.ols(X, y).stderr.sum()),
    "mle": jaxreg.mle,
    "mle over rows": partial(jaxreg.mle, likelihood="student_t", cov="sandwich"),
    "tree": lambda X, y: jaxreg.prune(jaxreg.regression_tree(X, y), max_depth=3).predict(X),
    "classes": partial(jaxreg.classification_tree, n_classes=3, categorical={0: 4}),
    "forest": partial(jaxreg.regression_forest, key=KEY, n_trees=3),
    "bootstrap": partial(jaxreg.bootstrap, jaxreg.ols, key=KEY, n_resamples=8),
    "cross_validate": partial(jaxreg.cross_validate, jaxreg.ols, key=KEY),
}


def lower_for_cuda(function):
    return jax.jit(function).trace(X, Y).lower(lowering_platforms=("cuda",)).as_text()


def writes_single_rows(program):
    """A loop over rows must put its result for each in an array as long as the data."""
    writes = re.findall(
        r"dynamic_update_slice.*: \(tensor<([\dx]+)x\w+>, tensor<([\dx]+)x\w+>", program
    )
    return any(
        (str(N), "1") in zip(whole.split("x"), part.split("x"), strict=True)
        for whole, part in writes
    )


@pytest.mark.parametrize("name", FITS)
def test_every_fit_lowers_for_cuda(name, as_gpu):
    program = lower_for_cuda(FITS[name])
    products = re.findall(r"stablehlo\.dot_general.*", program)
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
    assert not re.search("callback|lapack|xla_cpu", program) and not writes_single_rows(program)


def test_scan_splitter_is_detected_as_a_loop_over_rows(as_gpu):
    assert writes_single_rows(lower_for_cuda(partial(jaxreg.regression_tree, sweep="serial")))


@pytest.mark.parametrize("n", [100_003, 600_000])
def test_float32_blocks_of_a_gpu_keep_five_digits(n, as_gpu, monkeypatch):
    monkeypatch.setattr(
        block_sizes, "GPU_BLOCK_ELEMENTS", 2**20
    )  # so that the larger data takes two
    X, y = (a.astype("float32") for a in make_regression_data(n))
    expected = np.linalg.lstsq(add_intercept_column(X), y.astype(float))[0]
    assert_allclose(jaxreg.ols(*jax.device_put((X, y))).params, expected, 1e-5)
    assert_allclose(jaxreg.mle(*jax.device_put((X, y)), over_rows=True).params, expected, 1e-4)


@pytest.mark.parametrize(
    ("put", "n"), [(np.asfortranarray, 200_000), (jax.device_put, 200_000), (jax.device_put, 70)]
)
def test_nearby_lengths_compile_only_their_padding(put, n, as_gpu, compiled):
    X, y = (a.astype("float32") for a in make_regression_data(n + 50))
    for length in (n, n + 1, n + 50):
        compiled.clear()
        data, design = (put(X[:length]), put(y[:length])), add_intercept_column(X[:length])
        predicted = jaxreg.ols(*data).predict(data[0])
        assert type(predicted) is type(data[0])
        assert_allclose(predicted, design @ np.linalg.lstsq(design, y[:length])[0], atol=1e-4)
    tiny = {
        f"jit({name})"
        for name in ("broadcast_in_dim", "_write_slices", "slice", "_check_finite_on_device")
    }
    assert set(compiled) <= (tiny if put is jax.device_put else set())


def test_prefix_sums_in_32_bits_find_the_split_among_millions_of_rows(as_gpu):
    n, rng = 3_000_000, np.random.default_rng(0)
    x = rng.permutation(n).astype("float32")
    y = (1000 + 0.1 * (x > 2_345_678) + rng.normal(size=n)).astype("float32")
    left, count = np.cumsum((y - y.mean(dtype=float))[np.argsort(x)])[:-1], np.arange(1.0, n)
    gains = left**2 / (count * (n - count))
    split = jax.jit(jaxreg.best_split)(x, y)  # without jax_enable_x64, all is 32-bit
    assert_allclose(gains[int(split.threshold)], gains.max(), 1e-4)
    assert abs(split.threshold - gains.argmax()) < 500
    assert jax.jit(jaxreg.best_split)(x, np.float32(x > 2_345_678)).threshold == 2_345_678.5


@pytest.mark.parametrize("options", [{}, {"max_features": 3, "key": KEY}])
def test_features_searched_in_chunks_give_the_same_tree(options, monkeypatch):
    monkeypatch.setattr(segmented, "MAX_CHUNK_ELEMENTS", 3 * 512)  # chunks of 3, which overlap
    X, y = (a.round() for a in make_regression_data(500, 7))
    X[::5, 2] = np.nan
    X[:, 6] = X[:, 1]
    serial, chunked = (
        jaxreg.regression_tree(X, y, sweep=sweep, **options).nodes for sweep in ("serial", "vmap")
    )
    for name in ("feature", "threshold", "missing_left", "samples"):
        np.testing.assert_array_equal(getattr(chunked, name), getattr(serial, name))


def test_a_batch_of_refits_stays_near_its_share_of_memory(as_gpu):
    fit = partial(jaxreg.mle, likelihood="student_t")
    data = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(200_000, 50), (200_000,)])
    program = jax.jit(partial(jaxreg.bootstrap, fit, key=KEY)).lower(*data).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * 4 * refit.GPU_BATCH_ELEMENTS


def test_the_device_check_in_its_small_mode(tmp_path, as_gpu):
    assert device.main(["--small", "--out", str(tmp_path / "device.md")]) == (0, False)
    report = (tmp_path / "device.md").read_text("utf-8")
    assert "| tree |" in report and "| yes |" in report and "`ols`, 3,000 × 20" in report
    assert "| one read of X |" in report and "| `device_put` |" in report


def test_the_device_check_fails_on_a_wrong_result_in_a_selected_row(tmp_path, monkeypatch):
    wrong = replace(WORKLOADS["boston"], prepare=bind_options(jaxreg.ols, ridge=100.0))
    monkeypatch.setitem(WORKLOADS, "boston", wrong)
    assert device.main(["boston", "--out", str(tmp_path / "device.md")]) == (1, False)
    report = (tmp_path / "device.md").read_text("utf-8")
    assert "the result is wrong" in report and "the results differ" in report
    assert "`predict`" not in report
