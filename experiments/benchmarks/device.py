"""Time and check the default device: python -m experiments.benchmarks.device [ROW ...]"""

import argparse
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path

from experiments.benchmarks.device_checks import FITS, check_fit, check_repeatability
from experiments.benchmarks.device_timings import measure_workload, warm_up
from experiments.benchmarks.device_workloads import WORKLOADS
from experiments.tables import describe_environment, format_markdown_table

ROWS = (*WORKLOADS, "accuracy")
SMALL_ROWS = ("ols", "ols-numpy", "predict", "boston", "accuracy")
MAX_WORKERS = 16
WARM_UP_SHARE = 0.6  # of the timeout


class Report:
    """Markdown that is printed and saved as it grows, so that an interrupted run keeps its rows."""

    def __init__(self, path):
        self.path = path
        self.text = ""
        self.columns = None
        self.has_timed_out = False
        path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, text):
        self.text += text
        self.path.write_text(self.text, "utf-8")
        print(text, end="", flush=True)

    def add_note(self, note):
        self.columns = None
        self.write(f"\n{note}\n")

    def add_rows(self, rows):
        """Continue the last table if it has the same columns, or else start another."""
        table = format_markdown_table(rows)
        self.write(table.split("\n", 2)[2] if list(rows[0]) == self.columns else f"\n{table}")
        self.columns = list(rows[0])


def run_concurrently(executor, jobs, deadline, report):
    """Yield the name and result of each job as it ends, and report those that fail or time out."""
    names = {executor.submit(*job): name for name, job in jobs.items()}
    try:
        for future in as_completed(list(names), max(0, deadline - time.monotonic())):
            name = names.pop(future)
            if future.exception():
                report.add_note(f"{name} FAILED: {future.exception()!r}")
            else:
                yield name, future.result()
    except TimeoutError:
        report.has_timed_out = True
        report.add_note(f"FAILED to end before the timeout: {', '.join(names.values())}.")
    executor.shutdown(wait=not report.has_timed_out, cancel_futures=True)


def get_worker_count():
    return min(os.cpu_count() or 1, MAX_WORKERS)


def time_workloads(names, small, deadline, report):
    """Compile on threads, which share the programs, and then time one workload at a time."""
    jobs = {name: (warm_up, WORKLOADS[name], small) for name in names}
    warm = dict(run_concurrently(ThreadPoolExecutor(get_worker_count()), jobs, deadline, report))
    if report.has_timed_out:
        report.add_note("That work is still running, and may slow the timings below.")
    for name in names:
        if name in warm:
            report.add_rows(measure_workload(warm.pop(name)))


def check_accuracy(small, deadline, report):
    """A full run uses processes, since most of its time is tracing, which holds the GIL."""
    if small:
        row_count = 2000
        names = list(FITS)[:2]
        executor = ThreadPoolExecutor(get_worker_count())
    else:
        row_count = 200_000
        names = list(FITS)
        executor = ProcessPoolExecutor(get_worker_count(), multiprocessing.get_context("spawn"))
    jobs = {name: (check_fit, name, row_count) for name in names}
    jobs["repeatability"] = (check_repeatability, row_count)
    last_rows = []
    for name, row in run_concurrently(executor, jobs, deadline, report):
        if name in FITS:
            report.add_rows([row])
        else:
            last_rows.append(row)
    if last_rows:
        report.add_rows(last_rows)


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: {', '.join(ROWS)}")
    parser.add_argument("--small", action="store_true", help="little data; by default, few rows")
    parser.add_argument("--timeout", type=float, default=600, help="in seconds, for the whole run")
    parser.add_argument("--out", type=Path, default=Path("results/device.md"))
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"ROW must be one of {', '.join(ROWS)}, not {unknown[0]!r}.")
    return options


def main(arguments=None):
    """Return the exit code, and whether any work was left running."""
    options = parse_arguments(arguments)
    start_time = time.monotonic()
    rows = options.rows or (SMALL_ROWS if options.small else ROWS)
    report = Report(options.out)
    report.write(f"On {describe_environment()}.\n")
    names = [name for name in WORKLOADS if name in rows]
    time_workloads(names, options.small, start_time + WARM_UP_SHARE * options.timeout, report)
    if "accuracy" in rows:
        check_accuracy(options.small, start_time + options.timeout, report)
    report.add_note(f"The run took {time.monotonic() - start_time:.0f} s.")
    return int("FAILED" in report.text), report.has_timed_out


if __name__ == "__main__":
    # The peers and the worker processes need some of the GPU's memory too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    exit_code, still_running = main()
    for worker in multiprocessing.active_children():
        worker.terminate()
    (os._exit if still_running else sys.exit)(exit_code)
