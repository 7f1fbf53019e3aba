"""Small data sets that need no download."""

from importlib.resources import files
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Dataset(NamedTuple):
    """A feature matrix and a target, with their names."""

    X: Float[np.ndarray, "n p"]
    y: Float[np.ndarray, " n"]
    feature_names: tuple[str, ...]
    target_name: str


def boston(target: str = "RM") -> Dataset:
    """506 census tracts: `target`, and the other features. The price, MEDV, is never a feature.

    From Harrison and Rubinfeld (1978), "Hedonic housing prices and the demand for clean air".
    Column B encodes its authors' assumption that racial segregation raises prices, so use this
    table to check methods and not to draw conclusions.

    Args:
        target: The name of the column to return as y.

    Returns:
        The data set, in float64.

    Raises:
        ValueError: `target` is not a column name.
    """
    header, *lines = files(__name__).joinpath("boston.csv").read_text("ascii").splitlines()
    columns = dict(zip(header.split(","), np.loadtxt(lines, delimiter=",").T, strict=True))
    if target not in columns:
        raise ValueError(f"target must be one of {', '.join(columns)}, not {target!r}.")
    names = tuple(name for name in columns if name not in (target, "MEDV"))
    X = np.stack([columns[name] for name in names], axis=1)
    return Dataset(X=X, y=columns[target], feature_names=names, target_name=target)


def noisy_sine() -> Dataset:
    """80 points on a sine curve, with uniform noise added to every fifth.

    Returns:
        The data set, with one feature, sorted by it.
    """
    rng = np.random.RandomState(1)
    X = np.sort(5 * rng.rand(80, 1), axis=0)
    y = np.sin(X[:, 0])
    y[::5] += 3 * (0.5 - rng.rand(16))
    return Dataset(X=X, y=y, feature_names=("x",), target_name="y")
