"""Rows drawn at random: by a key and their indices, whatever the padded length or the device."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, UInt32

from jaxreg.runtime.dtypes import is_x64_enabled


def argsort_bits(draws: UInt32[Array, " n"]) -> Int[Array, " n"]:
    """A stable `argsort`, in a third of the time where a draw and its index fit in one word."""
    if not is_x64_enabled():
        return jnp.argsort(draws)
    words = jnp.uint64(draws) << 32 | jnp.arange(len(draws), dtype="uint64")
    return jnp.int32(jnp.uint32(lax.sort(words, is_stable=False)))


def draw_bits(key: Array, size: int, start: Array | int = 0) -> UInt32[Array, " size"]:
    """Elements `start` to `start + size` of the random sequence of a Threefry key.

    They equal those of `jax.random.bits`, and each depends on the key and its index alone.
    """
    indices = jnp.uint32(start) + jnp.arange(size, dtype="uint32")
    words = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, indices))
    return words[:, 0] ^ words[:, 1]


def draw_permutation(key: Array, size: int) -> Int[Array, " size"]:
    """A random permutation, in which the order of the first m indices is the same at any size."""
    return argsort_bits(draw_bits(key, size))


def draw_integers(
    key: Array, size: int, limit: Int[Array, ""], start: Array | int = 0
) -> UInt32[Array, " size"]:
    """Elements of `jax.random.randint`'s sequence: 64 random bits, modulo `limit`."""
    high, low = (draw_bits(subkey, size, start) for subkey in jax.random.split(key))
    modulus = jnp.uint32(jnp.maximum(limit, 1))
    multiplier = (2**16 % modulus) ** 2 % modulus
    return (high % modulus * multiplier + low % modulus) % modulus
