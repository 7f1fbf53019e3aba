"""Fit 100M × 20 rows in constant memory: python -m experiments.benchmarks.stream"""

import resource
import sys
import time

import numpy as np

import jaxreg

ROW_COUNT = 100_000_000
COLUMN_COUNT = 20
BATCH_SIZE = 100_000
TRUE_PARAMS = np.arange(COLUMN_COUNT + 1.0)


def generate_batches(durations):
    """Yield X and y, and append the seconds that each batch took to generate to `durations`."""
    rng = np.random.default_rng(0)
    for _ in range(ROW_COUNT // BATCH_SIZE):
        start_time = time.perf_counter()
        X = rng.random((BATCH_SIZE, COLUMN_COUNT))
        y = TRUE_PARAMS[0] + np.einsum("ij,j", X, TRUE_PARAMS[1:]) + rng.standard_normal(BATCH_SIZE)
        durations.append(time.perf_counter() - start_time)
        yield X, y


def main():
    generation_durations = []
    start_time = time.perf_counter()
    fit = jaxreg.ols_stream(generate_batches(generation_durations))
    fit_seconds = time.perf_counter() - start_time - sum(generation_durations)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9
    max_error = np.abs((fit.params - TRUE_PARAMS) / fit.stderr).max()
    print(
        f"{fit.n_rows:,} × {COLUMN_COUNT} in {fit_seconds:.0f} s, and {peak_gigabytes:.2f} GB for "
        "the whole process"
    )
    print(f"Largest error: {max_error:.1f} standard errors")


if __name__ == "__main__":
    main()
