import jax
import numpy as np
from scipy import stats

from jaxreg.numerics.distributions import compute_f_tail, compute_t_critical, compute_t_tail
from tests.support import assert_allclose

DF = np.array([1, 2, 3.5, 10, 100, 1e4, 1e7, np.inf])[:, None]


def test_t_is_accurate_far_into_the_tail(x64):
    t = np.array([0, 1e-6, 0.1, 1, 1.8, 2.5, 8, 30]) + np.zeros_like(DF)
    assert_allclose(jax.jit(compute_t_tail)(t, DF), 2 * stats.t.sf(t, DF), 1e-8)


def test_f_is_accurate_far_into_the_tail(x64):
    statistic = np.array([0.01, 0.9, 1, 1.2, 3, 6]) + np.zeros_like(DF[:-1])
    for top in (1.0, 4.0, 200.0):
        assert_allclose(
            jax.jit(compute_f_tail)(statistic, top, DF[:-1]),
            stats.f.sf(statistic, top, DF[:-1]),
            1e-6,
        )


def test_critical_values(x64):
    level = np.array([0.01, 0.5, 0.95, 0.999999]) + np.zeros_like(DF)
    assert_allclose(jax.jit(compute_t_critical)(level, DF), stats.t.isf((1 - level) / 2, DF), 1e-7)
