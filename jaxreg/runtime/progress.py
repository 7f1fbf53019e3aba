"""A progress bar that appears only once the work has run for some time."""

__lazy_modules__ = ["rich.console", "rich.progress"]

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import SupportsInt

from rich.console import Console
from rich.progress import Progress

from jaxreg.runtime.tracing import is_tracing

DISPLAY_DELAY_SECONDS = 2.0


@contextmanager
def track_progress(
    label: str, total: SupportsInt, enabled: bool
) -> Iterator[Callable[[SupportsInt], None]]:
    """Yield a function to call with the amount completed so far."""
    start_time = None
    bar = None

    def report_progress(completed: SupportsInt) -> None:
        nonlocal start_time, bar
        if not enabled or is_tracing():
            return
        start_time = start_time or time.monotonic()  # from the first report, after compilation
        if bar is None and time.monotonic() - start_time >= DISPLAY_DELAY_SECONDS:
            console = Console(stderr=True)
            is_interactive = console.is_terminal or console.is_jupyter
            bar = Progress(console=console, transient=True, disable=not is_interactive)
            stack.enter_context(bar)
            bar.add_task(label, total=int(total))
        if bar is not None:
            bar.update(bar.task_ids[0], completed=int(completed))

    with ExitStack() as stack:
        yield report_progress
