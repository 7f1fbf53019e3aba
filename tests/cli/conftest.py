import pytest


@pytest.fixture(autouse=True)
def unset_cache_directory(monkeypatch):
    """Keep the commands that run as subprocesses out of the developer's compilation cache."""
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
