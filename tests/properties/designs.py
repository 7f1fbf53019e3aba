"""Seeded data of a few fixed shapes, since each new shape costs a compilation."""

from typing import NamedTuple

import jax
import numpy as np
from hypothesis import strategies as st

SHAPES = {"tall": (40, 5), "square": (12, 11), "wide": (12, 30)}
TARGET_COUNT = 2


class Dataset(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    ridge: np.float64


@st.composite
def draw_dataset(draw, shape, defects=("none", "collinear", "constant", "zero weights")):
    row_count, column_count = SHAPES[shape]
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    X = rng.normal(size=(row_count, column_count)) + rng.integers(-3, 4, column_count)
    weights = rng.uniform(0.3, 3, row_count)
    match draw(st.sampled_from(defects)):
        case "collinear":
            X[:, -1] = 2 * X[:, 0]
        case "constant":
            X[:, 1] = 3
        case "zero weights":
            weights[rng.permutation(row_count)[:3]] = 0
    X *= 2.0 ** (draw(st.sampled_from([0, 1])) * rng.integers(-4, 5, column_count))
    y = rng.normal(size=(row_count, TARGET_COUNT)) + X[:, :1] / X[:, 0].std()
    return Dataset(X, y, weights, np.float64(draw(st.sampled_from([0, 0.3]))))


def solve_by_pseudoinverse(X, y, weights, ridge):
    """NumPy's parameters, with the least norm of the slopes, as an array of shape (k, 1 + p)."""
    x_mean, y_mean = (np.average(a, 0, weights) for a in (X, y))
    root_weights = np.sqrt(weights)[:, None]
    left, singular, right = np.linalg.svd(root_weights * (X - x_mean), full_matrices=False)
    inverse = np.where(singular > 1e-11 * singular[0], singular / (singular**2 + ridge + 1e-300), 0)
    slopes = right.T @ (inverse[:, None] * (left.T @ (root_weights * (y - y_mean))))
    return np.vstack([y_mean - x_mean @ slopes, slopes]).T


def get_results(fit, names):
    return {name: getattr(fit, name) for name in names}


def assert_results_close(actual, expected, tolerance=1e-7):
    """Each array, relative to its largest finite element. NaN must match NaN."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, values), reference in pairs:
        magnitude = np.abs(np.nan_to_num(reference, posinf=0, neginf=0)).max(initial=0)
        np.testing.assert_allclose(
            values, reference, rtol=0, atol=tolerance * magnitude + 1e-11, err_msg=str(path)
        )
