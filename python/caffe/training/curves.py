"""Draws learning curves."""

import io
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from caffe._core import Error

# The points of each curve, by net and name. An element of a vector is called NAME[INDEX].
Curves = dict[tuple[str, str], dict[int, float]]

MARK = "caffe plot"

_MOST_PANELS, _MOST_LABELS = 12, 24
_ELEMENT = re.compile(r"\[\d+\]$")


def _draw_panel(axes: Any, lines: list[tuple[str, bool, dict[int, float]]]) -> None:
    for _, is_test, points in lines:
        axes.plot(list(points), list(points.values()), marker="." if is_test else "")
    if len(lines) <= _MOST_LABELS:
        labels, is_long = [line[0] for line in lines], len(lines) > _MOST_LABELS // 3
        legend = axes.legend(axes.lines, labels, fontsize=8 - 2 * is_long, ncols=1 + is_long)
        for label in legend.get_texts():
            label.set_parse_math(False)
    axes.grid(alpha=0.3)


def picture(runs: Mapping[str, Curves], extension: str, dpi: int = 150) -> bytes:
    """A panel for each output, with a line for each run, net and element."""
    from matplotlib.figure import Figure

    panels = defaultdict(list)
    for run, curves in runs.items():
        for (net, name), points in curves.items():
            if net == "train" and ("solver", name) in curves:
                continue  # the solver's is weighted and smoothed
            output = _ELEMENT.sub("", name)
            label = f"{run}: " * (len(runs) > 1) + net.replace("solver", "train")
            is_test = net not in ("train", "solver")
            panels[output].append((label + name[len(output) :], is_test, points))
    shown = list(panels)[:_MOST_PANELS]
    columns = min(len(shown), 3)
    rows = -(-len(shown) // columns)
    figure = Figure((4.2 * columns, 3.2 * rows), layout="constrained")
    for index, name in enumerate(shown, start=1):
        axes = figure.add_subplot(rows, columns, index, xlabel="iteration")
        axes.set_title(name, parse_math=False)
        _draw_panel(axes, panels[name])
    try:
        figure.savefig(
            content := io.BytesIO(),
            format=extension,
            dpi=dpi,
            metadata={"Software": MARK} if extension == "png" else None,
        )
    except ValueError as error:
        raise Error(str(error)) from None
    return content.getvalue()
