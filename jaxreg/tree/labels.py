"""Class labels of any type, and their encoding as class indices."""

import jax
import numpy as np
from jaxtyping import Bool

from jaxreg.core.arrays import ArrayInput
from jaxreg.core.validation import check_count
from jaxreg.runtime.dispatch import is_concrete
from jaxreg.runtime.sharding import to_host

MAX_FRACTIONAL_CLASSES = 32  # more distinct floats than this suggest a regression target


def find_present_rows(row_count: int, *factors: object) -> Bool[np.ndarray, " n"]:
    """Mask out the rows where one of `factors`, the weights and counts, is known to be zero.

    A factor that is traced or has the wrong size is ignored, and so are all if no row remains.
    """
    is_present = np.ones(row_count, bool)
    for factor in factors:
        if factor is not None and not _is_traced(factor):
            values = to_host(factor).ravel()
            if len(values) == row_count:
                is_present &= values != 0
    return is_present | ~is_present.any()


def encode_classes(
    y: ArrayInput, weights: ArrayInput, n_classes: int | None, counts: ArrayInput = None
) -> tuple[ArrayInput, np.ndarray]:
    """Return `y` as class indices, and the sorted labels of the rows of positive weight.

    If `n_classes` is given, `y` already holds class indices.
    """
    if n_classes is not None:
        return y, np.arange(check_count("n_classes", n_classes, 1))
    if isinstance(y, jax.Array) and _is_traced(y):
        if y.dtype == bool:
            return y, np.array([False, True])
        raise ValueError(
            "Inside jit or vmap, pass n_classes, with y as class indices from 0 to n_classes - 1."
        )

    labels = to_host(y)
    is_present = np.ones(labels.shape, bool)
    if labels.ndim:
        is_present[~find_present_rows(len(labels), weights, counts)] = False
    is_missing = (_find_missing_labels(labels) | np.ma.getmask(y)) & is_present
    if np.any(is_missing):
        row = np.argwhere(is_missing)[0, 0]
        raise ValueError(f"y has no label at row {row}. Drop the row, or give it weight zero.")
    classes = _sort_classes(labels[is_present])
    indices = np.zeros(labels.shape, "int32")
    indices[is_present] = np.searchsorted(classes, labels[is_present])
    return indices, classes


def _is_traced(values: object) -> bool:
    return isinstance(values, jax.Array) and not is_concrete(values)


def _sort_classes(labels: np.ndarray) -> np.ndarray:
    try:
        classes = np.unique(labels)
    except TypeError:
        raise TypeError(
            "y mixes labels of types that cannot be ordered; convert them to strings."
        ) from None
    has_many_floats = classes.dtype.kind == "f" and len(classes) > MAX_FRACTIONAL_CLASSES
    if has_many_floats and (classes != np.floor(classes)).any():
        raise ValueError(
            f"y has {len(classes):,} distinct values, not all of them integers; "
            "use regression_tree for a continuous target."
        )
    return classes


def _find_missing_labels(labels: np.ndarray) -> np.ndarray:
    if labels.dtype == object:
        return np.frompyfunc(_is_missing, 1, 1)(labels).astype(bool)
    return labels != labels


def _is_missing(label: object) -> bool:
    is_equal = label == label  # false for NaN, and not a boolean at all for pandas' NA
    return label is None or not (is_equal is True or is_equal is np.True_)
