"""Sampling units, and draws of them that depend on the key and the rows alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxreg.numerics.random_draws import draw_integers, draw_permutation

MIN_DRAWS_PER_ITERATION = 4096


class SamplingUnits(NamedTuple):
    """What is drawn, or held out, together: rows or groups. Absent rows belong to none."""

    unit_index: Int[Array, " n"]  # −1 for an absent row
    unit_count: Int[Array, ""]
    cumulative_counts: Int[Array, " n"] | None = None  # if rows stand for several copies


def make_sampling_units(
    counts: Bool[Array, " n"] | Int[Array, " n"],
    groups: Int[Array, " n"] | None = None,
    max_groups: int = 0,
) -> SamplingUnits:
    """From whether or how often each row occurs, and its group number below `max_groups`."""
    has_rows = is_present = counts > 0
    if groups is not None:
        has_rows = jnp.zeros(max_groups, bool).at[groups].max(is_present)
    index = _compute_cumulative_sum(has_rows) - 1
    has_copies = counts.dtype != bool and groups is None
    return SamplingUnits(
        unit_index=jnp.where(is_present, index if groups is None else index[groups], -1),
        unit_count=index[-1] + 1,
        cumulative_counts=_compute_cumulative_sum(counts) if has_copies else None,
    )


def _compute_cumulative_sum(values: Array) -> Int[Array, " n"]:
    # Without the barrier, XLA sums constants itself, which takes a minute for a million.
    return jnp.cumsum(lax.optimization_barrier(values).astype("int32"), dtype="int32")


def draw_counts(key: Array, units: SamplingUnits) -> Int[Array, " n"]:
    """How often each row occurs when as many units as there are, are drawn with replacement.

    A row with several copies gets the sum of what its copies would get as separate rows.
    """
    if units.cumulative_counts is not None:
        return _draw_copies(key, units.cumulative_counts)
    size = len(units.unit_index)
    drawn = draw_integers(key, size, units.unit_count)
    drawn = jnp.where(jnp.arange(size) < units.unit_count, drawn, size)
    tally = jnp.zeros(size + 1, "int32").at[drawn].add(1, mode="promise_in_bounds")
    return jnp.where(units.unit_index >= 0, tally[units.unit_index], 0)


def _draw_copies(key: Array, cumulative_counts: Int[Array, " n"]) -> Int[Array, " n"]:
    total = cumulative_counts[-1]
    size = max(len(cumulative_counts), MIN_DRAWS_PER_ITERATION)

    def add_draws(iteration: Array, tally: Array) -> Array:
        start = iteration * size
        copies = jnp.int32(draw_integers(key, size, total, start))
        rows = jnp.searchsorted(cumulative_counts, copies, "right")
        return tally.at[rows].add(jnp.int32(start + jnp.arange(size) < total), mode="drop")

    return lax.fori_loop(jnp.int32(0), -(-total // size), add_draws, 0 * cumulative_counts)


def assign_folds(key: Array, units: SamplingUnits, fold_count: int) -> Int[Array, " n"]:
    """The fold of each row, or −1 for an absent one. Folds differ by at most one unit."""
    size = len(units.unit_index)
    order = draw_permutation(key, size)
    rank = jnp.cumsum(order < units.unit_count, dtype="int32") - 1
    folds = jnp.zeros(size, "int32").at[order].set(rank % fold_count)
    return jnp.where(units.unit_index >= 0, folds[units.unit_index], -1)
