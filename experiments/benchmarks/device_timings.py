"""Warm up a workload and its references, check their results, and then time them."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from statistics import median
from threading import Lock
from typing import NamedTuple

import jax

from experiments.benchmarks.device_references import Reference
from experiments.benchmarks.device_workloads import Workload

COLUMNS = ("work", "ours, ms", "beside", "its time, ms", "ours / its", "target", "result")
MIN_REPEATS = 3
MAX_REPEATS = 101
SECONDS_PER_TIMING = 0.25
# Importing torch or XGBoost on two threads at once can deadlock.
PEER_SETUP_LOCK = Lock()


class WarmReference(NamedTuple):
    reference: Reference
    run: Callable | None = None  # None if it must not be timed
    note: str = ""  # the reason for that


class WarmWorkload(NamedTuple):
    workload: Workload
    shape: tuple[int, ...]
    run: Callable
    is_correct: bool
    references: list[WarmReference]


def get_small_shape(shape):
    """About 100,000 elements, with enough rows for the statistical checks of the result."""
    if len(shape) == 3:
        return (100, *shape[1:])
    return 3000, min(shape[1], 20)


def warm_up(workload, small=False):
    """Compile everything that `measure_workload` will time. Several threads may do this at once."""
    X, y = workload.make_data(get_small_shape(workload.shape) if small else workload.shape)
    run = workload.prepare(X, y)
    result = jax.block_until_ready(run())
    references = [warm_up_reference(reference, result, X, y) for reference in workload.references]
    return WarmWorkload(
        workload=workload,
        shape=X.shape,
        run=run,
        is_correct=bool(workload.is_correct(result, X, y)),
        references=references,
    )


def warm_up_reference(reference, jaxreg_result, X, y):
    if find_spec(reference.package) is None:
        return WarmReference(reference, note="not installed")
    try:
        with PEER_SETUP_LOCK:
            run = reference.prepare(X, y)
        result = jax.block_until_ready(run())
        if reference.agrees and not reference.agrees(jaxreg_result, result, X, y):
            return WarmReference(reference, note="FAILED: the results differ")
    except Exception as error:  # a peer that cannot run must not discard the other timings
        return WarmReference(reference, note=f"raised {error!r:.100}")
    return WarmReference(reference, run)


def measure_milliseconds(run):
    """The median over repeated calls, each of which waits for its result."""
    durations = []
    while len(durations) < MIN_REPEATS or (
        len(durations) < MAX_REPEATS and sum(durations) < SECONDS_PER_TIMING
    ):
        start_time = time.perf_counter()
        jax.block_until_ready(run())
        durations.append(time.perf_counter() - start_time)
    return 1e3 * median(durations)


def compare_with_target(value, limit, unit):
    if limit is None:
        return {}
    return {"target": f"{limit:g}{unit}", "result": "met" if value <= limit else "missed"}


def measure_workload(warm):
    """Rows of the table: one for the workload, and one for each of its references."""
    workload = warm.workload
    milliseconds = measure_milliseconds(warm.run)
    title = f"{workload.title}, {' × '.join(f'{size:,}' for size in warm.shape)}"
    outcome = compare_with_target(milliseconds, workload.max_milliseconds, " ms")
    if not warm.is_correct:
        outcome["result"] = "FAILED: the result is wrong"
    rows = [{"work": title, "ours, ms": milliseconds, **outcome}]
    for reference, run, note in warm.references:
        row = {"beside": reference.name, "result": note}
        if run is not None:
            reference_milliseconds = measure_milliseconds(run)
            ratio = milliseconds / reference_milliseconds
            row |= {"its time, ms": reference_milliseconds, "ours / its": f"{ratio:.2f}×"}
            row |= compare_with_target(ratio, workload.references[reference], "×")
        rows.append(row)
    return [dict.fromkeys(COLUMNS, "") | row for row in rows]
