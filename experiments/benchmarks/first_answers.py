"""Time first calls, each in a new process: python -m experiments.benchmarks.first_answers"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

REPEAT_COUNT = 3

FORMULA_SETUP = """
import numpy as np, pandas as pd
frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 9)), columns=[*"abcdefghy"])
formulas = ["y ~ " + " + ".join("abcdefgh"[:count]) for count in range(1, 9)]
"""
JAXREG_FORMULAS = f"""{FORMULA_SETUP}
import jaxreg
for formula in formulas:
    str(jaxreg.fit(formula, frame).summary())
"""
STATSMODELS_FORMULAS = f"""{FORMULA_SETUP}
import statsmodels.formula.api as smf
for formula in formulas:
    str(smf.ols(formula, frame).fit().summary())
"""
ENABLE_CACHE = "import jaxreg; jaxreg.enable_compilation_cache()"
ARRAY_SETUP = """
import jax, numpy as np
from jaxreg import cross_validate, mle, ols, regression_tree
rng = np.random.default_rng(0)
X = rng.normal(size=(3000, 7))
y = X.sum(1) + rng.normal(size=3000)
"""
CROSS_VALIDATE = (
    "cross_validate(regression_tree, X, y, key=jax.random.key(0), grid={'max_depth': [2, 4, 6]})"
)
BATCHED_OLS = "jax.jit(jax.vmap(ols))(X.reshape(30, 100, 7), y.reshape(30, 100))"


def time_process(arguments, cache_directory):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
    environment["XDG_CACHE_HOME"] = cache_directory
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, check=True, text=True
    )
    return time.perf_counter() - start_time, process.stdout


def time_script(script, run_count=1):
    """The duration of the last of `run_count` processes that share a new cache directory."""
    with tempfile.TemporaryDirectory() as directory:
        return [time_process(["-c", script], directory)[0] for _ in range(run_count)][-1]


def time_statement(setup, statement):
    script = f"""{setup}
import jax, time
start_time = time.perf_counter()
jax.block_until_ready({statement})
print(time.perf_counter() - start_time)
"""
    with tempfile.TemporaryDirectory() as directory:
        return float(time_process(["-c", script], directory)[1])


def time_demo():
    with tempfile.TemporaryDirectory() as directory:
        return time_process(["-m", "jaxreg", "demo", "--out", directory], directory)[0]


MEASUREMENTS = {
    "Eight formulas with summaries, 400 rows": lambda: time_script(JAXREG_FORMULAS),
    "The same by statsmodels": lambda: time_script(STATSMODELS_FORMULAS),
    "The same with the cache, second process": lambda: time_script(
        ENABLE_CACHE + JAXREG_FORMULAS, run_count=2
    ),
    "The eighth formula alone": lambda: time_statement(
        JAXREG_FORMULAS.replace("in formulas:", "in formulas[:-1]:"),
        "str(jaxreg.fit(formulas[-1], frame).summary())",
    ),
    "`ols`, 3,000 × 7": lambda: time_statement(ARRAY_SETUP, "ols(X, y)"),
    "`mle`, 3,000 × 7": lambda: time_statement(ARRAY_SETUP, "mle(X, y)"),
    "Tree, 3,000 × 7": lambda: time_statement(ARRAY_SETUP, "regression_tree(X, y, max_depth=6)"),
    "Cross-validating that tree": lambda: time_statement(ARRAY_SETUP, CROSS_VALIDATE),
    "`jit` of `vmap` of `ols`": lambda: time_statement(ARRAY_SETUP, BATCHED_OLS),
    "`jaxreg demo`": time_demo,
}


def main():
    print("| Work | Seconds |\n|---|--:|")
    for title, measure in MEASUREMENTS.items():
        seconds = median(measure() for _ in range(REPEAT_COUNT))
        print(f"| {title} | {seconds:.3g} |", flush=True)


if __name__ == "__main__":
    main()
