"""HTML for the widgets of `widgets.js`: a scatter plot, and sliders for a line through it."""

import html
import json
from collections.abc import Sequence
from importlib.resources import files

import numpy as np
from jaxtyping import Float

from jaxreg.core.arrays import ArrayInput
from jaxreg.plot.inputs import ColumnKey, get_column_index, get_numeric_columns

MAX_EMBEDDED_ROWS = 1500
MAX_EMBEDDED_COLUMNS = 40
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"
)


class Explorer:
    """A widget that a notebook displays. `html` is a complete document, to write to a file."""

    def __init__(self, page: str) -> None:
        self.html = page

    def _repr_html_(self) -> str:
        style = "width:100%;max-width:760px;height:680px;border:0"
        source = html.escape(self.html)
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def explorer(
    data: ArrayInput, x: ColumnKey = 0, y: ColumnKey = 1, *, names: Sequence[str] | None = None
) -> Explorer:
    """Build sliders for a line, which show its residual sum of squares beside the minimum.

    Args:
        data: A matrix, a table or a mapping of columns.
        x: The name or index of the column on the x axis.
        y: The name or index of the column on the y axis.
        names: The column names of a matrix, or the columns to use from a table.

    Returns:
        An `Explorer`, which needs no network access and no running kernel.

    Raises:
        ValueError: `x` or `y` is not a numeric column of `data`.
    """
    X, names = get_numeric_columns(data, names)
    selected_indices = (get_column_index(x, names), get_column_index(y, names))
    script = render_script(X, names, selected_indices)
    return Explorer(render_page("Line explorer", render_widget("explorer"), script))


def render_widget(widget_id: str) -> str:
    return f'<div class="widget" id="{widget_id}"></div>'


def render_script(
    X: Float[np.ndarray, "n p"], names: list[str], selected_indices: tuple[int, int]
) -> str:
    """Return the widgets' script, with a sample of rows to draw and moments of all the rows."""
    indices_by_priority = list(dict.fromkeys([*selected_indices, *range(len(names))]))
    column_indices = sorted(indices_by_priority[:MAX_EMBEDDED_COLUMNS])
    X = X[:, column_indices].astype(float, copy=False)
    is_finite = np.isfinite(X)
    means = np.where(is_finite, X, 0).sum(0) / np.maximum(is_finite.sum(0), 1)
    centered = np.where(is_finite, X - means, 0)
    indicators = is_finite.astype(float)
    sample_size = min(len(X), MAX_EMBEDDED_ROWS)
    sample = np.sort(np.random.default_rng(0).choice(len(X), sample_size, replace=False))
    data = {
        "names": [names[index] for index in column_indices],
        "selected": [column_indices.index(index) for index in selected_indices],
        "columns": np.where(is_finite[sample], X[sample], np.array(None)).T.tolist(),
        "means": means.tolist(),
        # Entry [i][j] sums over the rows in which columns i and j are both finite.
        "count": (indicators.T @ indicators).tolist(),
        "sum": (centered.T @ indicators).tolist(),
        "squares": ((centered**2).T @ indicators).tolist(),
        "products": (centered.T @ centered).tolist(),
    }
    literal = json.dumps(data).replace("<", r"\u003c")  # a name could contain </script>
    return f"<script>const DATA = {literal};\n{_read_asset('widgets.js')}</script>"


def render_page(title: str, body: str, script: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{html.escape(title)}</title><style>{_read_asset('page.css')}</style></head>\n"
        f"<body>{body}{script}</body></html>\n"
    )


def _read_asset(name: str) -> str:
    return files("jaxreg.plot").joinpath(name).read_text("utf-8")
