import os
import sys

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import jaxreg
from jaxreg import cli

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX mode bits"),
    pytest.mark.filterwarnings("error:Error reading persistent compilation cache"),
]


@pytest.fixture(autouse=True)
def restore_cache_settings():
    settings = {name: value for name, value in jax.config.values.items() if "_cache" in name}
    jax.config.update("jax_compilation_cache_dir", None)
    jax.config.update("jax_compilation_cache_max_size", -1)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1.0)
    yield
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()


def compile_program():
    assert jax.jit(lambda x: 2 * x + 1)(np.float32(3)) == 7


def get_mode(path):
    return path.stat().st_mode & 0o777


def test_configured_directory_is_private_and_bounded(tmp_path):
    directory = tmp_path / "cache"
    jax.config.update("jax_compilation_cache_dir", str(directory))
    assert jaxreg.enable_compilation_cache() == directory
    compile_program()
    assert get_mode(directory) == 0o700
    assert list(directory.glob("*-cache"))
    assert jax.config.values["jax_compilation_cache_max_size"] == 512 * 2**20
    assert jaxreg.enable_compilation_cache() == directory


@pytest.mark.parametrize("mode", [0o755, 0o777, 0o700])
def test_directory_of_other_programs_keeps_its_mode_and_entries(tmp_path, mode):
    foreign_entry = tmp_path / "other-cache"
    foreign_entry.write_bytes(b"another program's entry")
    tmp_path.chmod(mode)
    directory = jaxreg.enable_compilation_cache(tmp_path)
    compile_program()
    assert (directory.parent, get_mode(directory), get_mode(tmp_path)) == (tmp_path, 0o700, mode)
    assert list(tmp_path.glob("*-cache")) == [foreign_entry]
    assert jaxreg.enable_compilation_cache() == directory


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_entry_is_replaced(tmp_path, kept_fraction):
    directory = jaxreg.enable_compilation_cache(tmp_path / "cache")
    compile_program()
    (entry,) = directory.glob("*-cache")
    jaxreg.enable_compilation_cache(directory)
    truncated_size = int(entry.stat().st_size * kept_fraction)
    os.truncate(entry, truncated_size)
    jaxreg.enable_compilation_cache(directory)
    compile_program()
    assert entry.stat().st_size > truncated_size


def test_cache_that_is_not_private_is_never_used(tmp_path):
    tmp_path.chmod(0o755)
    directory = jaxreg.enable_compilation_cache(tmp_path)
    directory.chmod(0o777)
    with pytest.raises(PermissionError, match="mode 700"):
        jaxreg.enable_compilation_cache(tmp_path)
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    cli._configure_compilation_cache()
    compile_program()
    assert not list(tmp_path.rglob("*-cache"))
