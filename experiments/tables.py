"""Results as Markdown tables, and a description of the hardware and versions."""

import os
import platform
from importlib.metadata import version

import jax


def describe_environment():
    device = jax.devices()[0]
    hardware = (
        f"{os.cpu_count()} {platform.machine()} cores"
        if device.platform == "cpu"
        else device.device_kind
    )
    packages = ", ".join(f"{package} {version(package)}" for package in ("jax", "optax", "numpy"))
    return f"{hardware}; Python {platform.python_version()}, {packages}"


def format_markdown_table(rows):
    """Format a list of dictionaries with the same keys."""
    cells = [
        [f"{value:.4g}" if isinstance(value, float) else str(value) for value in row.values()]
        for row in rows
    ]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *cells]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
