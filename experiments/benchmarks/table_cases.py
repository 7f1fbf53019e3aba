"""Benchmark cases of formulas and the command line."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import jaxreg
from experiments.benchmarks.linear_cases import make_linear_generator
from experiments.benchmarks.timing import Case, Peer

FORMULA = "y ~ a + b + c + d + np.log(e) + kind + a:side"
STATSMODELS_SCRIPT = """
import json, sys, numpy as np, pandas, statsmodels.formula.api as smf
fit = smf.ols(sys.argv[2], pandas.read_csv(sys.argv[1])).fit()
print(json.dumps({"params": fit.params.to_dict(), "stderr": fit.bse.to_dict()}))
"""


def make_frame_generator(n):
    def make_data(rng):
        X, y = make_linear_generator(n, 5)(rng)
        data = pd.DataFrame(X, columns=[*"abcde"]).assign(y=y, e=np.exp(X[:, 4]))
        return (data.assign(kind=rng.choice([*"pqrstuvw"], n), side=rng.choice(["l", "r"], n)),)

    return make_data


def summarize_and_get_params(fit):
    assert str(fit.summary())
    return np.sort(fit.params)


def make_formula_case():
    return Case(
        title="Formula, 1M rows, from frame to summary",
        make_data=make_frame_generator(1_000_000),
        run_jaxreg=lambda data: summarize_and_get_params(jaxreg.fit(FORMULA, data)),
        peers=[
            Peer(
                "statsmodels",
                lambda data: summarize_and_get_params(smf.ols(FORMULA, data).fit()),
                target_speedup=3,
            )
        ],
        agrees=lambda actual, expected, _: np.allclose(actual, expected),
    )


def make_command_case(n):
    temporary_directory = tempfile.TemporaryDirectory()

    def make_data(rng):
        (data,) = make_frame_generator(n)(rng)
        path = Path(temporary_directory.name, "data.csv")
        data.round(6).to_csv(path, index=False)
        return data, path

    def run_and_get_params(*arguments):
        process = subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
        return sorted(json.loads(process.stdout)["params"].values())

    return Case(
        title=f"`jaxreg fit`, a CSV of {n:,} rows",
        make_data=make_data,
        run_jaxreg=lambda _, path: run_and_get_params(
            "-m", "jaxreg", "fit", path, FORMULA, "--json"
        ),
        peers=[
            Peer(
                "pandas and statsmodels",
                lambda _, path: run_and_get_params("-c", STATSMODELS_SCRIPT, path, FORMULA),
            )
        ],
        agrees=lambda actual, expected, *_: np.allclose(actual, expected),
        repeats=3,
    )


CASES = {
    "formula": make_formula_case,
    "command-small": lambda: make_command_case(100),
    "command-large": lambda: make_command_case(1_000_000),
}
