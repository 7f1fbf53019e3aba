"""Every name that jaxreg takes from outside JAX's stable interface. Each has a test.

`jax.extend.core` exports the jaxpr classes and `get_opaque_trace_state`, but importing it loads
Pallas, which adds entries to the key of every `jit` cache. If that happened while the caller's
function was being traced, its second call would trace and compile again.
"""

from jax._src.compilation_cache import decompress_executable
from jax._src.config import _check_vma as check_vma
from jax._src.core import Jaxpr, Literal, Var, get_opaque_trace_state
from jax._src.interpreters.partial_eval import dce_jaxpr
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.experimental.multihost_utils import process_allgather
from jax.experimental.xla_metadata import set_xla_metadata

__all__ = [
    "Jaxpr",
    "Literal",
    "Var",
    "check_vma",
    "dce_jaxpr",
    "decompress_executable",
    "get_opaque_trace_state",
    "is_vmap_tracer",
    "process_allgather",
    "reset_cache",
    "set_xla_metadata",
]


def is_vmap_tracer(value: object) -> bool:
    """Whether the innermost transformation that sees `value` is a `vmap` over it."""
    return getattr(value, "batch_dim", None) is not None
