"""Bitsets of 32 flags to a word, which makes their prefix scans 32 times shorter."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

WORD_BITS = 32

Bitset = UInt32[Array, " _"]


def pack_bits(flags: Bool[Array, " w"]) -> Bitset:
    """Flag i is bit `i % 32` of word `i // 32`."""
    blocks = jnp.pad(flags, (0, -len(flags) % WORD_BITS)).reshape(-1, WORD_BITS)
    return (jnp.uint32(blocks) << jnp.arange(WORD_BITS, dtype="uint32")).sum(1, dtype="uint32")


def unpack_bits(bits: Bitset, length: int) -> Bool[Array, " length"]:
    return (bits[:, None] >> jnp.arange(WORD_BITS, dtype="uint32") & 1 == 1).ravel()[:length]


def count_preceding_bits(bits: Bitset, length: int) -> Int[Array, " length"]:
    """For each flag, the number of set flags before it."""
    lower_bits = (jnp.uint32(1) << jnp.arange(WORD_BITS, dtype="uint32")) - 1
    in_word = jnp.int32(lax.population_count(bits[:, None] & lower_bits))
    return (_count_preceding_words(bits)[:, None] + in_word).ravel()[:length]


def count_bits_between(
    bits: Bitset, start: Int[Array, " K"], stop: Int[Array, " K"]
) -> Int[Array, " K"]:
    """The number of set flags in each range, from `start` to before `stop`."""
    index = jnp.uint32(jnp.stack([start, stop]))
    bits = jnp.pad(bits, (0, 1))
    word = index // WORD_BITS
    lower_bits = (1 << index % WORD_BITS) - 1
    counts = _count_preceding_words(bits)[word]
    counts += jnp.int32(lax.population_count(bits[word] & lower_bits))
    return counts[1] - counts[0]


def _count_preceding_words(bits: Bitset) -> Int[Array, " words"]:
    # Without the barriers, XLA may repeat the scan in each kernel that reads it.
    counts = lax.optimization_barrier(jnp.int32(lax.population_count(bits)))
    return lax.optimization_barrier(jnp.cumsum(counts, dtype="int32") - counts)


def find_skipped_changes(sides: Bitset, changes: Bitset) -> Bitset:
    """Whether any row between each row and the previous one on its side has `changes` set.

    That state is set by a change and cleared where the side switches, like the carry of an
    addition that `changes` generates and a switch absorbs.
    """
    switches = sides ^ (sides << 1 | jnp.roll(sides, 1) >> WORD_BITS - 1)
    events = switches | changes
    ends_with_change = jnp.uint32(lax.clz(changes) == lax.clz(events))
    word_index = jnp.arange(len(sides), dtype="uint32")
    latest_event = jnp.where(events > 0, 2 * word_index + ends_with_change, 0)
    carry_in = jnp.roll(lax.cummax(lax.optimization_barrier(latest_event)), 1) & 1
    keeps_carry = changes | ~switches
    return switches & ((keeps_carry + changes + carry_in) ^ keeps_carry ^ changes)
