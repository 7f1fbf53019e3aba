import io
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import jaxreg
from jaxreg.cli import fitting
from jaxreg.io import table_reader
from jaxreg.io.readers import delimited
from tests.support import assert_allclose, get_data_path, make_frame


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("penguins.csv", "body_mass_g ~ flipper_length_mm + species * sex + C(year)"),
        ("diamonds.csv", "np.log(price) ~ np.log(carat) + cut + color + clarity"),
    ],
)
def test_fit_on_real_tables_matches_statsmodels(run_cli, name, formula):
    actual = json.loads(run_cli("fit", get_data_path(name), formula, "--json")[1])
    expected = smf.ols(formula, pd.read_csv(get_data_path(name))).fit()
    assert actual["n_rows"] == expected.nobs
    assert actual["params"] == pytest.approx(expected.params.to_dict(), rel=1e-9)
    assert actual["stderr"] == pytest.approx(expected.bse.to_dict(), rel=1e-9)


@pytest.mark.parametrize("model", ["ols", "mle", "tree", "forest"])
def test_predict_with_saved_model_matches_library(run_cli, model):
    data = make_frame()
    data.loc[2, "x"] = None
    data.to_csv("t.csv", index=False)
    exit_code, output, _ = run_cli("fit", "t.csv", "y ~ x + kind", "--model", model, "--save", "m")
    assert exit_code == 0 and "kind" in output
    assert json.loads(run_cli("fit", "t.csv", "y ~ x + kind", "--model", model, "--json")[1])["ok"]
    predictions = np.loadtxt(io.StringIO(run_cli("predict", "m", "t.csv")[1]), skiprows=1)
    np.testing.assert_array_equal(
        predictions, jaxreg.fit("y ~ x + kind", data, model).predict(data)
    )


def test_predict_escapes_spreadsheet_formulas_in_csv(run_cli):
    data = (
        make_frame()
        .replace({"left": "=1+1", "right": "@x"})
        .assign(id=[f"{i:04}" for i in range(100)])
    )
    data.to_csv("t.csv", index=False)
    run_cli("fit", "t.csv", "side ~ x + kind", "--model", "tree", "--save", "m")
    assert run_cli("predict", "m", "t.csv", "--keep", "id", "--proba", "--out", "p.csv")[0] == 0
    written = pd.read_csv("p.csv", dtype=str)
    assert written.prediction.tolist() == ("'" + data.side).tolist()
    assert written.id.tolist() == data.id.tolist() and "P(=1+1)" in written


def test_fit_streams_file_larger_than_memory_limit(run_cli, monkeypatch):
    data = make_frame(3000).sort_values("kind", ascending=False).assign(w=np.arange(3000) % 3)
    data.loc[::50, "x"] = None
    data.to_csv("t.csv", index=False)
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(fitting, "get_host_memory", lambda: 10_000)
    monkeypatch.setattr(table_reader.TableReader, "read_frame", None)
    actual = json.loads(run_cli("fit", "t.csv", "y ~ x * kind", "--weights", "w", "--json")[1])
    expected = jaxreg.fit("y ~ x * kind", data, weights="w")
    assert (actual["n_rows"], actual["n_dropped"]) == (expected.n_rows, expected.n_dropped)
    assert_allclose([actual["params"][name] for name in expected.param_names], expected.params)


def test_compare_reports_converged_runs_as_json(run_cli):
    make_frame().to_csv("t.csv", index=False)
    runs = json.loads(run_cli("compare", "t.csv", "y ~ x + kind", "--json")[1])["runs"]
    assert len(runs) == 5 and all(result["error"] < 1e-6 for result in runs.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "absent.csv", "y ~ x"], "absent.csv"),
        (["fit", "t.csv"], "Missing argument"),
        (["fit", "t.csv", "y ~ x", "--max-depth", "2"], "--max-depth does not apply"),
        (["fit", "t.csv", "y ~ x", "--save", "t.csv"], "would replace the input"),
        (["fit", "t.csv", "y ~ x", "--encoding", "nonsense"], "nonsense"),
        (["predict", "t.csv", "t.csv"], "not a saved model"),
    ],
)
def test_invalid_arguments_print_one_error_line(run_cli, arguments, message):
    make_frame().to_csv("t.csv", index=False)
    exit_code, _, errors = run_cli(*arguments)
    assert exit_code and message in errors and errors.count("\n") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="the cache directory is set by XDG_CACHE_HOME")
def test_fit_reads_stdin_and_reuses_private_cache():
    def run_fit_subprocess():
        command = [sys.executable, "-m", "jaxreg", "fit", "-", "y ~ x", "--json"]
        process = subprocess.run(
            command, input=make_frame().to_csv(), capture_output=True, text=True
        )
        assert (process.returncode, process.stderr) == (0, "")
        return process.stdout, sorted(directory.glob("*-cache"))

    directory = Path(os.environ["XDG_CACHE_HOME"], "jaxreg")
    output, entries = run_fit_subprocess()
    assert (
        entries
        and run_fit_subprocess() == (output, entries)
        and directory.stat().st_mode & 0o777 == 0o700
    )
    assert_allclose(
        list(json.loads(output)["params"].values()), jaxreg.fit("y ~ x", make_frame()).params
    )


def test_devices_explains_missing_gpu(run_cli, monkeypatch):
    if jax.default_backend() != "cpu" or jax.config.values["jax_platforms"]:
        pytest.skip("a GPU is in use, or JAX_PLATFORMS is set")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    exit_code, output, _ = run_cli("devices")
    assert exit_code == 0 and "cpu:0" in output and "hides every GPU" in output
