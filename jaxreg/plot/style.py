"""Colors, labels, axes and scatter layers that all the plots share."""

__lazy_modules__ = ["matplotlib.pyplot"]

from collections.abc import Sequence
from functools import cache

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.pyplot import figure
from matplotlib.text import Text

from jaxreg.core.reports import escape_control_characters

type FigureSize = tuple[float, float]  # width and height in inches

# The Okabe-Ito palette, which is distinguishable with color vision deficiency.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
POINT_COLOR = "#666666"
GUIDE_COLOR = "#999999"
DENSITY_COLORMAP = LinearSegmentedColormap.from_list("density", ["#b0b0b0", "#000000"])
MAX_SCATTER_POINTS = 5000
HISTOGRAM_BIN_COUNTS = (170, 120)  # along x and y
MAX_LABEL_LENGTH = 36
CJK_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "Yu Gothic", "IPAexGothic", "IPAGothic")
FIRST_CJK_CHARACTER = "\u2e80"


def get_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def create_figure(size: FigureSize | None = None) -> Figure:
    return figure(figsize=size, layout="constrained")


def prepare_axes(ax: Axes | None, size: FigureSize | None = None) -> Axes:
    """Return `ax`, or new axes of `size`, without the top and right spines."""
    ax = create_figure(size).subplots() if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def finalize_axes(ax: Axes, **properties: object) -> Axes:
    """Set `properties` on `ax`, and add fallback fonts to any text with CJK characters."""
    ax.set(**properties)
    for text in ax.findobj(Text):
        if max(text.get_text(), default="") >= FIRST_CJK_CHARACTER:
            text.set_fontfamily([*matplotlib.rcParams["font.family"], *_find_cjk_fonts()])
    return ax


@cache
def _find_cjk_fonts() -> list[str]:
    return [name for name in CJK_FONTS if name in get_font_names()]


def escape_label(label: object) -> str:
    """Truncate and escape user text.

    matplotlib parses text between dollar signs as mathtext, and omits a legend entry that starts
    with an underscore.
    """
    text = escape_control_characters(str(label))
    if len(text) > MAX_LABEL_LENGTH:
        half_length = MAX_LABEL_LENGTH // 2
        text = f"{text[:half_length]}…{text[1 - half_length :]}"
    prefix = " " if text.startswith("_") else ""
    return prefix + text.replace("$", r"\$")


def get_size_for_rows(row_count: int) -> FigureSize:
    return 6.4, 1.2 + 0.26 * row_count


def set_row_labels(ax: Axes, names: Sequence[str]) -> None:
    """Label the y axis with `names`, from the top down."""
    ax.set_yticks(range(len(names)), map(escape_label, names))
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def add_legend_above(ax: Axes, handles: Sequence[Artist] | None = None) -> None:
    """Add a legend outside the data area, so that it covers no points."""
    ax.legend(
        handles=handles, frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=5,
        borderaxespad=0, columnspacing=1.2, handlelength=1.4, fontsize="small",
    )  # fmt: skip


def draw_points(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Draw the finite points, as a 2D histogram if there are more than MAX_SCATTER_POINTS."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    x = np.asarray(x, float)[is_finite]
    y = np.asarray(y, float)[is_finite]
    if len(x) > MAX_SCATTER_POINTS:
        _draw_histogram(ax, x, y)
        return
    size, alpha = (16, 0.8) if len(x) < 200 else (9, 0.5)
    ax.scatter(x, y, s=size, color=POINT_COLOR, alpha=alpha, linewidths=0, rasterized=len(x) > 500)


def _draw_histogram(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Shade the bins on a log scale and mask the empty ones, so that one outlier is visible."""
    x_bin_count, y_bin_count = HISTOGRAM_BIN_COUNTS
    x_edges, x_bins = _assign_bins(x, x_bin_count)
    y_edges, y_bins = _assign_bins(y, y_bin_count)
    counts = np.bincount(y_bins * x_bin_count + x_bins, minlength=x_bin_count * y_bin_count)
    grid = np.ma.masked_equal(counts.reshape(y_bin_count, x_bin_count), 0)
    ax.use_sticky_edges = False
    ax.pcolormesh(
        x_edges, y_edges, grid, cmap=DENSITY_COLORMAP, norm=LogNorm(1), rasterized=True, zorder=0.9
    )


def _assign_bins(values: np.ndarray, bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges of equal-width bins, and the bin index of each value."""
    minimum = values.min()
    span = np.ptp(values) or 1
    edges = np.linspace(minimum, minimum + span, bin_count + 1)
    indices = ((values - minimum) * (bin_count / span)).astype(int)
    return edges, np.minimum(indices, bin_count - 1)
