"""CART by exhaustive search, in exact fractions wherever the criterion allows."""

import math
from fractions import Fraction
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np


class Split(NamedTuple):
    child_impurity: Fraction | float  # the sum over both children, times their weights
    feature: int
    is_left: np.ndarray


def compute_weighted_impurity(y, weights, criterion):
    """The impurity times the total weight. `y` and `weights` must be integers."""
    total = int(weights.sum())
    if criterion == "mse":
        return int(weights @ y**2) - Fraction(int(weights @ y) ** 2, total)
    counts = [int(weights[y == label].sum()) for label in np.unique(y)]
    if criterion == "gini":
        return total - Fraction(sum(count**2 for count in counts), total)
    if criterion == "error":
        return total - max(counts)
    return -sum(count * math.log2(count / total) for count in counts)


def enumerate_thresholds(x):
    """Yield the mask of the left child of each split, in the order of the tie rule."""
    is_missing = np.isnan(x)
    values = np.unique(x[~is_missing])
    yield from (x <= low for low in values)
    if is_missing.any():
        yield from ((x <= low) | is_missing for low, _ in pairwise(values))


def enumerate_subsets(x):
    x = np.nan_to_num(x, nan=-1)
    levels = np.unique(x)
    for size in range(1, len(levels) // 2 + 1):
        yield from (np.isin(x, subset) for subset in combinations(levels, size))


def find_best_split(
    X, y, weights, criterion="mse", min_samples_leaf=1, enumerate_splits=enumerate_thresholds
):
    best = None
    for feature in range(X.shape[1]):
        for is_left in enumerate_splits(X[:, feature]):
            if min(is_left.sum(), (~is_left).sum()) < min_samples_leaf:
                continue
            impurity = sum(
                compute_weighted_impurity(y[mask], weights[mask], criterion)
                for mask in (is_left, ~is_left)
            )
            if best is None or impurity < best.child_impurity - 1e-11:
                best = Split(child_impurity=impurity, feature=feature, is_left=is_left)
    return best


def grow_tree(
    X, y, weights, criterion="mse", max_depth=99, min_samples_leaf=1, min_samples_split=2
):
    """Return each node's feature and row indices, in breadth-first order."""
    queue = [(np.flatnonzero(weights), 0)]
    nodes = []
    for rows, depth in queue:
        split = None
        if depth < max_depth and len(rows) >= min_samples_split and len(set(y[rows])) > 1:
            split = find_best_split(X[rows], y[rows], weights[rows], criterion, min_samples_leaf)
        nodes.append((split.feature if split else -1, rows))
        if split:
            queue += [(rows[mask], depth + 1) for mask in (split.is_left, ~split.is_left)]
    return nodes
