"""The bootstrap sample of each tree.

A row of count c stands for c copies, each of which is drawn independently. Copies are indexed in
row order and processed in windows, because under `jit` their total is not known in advance.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxreg.core.validation import TrainingData
from jaxreg.numerics.random_draws import draw_integers
from jaxreg.numerics.sampling import (
    MIN_DRAWS_PER_ITERATION,
    SamplingUnits,
    draw_counts,
    make_sampling_units,
)
from jaxreg.runtime.dispatch import is_concrete
from jaxreg.runtime.padding import round_to_bucket_size
from jaxreg.runtime.pytree import Pytree, static
from jaxreg.runtime.sharding import to_host
from jaxreg.tree.encoding import EncodedData, allows_repeats

TRACED_WINDOW_SIZE = 2**14  # the minimum number of copies in a window, if `counts` is traced
MAX_WINDOW_SIZE = 2**24


class Windowing(NamedTuple):
    """The number of copies in a window, and whether one window is known to hold all of them."""

    size: int
    is_single: bool


class Window(NamedTuple):
    """Consecutive copies. Without repeats, element i is row i."""

    rows: Int[Array, " w"] | slice
    is_present: Bool[Array, " w"]
    start: Int[Array, ""]  # the index of the first copy


class BootstrapSample(NamedTuple):
    draws: Int[Array, " n"]  # of all the row's copies together
    drawn_copies: Int[Array, " n"]  # the row's copies that were drawn at least once
    first_window_draws: Int[Array, " w"]


class Population(Pytree):
    """The copies from which each tree draws its sample."""

    counts: Int[Array, " n"]  # 0 for an absent row, and for every row if the data is invalid
    units: SamplingUnits | None  # the rows, if none is repeated
    windowing: Windowing = static()

    @property
    def window_count(self) -> Int[Array, ""]:
        return -(-self.counts.sum(dtype="int32") // self.windowing.size)

    @property
    def max_drawn_rows(self) -> int:
        """A bound on the distinct rows of a sample, exceeded with probability below 10⁻⁴⁰.

        Without repeats their mean is below n (1 − 1/e) + 1, and by McDiarmid's inequality they
        exceed it by t with probability at most exp(−2 t² / n).
        """
        n = len(self.counts)
        bound = math.ceil(n * (1 - 1 / math.e) + 1 + 7 * math.sqrt(n))
        return n if self.units is None else min(n, bound)

    def get_window(self, index: Int[Array, ""] | int) -> Window:
        if self.units is not None:
            return Window(rows=slice(None), is_present=self.counts > 0, start=jnp.int32(0))
        size = self.windowing.size
        row_stops = jnp.cumsum(self.counts, dtype="int32")
        start = jnp.int32(index * size)
        row_starts = jnp.zeros(size, "int32").at[jnp.maximum(row_stops[:-1] - start, 0)]
        return Window(
            rows=jnp.cumsum(row_starts.add(1, mode="drop"), dtype="int32"),
            is_present=jnp.arange(size) < row_stops[-1] - start,
            start=start,
        )

    def draw_window(self, key: Array, window: Window) -> Int[Array, " w"]:
        """Count the draws of each copy in `window`, in the sample of `key`."""
        if self.units is not None:
            return draw_counts(key, self.units)
        copy_count = self.counts.sum(dtype="int32")
        size = self.windowing.size
        chunk_size = max(len(self.counts), MIN_DRAWS_PER_ITERATION)

        def add_chunk(index: Array, draws: Array) -> Int[Array, " w"]:
            first_draw = index * chunk_size
            copies = (
                jnp.int32(draw_integers(key, chunk_size, copy_count, first_draw)) - window.start
            )
            is_kept = (copies >= 0) & (first_draw + jnp.arange(chunk_size) < copy_count)
            return draws.at[jnp.where(is_kept, copies, size)].add(1, mode="drop")

        chunk_count = -(-copy_count // chunk_size)
        return lax.fori_loop(jnp.int32(0), chunk_count, add_chunk, jnp.zeros(size, "int32"))

    def draw_sample(self, key: Array) -> BootstrapSample:
        """Draw as many copies as the population has, with replacement."""

        def sum_by_row(window: Window, draws: Array) -> Int[Array, "2 n"]:
            terms = jnp.stack([draws, draws > 0])
            if self.units is not None:
                return terms
            return jnp.zeros((2, len(self.counts)), "int32").at[:, window.rows].add(terms)

        def add_window(index: Array, sums: Array) -> Int[Array, "2 n"]:
            window = self.get_window(index)
            return sums + sum_by_row(window, self.draw_window(key, window))

        first_window = self.get_window(0)
        first_draws = self.draw_window(key, first_window)
        sums = sum_by_row(first_window, first_draws)
        if not self.windowing.is_single:
            sums = lax.fori_loop(jnp.int32(1), self.window_count, add_window, sums)
        return BootstrapSample(draws=sums[0], drawn_copies=sums[1], first_window_draws=first_draws)


def choose_windowing(data: TrainingData, capacity: int) -> Windowing:
    if not allows_repeats(data.counts):
        return Windowing(size=capacity, is_single=True)
    if not is_concrete(data.counts):
        return Windowing(size=max(capacity, TRACED_WINDOW_SIZE), is_single=False)
    # Invalid counts are reported later, by the fit's status.
    copy_count = np.nan_to_num(to_host(data.counts).sum(dtype=float))
    size = max(capacity, round_to_bucket_size(int(np.clip(copy_count, 1, MAX_WINDOW_SIZE))))
    return Windowing(size=size, is_single=bool(copy_count <= size))


def make_population(data: EncodedData, windowing: Windowing) -> Population:
    counts = data.targets.counts
    assert data.targets.weights is not None
    is_present = (data.targets.weights > 0) & (data.row_count > 0)
    return Population(
        counts=is_present.astype("int32") * (1 if counts is None else counts),
        units=make_sampling_units(is_present) if counts is None else None,
        windowing=windowing,
    )


def get_tree_keys(key: Array, tree_index: Int[Array, ""] | int) -> Array:
    """Derive the two keys that sample a tree's rows and its features."""
    return jax.random.split(jax.random.fold_in(key, tree_index))
