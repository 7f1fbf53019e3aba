"""The platform of the current default device, and the host's core count."""

import os

import jax


def get_platform() -> str:
    device = jax.default_device.value
    return getattr(device, "platform", device or jax.default_backend())


def is_cpu() -> bool:
    return get_platform() == "cpu"


def get_core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
