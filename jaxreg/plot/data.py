"""Plots of data without a fit."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from jaxreg.core.arrays import ArrayInput
from jaxreg.linear.correlation import correlation
from jaxreg.plot.inputs import ColumnKey, get_column_index, get_numeric_columns
from jaxreg.plot.style import draw_points, escape_label, finalize_axes, prepare_axes, set_row_labels

MAX_ANNOTATED_COLUMNS = 16
MAX_LABELED_COLUMNS = 45


def correlations(
    data: ArrayInput, *, names: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a heat map of Pearson correlations, over the rows with no missing value.

    Args:
        data: A matrix, a table or a mapping of columns.
        names: The column names of a matrix, or the columns to use from a table.
        ax: The axes to draw on, or None to create a figure.

    Returns:
        The axes.

    Raises:
        ValueError: `data` has no numeric column, or no complete row.
    """
    X, names = get_numeric_columns(data, names)
    p = len(names)
    is_complete = np.isfinite(X).all(1)
    if not is_complete.any():
        raise ValueError(f"No row of data has a value in all {p} columns; select some with names=.")
    matrix = np.asarray(correlation(X, weights=None if is_complete.all() else is_complete))

    height = min(3 + 0.3 * p, 10)
    ax = prepare_axes(ax, (height + 1, height))
    image = ax.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1)
    ax.figure.colorbar(image, ax=ax, shrink=0.7, label="correlation")
    ax.spines[:].set_visible(False)
    if p <= MAX_LABELED_COLUMNS:
        set_row_labels(ax, names)
        labels = map(escape_label, names)
        ax.set_xticks(range(p), labels, rotation=50, ha="right", rotation_mode="anchor")
        ax.tick_params(length=0, labelsize="small")
    if p <= MAX_ANNOTATED_COLUMNS:
        _annotate_correlations(ax, matrix)
    return finalize_axes(ax)


def _annotate_correlations(ax: Axes, matrix: Float[np.ndarray, "p p"]) -> None:
    font_size = 9 if len(matrix) < 9 else 7
    for (row, column), value in np.ndenumerate(matrix):
        text = "" if np.isnan(value) else f"{value:z.2f}".replace("0.", ".").replace("-", "−")
        color = "white" if abs(value) > 0.6 else "black"
        ax.text(column, row, text, ha="center", va="center", color=color, fontsize=font_size)


def scatter(
    data: ArrayInput,
    x: ColumnKey,
    y: ColumnKey,
    *,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one column against another, as a 2D histogram above 5,000 rows.

    Args:
        data: A matrix, a table or a mapping of columns.
        x: The name or index of the column on the x axis.
        y: The name or index of the column on the y axis.
        names: The column names of a matrix, or the columns to use from a table.
        ax: The axes to draw on, or None to create a figure.

    Returns:
        The axes.

    Raises:
        ValueError: `x` or `y` is not a numeric column of `data`.
    """
    X, names = get_numeric_columns(data, names)
    x_index = get_column_index(x, names)
    y_index = get_column_index(y, names)
    ax = prepare_axes(ax)
    draw_points(ax, X[:, x_index], X[:, y_index])
    return finalize_axes(
        ax, xlabel=escape_label(names[x_index]), ylabel=escape_label(names[y_index])
    )
