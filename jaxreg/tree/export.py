"""The export of a tree as nested rules, and in Graphviz's DOT language."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.core.reports import escape_control_characters, format_number

SIGNIFICANT_DIGITS = 12
INDENT = "    "


class TreeFormatter(NamedTuple):
    nodes: Any  # `Nodes` of NumPy arrays
    node_count: int
    feature_names: list[str]
    level_names: tuple[tuple[str, ...] | None, ...] | None
    classes: list[str] | None
    is_multioutput: bool
    digits: int = SIGNIFICANT_DIGITS

    def format_condition(self, node: int) -> str:
        """Format the condition that sends a row to the left child of `node`."""
        nodes = self.nodes
        name = escape_control_characters(self.feature_names[nodes.feature[node]])
        threshold = nodes.threshold[node]
        suffix = " or missing" if nodes.saw_missing[node] and nodes.missing_left[node] else ""
        if np.isinf(threshold):
            return f"{name} is not missing"
        if not np.isnan(threshold):
            return f"{name} <= {self._format_float(threshold)}{suffix}"
        levels = ", ".join(self._list_left_levels(node))
        return f"{name} in {{{levels}}}{suffix}" if levels else f"{name} is missing"

    def format_prediction(self, node: int) -> str:
        """Format the prediction of `node`."""
        value = np.asarray(self.nodes.value[node])
        if self.classes is None:
            label = "value"
            parts = [self._format_float(mean) for mean in value[:, 0]]
        else:
            label = "class"
            parts = [escape_control_characters(self.classes[index]) for index in value.argmax(1)]
        return f"{label}: [{', '.join(parts)}]" if self.is_multioutput else f"{label}: {parts[0]}"

    def _list_left_levels(self, node: int) -> list[str]:
        bits = np.asarray(self.nodes.levels[node])[:, None] >> np.arange(32, dtype="uint32") & 1
        names = self.level_names and self.level_names[self.nodes.feature[node]]
        if not names:
            return [str(index) for index in np.flatnonzero(bits)]
        indices = np.flatnonzero(bits.ravel()[: len(names)])
        return [escape_control_characters(names[index]) for index in indices]

    def _format_float(self, value: object) -> str:
        """Format a NumPy float, with no more digits than its dtype holds."""
        return format_number(float(str(value)), self.digits)


def format_rules(formatter: TreeFormatter) -> str:
    nodes = formatter.nodes
    lines = []
    stack = [(0, "")]  # instead of recursion, since a tree can be thousands of levels deep
    while stack:
        node, keyword = stack.pop()
        prefix = INDENT * int(nodes.depth[node]) + keyword
        if left := int(nodes.left[node]):
            lines.append(f"{prefix}if {formatter.format_condition(node)}")
            stack += [(left + 1, "else "), (left, "then ")]
        else:
            lines.append(
                f"{prefix}{{{formatter.format_prediction(node)}, samples: {nodes.samples[node]}}}"
            )
    return "\n".join(lines)


def format_dot(formatter: TreeFormatter) -> str:
    nodes = formatter.nodes
    lines = ["digraph tree {", f"{INDENT}node [shape=box];"]
    for node in range(formatter.node_count):
        left = int(nodes.left[node])
        parts = [formatter.format_condition(node)] if left else []
        parts += [formatter.format_prediction(node), f"samples: {nodes.samples[node]}"]
        label = "\\n".join(map(_escape_dot, parts))
        lines.append(f'{INDENT}{node} [label="{label}"];')
        if left:
            lines.append(f'{INDENT}{node} -> {left} [label="yes"];')
            lines.append(f'{INDENT}{node} -> {left + 1} [label="no"];')
    return "\n".join([*lines, "}"])


def _escape_dot(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
