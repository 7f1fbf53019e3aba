import jax
import matplotlib
import pytest
from hypothesis import HealthCheck, settings

from jaxreg.runtime.executable_cache import count_memory_mappings
from jaxreg.runtime.xla_compat import reset_cache

matplotlib.use("agg")
# On a host with a GPU, the tests' small NumPy data would otherwise stay on the CPU.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_device", jax.devices()[0])
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_command_cache(tmp_path_factory):
    """The commands that the tests start share a cache, which is not the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def share_compiled_programs(tmp_path_factory, worker_id):
    """Within one run, a program is compiled once, whichever worker or test needs it."""
    directory = tmp_path_factory.getbasetemp()
    directory = directory if worker_id == "master" else directory.parent
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(directory / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        reset_cache()


@pytest.fixture(autouse=True)
def limit_memory_mappings():
    """Forget programs between tests, and not within one that counts its compilations."""
    if count_memory_mappings() > 35_000:
        jax.clear_caches()


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    """A command's exit code, output and errors."""
    from jaxreg import cli  # here, so that the other tests run without the file readers

    def run_cli(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    # The settings of the cache are global, and would persist after the test.
    monkeypatch.setattr(cli, "_configure_compilation_cache", lambda: None)
    monkeypatch.chdir(tmp_path)
    return run_cli


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compiled():
    """The names of the programs that the test has compiled so far."""
    names = []

    def record(event, *_, fun_name="", **__):
        names.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)
