"""JAX's persistent compilation cache, in a private directory of bounded size."""

import os
from pathlib import Path

import filelock
import jax
import platformdirs

from jaxreg.runtime.xla_compat import decompress_executable, reset_cache

MAX_CACHE_BYTES = 2**29
LOCK_TIMEOUT_SECONDS = 10
# Marks a directory as jaxreg's. Its modification time is that of the last validation of entries.
MARKER_NAME = ".jaxreg"


def enable_compilation_cache(directory: str | os.PathLike[str] | None = None) -> Path:
    """Keep compiled code on disk, so that later processes load it and do not compile it again.

    This sets JAX's persistent cache for the whole process. The cache holds at most 512 MiB, or
    `JAX_COMPILATION_CACHE_MAX_SIZE` if that is set. Truncated entries are deleted.

    Args:
        directory: The default is `JAX_COMPILATION_CACHE_DIR`, or else the user's cache directory.
            A new directory is created with mode 700. If an existing one is accessible to other
            users or holds other files, it keeps its mode and the cache is a private subdirectory.

    Returns:
        The directory that holds the cache entries.

    Raises:
        OSError: If no private directory can be created. No setting is changed.
        ValueError: If `directory` is a URL.
    """
    requested = (
        directory
        or jax.config.values["jax_compilation_cache_dir"]
        or platformdirs.user_cache_path("jaxreg", appauthor=False)
    )
    if "://" in str(requested):
        raise ValueError(f"directory must be a local path, got {requested!r}.")
    cache_directory = _create_private_directory(Path(requested).expanduser().absolute())
    _delete_truncated_entries(cache_directory)

    jax.config.update("jax_compilation_cache_dir", str(cache_directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_max_size"] == -1:
        jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
    reset_cache()  # JAX reads these settings only when it opens the cache
    return cache_directory


def _create_private_directory(directory: Path) -> Path:
    """Return `directory` or a subdirectory, such that eviction deletes no other program's files."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    is_dedicated = (
        directory.name == "jaxreg"
        or not any(directory.iterdir())
        or (directory / MARKER_NAME).exists()
    )
    if is_dedicated and _is_private(directory):
        return directory
    subdirectory = directory / (f"jaxreg-{os.getuid()}" if hasattr(os, "getuid") else "jaxreg")
    subdirectory.mkdir(0o700, exist_ok=True)
    if subdirectory.is_symlink() or not _is_private(subdirectory):
        raise PermissionError(
            f"The compilation cache {str(subdirectory)!r} must be a directory of mode 700 that the "
            "current user owns, because its entries are executed."
        )
    return subdirectory


def _is_private(directory: Path) -> bool:
    if not hasattr(os, "getuid"):  # Windows has no mode bits
        return True
    status = directory.stat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def _delete_truncated_entries(directory: Path) -> None:
    """Validate the entries modified since the last call. JAX never replaces a truncated entry."""
    marker = directory / MARKER_NAME
    last_validation_time = marker.stat().st_mtime_ns if marker.exists() else 0
    if not last_validation_time:
        marker.touch()  # before the lock file, so that a concurrent process selects this directory
        os.utime(marker, ns=(0, 0))
    with filelock.FileLock(directory / ".lockfile", timeout=LOCK_TIMEOUT_SECONDS):  # JAX's lock
        for entry in directory.glob("*-cache"):
            if entry.stat().st_mtime_ns < last_validation_time:
                continue
            try:
                decompress_executable(entry.read_bytes())
            except Exception:  # the exception type depends on the codec that JAX selected
                entry.unlink()
        marker.touch()
