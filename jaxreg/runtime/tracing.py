"""Whether a JAX transformation is active, and the debugging modes that a fit cannot run under."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from jaxreg.runtime.xla_compat import get_opaque_trace_state

with jax.core.eval_context():
    _EAGER_TRACE_STATE = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether `jit`, `vmap`, `grad` or another transformation is active, tracers or not."""
    return get_opaque_trace_state() != _EAGER_TRACE_STATE


def is_debug_mode_enabled() -> bool:
    return bool(jax.debug_nans.value or jax.debug_infs.value or jax.config.jax_disable_jit)


@contextmanager
def suspend_debug_modes() -> Iterator[None]:
    """Turn off `jax_debug_nans`, `jax_debug_infs` and `jax_disable_jit`.

    Fits use NaN and infinity as sentinels, and the trees' scalar loops run only when compiled.
    """
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        yield
