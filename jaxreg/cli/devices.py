"""The devices command."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from importlib.metadata import distributions

import jax

from jaxreg.runtime.resources import get_memory_limit


def describe_devices() -> Iterator[str]:
    """Yield the lines that the command prints."""
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX_PLATFORMS can exclude every back end
        yield f"JAX {jax.__version__} found no device. {error}"
        devices = []
    if devices:
        yield f"JAX {jax.__version__}, with {get_memory_limit() / 2**30:.1f} GiB for a fit, on:"
        yield from (f"  {device.platform}:{device.id}  {device.device_kind}" for device in devices)
    if all(device.platform == "cpu" for device in devices):
        yield f"No GPU is in use. {_explain_missing_gpu()}"


def _explain_missing_gpu() -> str:
    platforms = jax.config.values["jax_platforms"]
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if platforms and "cuda" not in platforms and "gpu" not in platforms:
        return f"JAX_PLATFORMS is {platforms!r}; unset it."
    if visible_devices in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES is {visible_devices!r}, which hides every GPU; unset it."
    if not (executable := shutil.which("nvidia-smi")):
        return "There is no NVIDIA driver: nvidia-smi is not on the PATH."
    process = subprocess.run([executable, "-L"], capture_output=True, text=True)
    first_line = (process.stdout + process.stderr).strip().partition("\n")[0]
    if process.returncode:
        return f"The NVIDIA driver finds no GPU: {first_line}"
    packages = (package.name or "" for package in distributions())
    if not any(name.replace("_", "-").startswith("jax-cuda") for name in packages):
        return f"The driver lists {first_line}, but JAX lacks CUDA; install jaxreg's cuda extra."
    try:
        jax.devices("cuda")
    except (RuntimeError, AssertionError) as error:
        return f"The driver lists {first_line}, but JAX's CUDA plugin did not start: {error}"
    return "JAX can use the GPU, but another platform is its default."
