"""A bound on the compiled programs that stay loaded.

Each takes hundreds of memory mappings, and XLA aborts the process when Linux refuses one more. A
loop over a few hundred shapes would reach that limit, so jaxreg clears its own caches first.
"""

import gc
import time
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

MAPPINGS_FILE = Path("/proc/self/maps")
MAP_LIMIT_FILE = Path("/proc/sys/vm/max_map_count")
MAX_MAPPING_SHARE = 0.75  # of the mappings that the rest of the process leaves free
CHECK_INTERVAL_SECONDS = 5.0


class JittedFunction(Protocol):
    def clear_cache(self) -> None: ...


def count_memory_mappings() -> int:
    return MAPPINGS_FILE.read_bytes().count(b"\n") if MAPPINGS_FILE.exists() else 0


class ExecutableCache:
    def __init__(self) -> None:
        self.functions: WeakSet[JittedFunction] = WeakSet()
        self._external_mapping_count = 0
        self._next_check_time = 0.0

    def evict_if_near_map_limit(self) -> None:
        """Call before compiling."""
        if time.monotonic() < self._next_check_time or not MAP_LIMIT_FILE.exists():
            return
        self._next_check_time = time.monotonic() + CHECK_INTERVAL_SECONDS
        used = count_memory_mappings() - self._external_mapping_count
        available = int(MAP_LIMIT_FILE.read_text()) - self._external_mapping_count
        if used > MAX_MAPPING_SHARE * available:
            for function in list(self.functions):
                function.clear_cache()
            gc.collect()
            self._external_mapping_count = count_memory_mappings()


EXECUTABLE_CACHE = ExecutableCache()
