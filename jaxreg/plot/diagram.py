"""The node-link diagram of a tree."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from jaxreg.formula.model import Model
from jaxreg.plot.inputs import unwrap_fit
from jaxreg.plot.style import GUIDE_COLOR, escape_label, finalize_axes, get_color, prepare_axes
from jaxreg.tree.export import TreeFormatter
from jaxreg.tree.tree import Tree

MAX_DIAGRAM_DEPTH = 6
MAX_LINE_LENGTH = 17
NODE_WIDTH_EMS = 11.5
LEVEL_HEIGHT_EMS = 8.5
FONT_SIZE = 9
POINTS_PER_INCH = 72


def tree_diagram(
    tree: Tree | Model,
    *,
    max_depth: int = 3,
    feature_names: Sequence[str] | None = None,
    class_names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the top levels of a tree. Rows that satisfy a node's condition go left.

    Args:
        tree: A tree of one target.
        max_depth: The deepest level to draw, at most 6. A truncated subtree is a dashed box.
        feature_names: Labels to use instead of the tree's feature names.
        class_names: Labels to use instead of the tree's classes.
        ax: The axes to draw on, or None to create a figure.

    Returns:
        The axes.

    Raises:
        ValueError: `max_depth` is out of range, the number of names is wrong, or the fit failed.
    """
    if not 0 <= max_depth <= MAX_DIAGRAM_DEPTH:
        raise ValueError(
            f"max_depth must be from 0 to {MAX_DIAGRAM_DEPTH}, not {max_depth}; use to_dot() for "
            "more levels."
        )
    fit = unwrap_fit(tree)
    formatter = fit._make_formatter("tree_diagram", feature_names, class_names)._replace(digits=4)
    nodes = formatter.nodes
    x_positions, terminal_nodes = _compute_layout(nodes.left, nodes.depth, max_depth)
    level_count = 1 + max(nodes.depth[node] for node in x_positions)

    size_ems = np.array([NODE_WIDTH_EMS * len(terminal_nodes), LEVEL_HEIGHT_EMS * level_count])
    ax = prepare_axes(ax, tuple(size_ems * FONT_SIZE / POINTS_PER_INCH + 0.3))
    size_points = np.array(ax.bbox.size) / ax.figure.dpi * POINTS_PER_INCH
    font_size = min(FONT_SIZE + 1, *(size_points / size_ems * 1.15))
    for node, x in x_positions.items():
        is_terminal = node in terminal_nodes
        if not is_terminal:
            left = int(nodes.left[node])
            child_xs = (x_positions[left], x_positions[left + 1])
            _draw_edges(ax, x, child_xs, int(nodes.depth[node]), font_size)
        _draw_node(ax, formatter, node, x, is_terminal, font_size)
    ax.set_axis_off()
    return finalize_axes(ax, xlim=(-0.5, len(terminal_nodes) - 0.5), ylim=(level_count - 0.5, -0.5))


def _compute_layout(
    left_children: np.ndarray, depths: np.ndarray, max_depth: int
) -> tuple[dict[int, float], list[int]]:
    """Return the x coordinate of each drawn node, and the nodes drawn without children.

    Those are one unit apart, and each other node is centered above its children.
    """
    x_positions: dict[int, float] = {}
    terminal_nodes: list[int] = []

    def assign_position(node: int) -> float:
        left = int(left_children[node])
        if left and depths[node] < max_depth:
            x_positions[node] = (assign_position(left) + assign_position(left + 1)) / 2
        else:
            x_positions[node] = float(len(terminal_nodes))
            terminal_nodes.append(node)
        return x_positions[node]

    assign_position(0)
    return x_positions, terminal_nodes


def _draw_edges(
    ax: Axes, x: float, child_xs: tuple[float, float], depth: int, font_size: float
) -> None:
    """Connect a node to its children. Only the root's edges are labeled."""
    for child_x, label in zip(child_xs, ("yes", "no"), strict=True):
        ax.plot([x, child_x], [depth, depth + 1], color=GUIDE_COLOR, lw=1)
        if depth == 0:
            box = {"color": "white", "pad": 1}
            midpoint = (x + child_x) / 2
            ax.text(midpoint, 0.5, label, size=font_size, ha="center", va="center", bbox=box)


def _draw_node(
    ax: Axes, formatter: TreeFormatter, node: int, x: float, is_terminal: bool, font_size: float
) -> None:
    nodes = formatter.nodes
    text = formatter.format_prediction(node) if is_terminal else formatter.format_condition(node)
    if not is_terminal:
        text = text.replace("<= ", "≤\u00a0")
    lines = textwrap.wrap(text, MAX_LINE_LENGTH, max_lines=4, placeholder=" …")
    row_count = int(nodes.samples[node])
    label = "\n".join([*map(escape_label, lines), f"{row_count:,} row{'s' * (row_count != 1)}"])
    box = {
        "boxstyle": "round,pad=0.35",
        "facecolor": _compute_fill_color(formatter, node) if is_terminal else "white",
        "edgecolor": "#444444",
        "linestyle": "--" if is_terminal and nodes.left[node] else "-",
    }
    ax.text(x, int(nodes.depth[node]), label, size=font_size, ha="center", va="center", bbox=box)


def _compute_fill_color(formatter: TreeFormatter, node: int) -> tuple[float, ...]:
    """Return a tint light enough for black text. It darkens with the class share or the mean."""
    values = formatter.nodes.value[: formatter.node_count, 0]
    intensity = values[node].max()
    if formatter.classes is None:
        intensity = (intensity - values.min()) / (np.ptp(values) or 1)
    base_color = np.array(to_rgb(get_color(int(values[node].argmax()))))
    return tuple(1 - (0.05 + 0.4 * intensity) * (1 - base_color))
