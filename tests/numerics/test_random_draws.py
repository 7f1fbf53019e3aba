import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg.numerics.random_draws import draw_integers, draw_permutation
from jaxreg.numerics.sampling import draw_counts, make_sampling_units


@pytest.mark.parametrize("is_x64", [False, True])
def test_shuffle_is_independent_of_padding_and_precision(is_x64):
    key = jax.random.key(3)
    expected = np.argsort(jax.random.bits(key, (2000,), "uint32"), stable=True)
    with jax.enable_x64(is_x64):
        padded = np.asarray(jax.jit(draw_permutation, static_argnums=1)(key, 2048))
    np.testing.assert_array_equal(padded[padded < 2000], expected)


@pytest.mark.parametrize("limit", [7, 65_537, 10**9])
def test_draws_from_an_offset_continue_the_sequence(limit):
    key = jax.random.key(limit)
    expected = jax.random.randint(key, (96,), 0, limit, "uint32")[32:]
    np.testing.assert_array_equal(draw_integers(key, 64, jnp.int32(limit), jnp.int32(32)), expected)


def test_draws_of_counted_rows_equal_those_of_repeated_rows():
    key, counts = jax.random.key(0), np.array([9000, 0, 1, 700, 0])
    draw = jax.jit(lambda counts: draw_counts(key, make_sampling_units(counts)))
    copies = np.asarray(draw(np.ones(counts.sum(), bool)))
    expected = np.bincount(np.repeat(np.arange(5), counts), copies, minlength=5)
    np.testing.assert_array_equal(draw(counts), expected)


@pytest.mark.parametrize("limit", [1, 3, 49, 10_000, 65_521, 2**16])
def test_draw_integers_equals_randint(limit, x64):
    key, size = jax.random.key(limit), 2**16
    drawn = jax.jit(draw_integers, static_argnums=1)(key, size, jnp.int32(limit))
    assert (drawn == jax.random.randint(key, (size,), 0, limit, "uint32")).all()
