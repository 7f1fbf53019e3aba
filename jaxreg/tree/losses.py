"""The loss of a model's predictions."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg.tree.criteria import CRITERIA


def compute_row_loss(predicted: Array, y: Array, criterion: str) -> Float[Array, " n"]:
    """Compute the loss of the named `criterion`, averaged over each row's targets."""
    shape = len(y), -1
    return jnp.mean(CRITERIA[criterion].compute_loss(predicted.reshape(shape), y.reshape(shape)), 1)
