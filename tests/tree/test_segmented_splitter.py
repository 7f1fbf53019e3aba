"""The scans of the segmented splitter against NumPy, and upper bounds on its compiled work."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxreg
from jaxreg.tree.splitters import bitsets
from jaxreg.tree.splitters.base import NodeBatch
from jaxreg.tree.splitters.segments import make_segments

WINDOW_SIZE = 608
NODE_COUNT = 7
DENSITIES = st.sampled_from([0, 0.01, 0.5, 0.99, 1])


@jax.jit
def scan_bits(sides, changes, start, stop):
    sides, changes = bitsets.pack_bits(sides), bitsets.pack_bits(changes)
    return (
        bitsets.count_preceding_bits(sides, WINDOW_SIZE),
        bitsets.count_bits_between(sides, start, stop),
        bitsets.unpack_bits(bitsets.find_skipped_changes(sides, changes), WINDOW_SIZE),
    )


@given(st.integers(0, 10**6), DENSITIES, DENSITIES)
def test_bitset_scans_equal_loops(seed, switch_density, change_density):
    rng = np.random.default_rng(seed)
    sides = np.cumsum(rng.random(WINDOW_SIZE) < switch_density) % 2 == 1
    changes = rng.random(WINDOW_SIZE) < change_density
    edges = np.sort(np.append(rng.integers(WINDOW_SIZE, size=NODE_COUNT - 1), [0, WINDOW_SIZE]))
    preceding, between, skipped = map(np.asarray, scan_bits(sides, changes, edges[:-1], edges[1:]))
    np.testing.assert_array_equal(preceding, np.cumsum(sides) - sides)
    np.testing.assert_array_equal(between, [part.sum() for part in np.split(sides, edges[1:-1])])
    previous = {}
    for index, side in enumerate(sides):
        if side in previous:
            assert skipped[index] == changes[previous[side] + 1 : index].any()
        previous[side] = index


@jax.jit
def reduce_segments(counts, values):
    batch = NodeBatch(size=NODE_COUNT, start=0 * counts, row_count=counts, buffer_index=0 * counts)
    segments = make_segments(batch, WINDOW_SIZE)
    return segments.reduce(jnp.sum, 0, values), segments.reduce(jnp.max, -1, values)


@given(
    st.lists(
        st.sampled_from([0, 1, 7, 8, 64, 512, WINDOW_SIZE]) | st.integers(0, WINDOW_SIZE),
        min_size=NODE_COUNT,
        max_size=NODE_COUNT,
    )
)
def test_segment_reductions_equal_numpy(stops):
    stops = np.sort(stops)
    values = np.random.default_rng(0).integers(1000, size=(WINDOW_SIZE, 2))
    sums, maxima = reduce_segments(np.diff(stops, prepend=0), values)
    parts = np.split(values, stops)[:-1]
    np.testing.assert_array_equal(sums, [part.sum(0) for part in parts])
    np.testing.assert_array_equal(maxima, [part.max(0, initial=-1) for part in parts])


def count_large_kernels(program, element_count):
    """The kernels of a compiled program that write at least `element_count` elements."""
    computations = program.as_text().split("\n\n")
    unfused = "".join(text for text in computations if not re.match(r"\s*%?(fused|wrapped)", text))
    shapes = re.findall(
        r"= \w+\[([\d,]+)\]\S* (?:fusion|copy|scatter|sort|reduce-window)\(", unfused
    )
    return sum(math.prod(map(int, shape.split(","))) >= element_count for shape in shapes)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the bounds are for XLA's CPU backend")
def test_a_level_makes_few_passes_over_the_sorted_columns(x64):
    shape = 1_000_000, 50
    X = jax.ShapeDtypeStruct(shape, "float32")
    y = jax.ShapeDtypeStruct(shape[:1], "float32")
    fit = partial(jaxreg.regression_tree, max_depth=10, sweep="vmap")
    program = jax.jit(fit).lower(X, y).compile()
    # Both count the presort and one level, with its search for missing values.
    assert 0 < count_large_kernels(program, math.prod(shape)) <= 18
    assert program.cost_analysis()["bytes accessed"] < 20e9
