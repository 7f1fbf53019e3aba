"""Conversion of a plot's arguments to NumPy arrays with column names."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxreg.core.arrays import ArrayInput
from jaxreg.core.precision import with_x64
from jaxreg.core.results import Result
from jaxreg.core.validation import check_prediction_input, get_column_names, get_feature_labels
from jaxreg.formula import columns
from jaxreg.formula.model import Model
from jaxreg.formula.types import FitResult

type ColumnKey = int | str  # an index or a name


class PlotData(NamedTuple):
    X: Float[np.ndarray, "n p"]
    y: np.ndarray  # labels, for a classifier
    feature_names: list[str]
    target_name: str


def get_numeric_columns(
    data: ArrayInput, names: Sequence[str] | None
) -> tuple[Float[np.ndarray, "n p"], list[str]]:
    """Return a matrix and its column names. For a table, `names` selects the columns."""
    if not (isinstance(data, Mapping) or get_column_names(data)):
        matrix = np.asarray(data, float).reshape(len(data), -1)
        return matrix, get_feature_labels(names, matrix.shape[1])
    table = columns.select_columns(data, names or columns.list_column_names(data))
    names = names or [
        name
        for name, column in table.items()
        if columns.is_numeric(column) or columns.is_boolean(column)
    ]
    if not names:
        raise ValueError(f"data has no numeric column among {list(table.columns[:20])}.")
    return np.array([columns.convert_to_floats(table[name], name) for name in names]).T, list(names)


def get_column_index(column: ColumnKey, names: list[str]) -> int:
    if isinstance(column, Integral) and -len(names) <= int(column) < len(names):
        return int(column) % len(names)
    if column not in names:
        raise ValueError(f"There is no numeric column {column!r}, only {', '.join(names[:20])}.")
    return names.index(str(column))


def unwrap_fit[T: Result](model: T | Model) -> T:
    """Return `model`, or the fit of a formula model. It must be unbatched, with one target."""
    fit: FitResult = model.fit if isinstance(model, Model) else model
    fit._require_single("A plot")
    if getattr(fit, "is_multioutput", False) or np.ndim(getattr(fit, "params", 0)) > 1:
        raise ValueError(
            f"A plot needs a fit of one target; this {type(fit).__name__} has several."
        )
    return fit


def prepare_plot_data(model: Result | Model, X: ArrayInput, y: ArrayInput) -> PlotData:
    """Validate X and y against the fit. For a formula model, `X` is the table and `y` is unused."""
    fit: FitResult = unwrap_fit(model)
    target_name = getattr(y, "name", None) or "y"
    if isinstance(model, Model):
        X, y, _ = model.arrays(X)
        if hasattr(fit, "classes"):
            y = fit.classes[y.astype(int)]
        target_name = model.design.responses[0].text
    elif y is None:
        raise TypeError("y is None. Pass y as well as X, or a model from jaxreg.fit and its table.")
    p = fit.n_features if hasattr(fit, "n_features") else fit.coef.shape[-1]
    X, _ = with_x64(check_prediction_input)(X, p, fit.feature_names)
    y = np.ravel(y)
    if len(X) != len(y):
        raise ValueError(f"X has {len(X)} rows but y has {len(y)}.")
    return PlotData(
        X=np.asarray(X, float),
        y=y,
        feature_names=get_feature_labels(fit.feature_names, p),
        target_name=str(target_name),
    )
