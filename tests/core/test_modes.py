"""Fits under JAX's modes, in 32-bit traces, and on the device of their data."""

import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.extend
import numpy as np
import pytest

import jaxreg
from jaxreg.runtime import devices, xla_compat
from jaxreg.tree import fitting
from tests.support import assert_allclose, make_regression_data

X, Y = make_regression_data()
FITS = {
    "ols": jaxreg.ols,
    "mle": jaxreg.mle,
    "tree": partial(jaxreg.regression_tree, max_depth=3),
}
FIRST_USE_INSIDE_JIT = """
import jax, numpy as np, jaxreg
traces = []

@jax.jit
def fit_all(X, y):
    traces.append(X)
    key = jax.random.key(0)
    assert jaxreg.bootstrap and jaxreg.cross_validate
    return jaxreg.ols(X, y), jaxreg.mle(X, y), jaxreg.regression_forest(X, y, key=key, n_trees=1)

X = np.ones((9, 2), "float32")
for _ in range(2):
    fit_all.trace(X, X[:, 0])
print(len(traces))
"""


def test_first_use_inside_jit_traces_once():
    command = [sys.executable, "-c", FIRST_USE_INSIDE_JIT]
    assert subprocess.run(command, capture_output=True, check=True).stdout.split() == [b"1"]


@pytest.mark.parametrize("name", ["Jaxpr", "Literal", "Var", "get_opaque_trace_state"])
def test_private_imports_are_those_of_jax_extend(name):
    assert getattr(xla_compat, name) is getattr(jax.extend.core, name)


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("mode", [jax.debug_nans, jax.debug_infs, jax.disable_jit])
def test_debug_modes_change_no_result(name, mode):
    expected = FITS[name](X, Y).predict(X)
    with mode(True):
        fit = FITS[name](X, Y)
        assert_allclose(fit.predict(X), expected)
        assert fit.summary()


def test_debug_nans_under_grad():
    X32, y32 = X.astype("float32"), Y.astype("float32")
    with jax.debug_nans(True):
        gradient = jax.grad(lambda y: jaxreg.ols(X32, y).params.sum())(y32)
    assert_allclose(gradient @ y32, jaxreg.ols(X, Y).params.sum(), 1e-4)


@pytest.mark.parametrize("name", FITS)
def test_columns_narrowed_by_jit_are_not_ok(name):
    fit, steps = jax.jit(FITS[name]), np.arange(200.0)
    assert fit(steps + 1e3, np.sin(steps)).ok and fit(0 * steps + 1, np.sin(steps)).ok
    assert fit(np.tanh(8 + np.sin(steps)), steps).ok and fit(2_460_000 + steps % 7, steps).ok
    for x, y in [(1.7e9 + steps, steps), (1.7e9 + steps / 99, steps), (steps, 1.7e9 + steps)]:
        result = fit(x, y)
        assert result.status == jaxreg.Status.PRECISION_LOST
        assert "jax_enable_x64" in result.message


def test_narrowed_groups_and_predictions_are_not_silent():
    fit_clustered = jax.jit(lambda X, y, groups: jaxreg.ols(X, y, cov="cluster", groups=groups))
    groups = np.arange(100.0) // 4
    assert fit_clustered(X, Y, groups).ok
    assert fit_clustered(X, Y, 2**25 + groups).status == jaxreg.Status.PRECISION_LOST
    assert (
        fit_clustered(X, Y, np.where(groups > 0, groups, np.nan)).status == jaxreg.Status.BAD_VALUE
    )
    predict = jax.jit(lambda fit, X: fit.predict(X))
    assert_allclose(predict(jaxreg.ols(X, Y), X), jaxreg.ols(X, Y).predict(X), atol=1e-4)
    assert np.isnan(predict(jaxreg.ols(X + 1.7e9, Y), X + 1.7e9)).all()


def test_narrowing_is_judged_on_all_rows_and_for_each_batch_element():
    steps = np.arange(200.0)
    x = np.stack([1.7e9 + steps, 1.7e9 + 1e5 * (steps // 100), steps])
    fits = jax.vmap(jaxreg.ols, (0, None))(x, np.sin(steps).astype("float32"))
    assert fits.ok.tolist() == [False, True, True] and np.isnan(fits.params[0]).all()


@pytest.fixture
def gpu_host(monkeypatch):
    """JAX reports an accelerator as its default, while arrays are on the CPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    cpu = jax.devices("cpu")[0]
    with jax.default_device(None):
        yield SimpleNamespace(
            cpu=cpu, large=np.zeros((devices.MAX_HOST_ELEMENTS + 1, 1), "float32")
        )


def test_committed_arrays_select_their_device(gpu_host):
    assert devices.select_device([jax.device_put(gpu_host.large, gpu_host.cpu)]) == gpu_host.cpu
    assert devices.select_device([gpu_host.large]) is None


def test_small_host_data_selects_the_cpu_unless_a_default_is_set(gpu_host):
    assert devices.select_device([X, Y.tolist(), jax.random.key(0), "hc3"]) == gpu_host.cpu
    with jax.default_device(jax.devices()[0]):
        assert devices.select_device([X, Y]) is None


def test_a_tree_of_cpu_arrays_uses_the_cpu_splitter(gpu_host, monkeypatch):
    sweeps = []
    build_tree = fitting.build_tree

    def record_sweep(rows, config, X):
        sweeps.append(config.splitter_type.name)
        return build_tree(rows, config, X)

    monkeypatch.setattr(fitting, "build_tree", record_sweep)
    monkeypatch.setattr(devices, "MAX_HOST_ELEMENTS", 0)
    FITS["tree"](*jax.device_put((X.astype("float32"), Y.astype("float32")), gpu_host.cpu))
    assert sweeps == ["serial"]
