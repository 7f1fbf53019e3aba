import jax
import pytest

from jaxreg.runtime import platform


@pytest.fixture(scope="module")
def as_gpu():
    """Select the GPU's code paths, whatever device runs them."""
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "get_platform", lambda: "gpu")
        yield
    jax.clear_caches()
