"""Memory limits, and an early `MemoryError` for a fit that exceeds them."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import jax
import psutil

from jaxreg.runtime.platform import is_cpu

MIN_CHECKED_BYTES = 2**28
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def check_memory(
    byte_count: float, description: str, remedy: str, *, on_host: bool = False
) -> None:
    """Raise if `byte_count` exceeds the memory of the device, or with `on_host` of the host."""
    if byte_count <= MIN_CHECKED_BYTES:
        return
    limit = get_host_memory() if on_host else get_memory_limit()
    if byte_count > limit:
        owner = "host" if on_host else "device"
        raise MemoryError(
            f"{description} may need {byte_count / 2**30:,.1f} GiB, and this {owner} "
            f"has {limit / 2**30:,.1f} GiB. {remedy}"
        )


def get_memory_limit() -> int:
    if is_cpu():
        return get_host_memory()
    device = jax.default_device.value
    device = device if isinstance(device, jax.Device) else jax.local_devices()[0]
    statistics = device.memory_stats()
    return int(statistics["bytes_limit"]) if statistics else get_host_memory()


@cache
def get_host_memory() -> int:
    """The machine's memory, or the limit of the process's container or batch job."""
    limits = [path.read_text().strip() for path in _list_cgroup_limit_files() if path.exists()]
    return min([psutil.virtual_memory().total, *(int(n) for n in limits if n.isdigit())])


def _list_cgroup_limit_files() -> Iterator[Path]:
    """For the process's cgroup and each ancestor, in version 2 and version 1 hierarchies."""
    lines = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for directory in (group, *group.parents):
            if not controllers:
                yield CGROUP_ROOT / directory / "memory.max"
            elif "memory" in controllers.split(","):
                yield CGROUP_ROOT / "memory" / directory / "memory.limit_in_bytes"
