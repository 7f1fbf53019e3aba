"""The random subset of `max_features` features that each node searches."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxreg.runtime.control_flow import jit_highest_precision
from jaxreg.tree.config import TreeConfig
from jaxreg.tree.feature_groups import FeatureGroup, concatenate_features

MAX_PAIRWISE_FEATURES = 128  # up to this many, a vectorized splitter ranks by comparing all pairs


@jit_highest_precision
def sample_features(
    config: TreeConfig,
    first_node: Int[Array, ""],
    groups: list[FeatureGroup],
    is_varying_by_group: list[Array],
) -> Bool[Array, "p K"]:
    """Select the `max_features` varying features of lowest random priority, in each node.

    The priorities depend only on `config.key` and the node's index.
    """
    key = config.key
    p = config.feature_count
    assert key is not None and config.max_features is not None
    is_varying = concatenate_features(groups, is_varying_by_group, p)

    def draw_priorities(node: Array) -> Array:
        return jax.random.bits(jax.random.fold_in(key, node), (p,), "uint32")

    nodes = first_node + jnp.arange(is_varying.shape[1], dtype="int32")
    draws = jax.vmap(draw_priorities)(nodes)
    # The feature's index in the low bits makes all priorities distinct.
    index_bits = p.bit_length()
    priorities = draws >> index_bits + 1 << index_bits | jnp.arange(p, dtype="uint32")
    priorities = jnp.where(is_varying.T, priorities, ~np.uint32(0))
    if config.splitter_type.is_vectorized and p <= MAX_PAIRWISE_FEATURES:
        ranks = (priorities.T[:, None] < priorities.T).sum(0, dtype="int32")
        return is_varying & (ranks < config.max_features)
    cutoff = lax.sort(priorities, is_stable=False)[:, config.max_features - 1]
    return is_varying & (cutoff >= priorities.T)
