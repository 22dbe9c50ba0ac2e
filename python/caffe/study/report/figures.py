"""The report's plots."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from caffe.study.report.anova import Model
from caffe.study.report.tukey import Comparison

STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # level names are text
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.hashsalt": "qcaffe",
}
_COLOURS = {"best": "#1f5fd6", "same": "#858585", "worse": "#d62f2f"}


def _panels(count: int, height: float = 2.6) -> tuple[Figure, Iterator[Any]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure((min(3.4 * columns + 0.6, 9), height * rows), layout="constrained")
    return figure, (figure.add_subplot(rows, columns, i + 1) for i in range(count))


def _legend(axes: Any, labels: list[str], title: str) -> None:
    axes.legend(axes.lines, labels, title=title, fontsize=8, title_fontsize=8)


def _draw_runs(axes: Any, rows: Iterable[Sequence[float]]) -> None:
    """Each row's runs are spread a little, so that equal ones stay apart."""
    points = [
        (value, row + 0.5 * ((i + 0.5) / len(values) - 0.5))
        for row, values in enumerate(rows)
        for i, value in enumerate(values)
    ]
    axes.plot(*zip(*points, strict=True), ".", ms=3, color="#1d232b", alpha=0.35, mew=0)


def each_run(cells: list[dict[str, Any]], response: str) -> Figure:
    """With each cell's mean and its 95% confidence interval."""
    table = pd.DataFrame(cells[:100])
    figure, (axes,) = _panels(1, 1 + 0.22 * len(table))
    figure.set_figwidth(6.5)
    _draw_runs(axes, table["values"])
    widths = stats.t.ppf(0.975, (table["runs"] - 1).clip(1)) * table["sd"] / table["runs"] ** 0.5
    axes.errorbar(
        table["mean"], table.index, xerr=widths.fillna(0), fmt="|", color=_COLOURS["best"]
    )
    axes.set_yticks(table.index, table["name"])
    axes.set(ylim=(len(table) - 0.4, -0.6), xlabel=response)
    return figure


def intervals(comparisons: list[Comparison], response: str) -> Figure:
    """The best group in blue, those that cannot be told from it in grey, and the rest in red."""
    rows = min(max(len(comparison.groups) for comparison in comparisons), 100)
    figure, panels = _panels(len(comparisons), 1 + 0.19 * rows)
    if len(comparisons) == 1:
        figure.set_figwidth(6.5)
    for comparison, axes in zip(comparisons, panels, strict=True):
        groups = comparison.groups[:rows]
        _draw_runs(axes, groups["values"])
        for standing, chosen in groups.groupby("standing"):
            colour = _COLOURS[str(standing)]
            axes.errorbar(
                chosen["mean"], chosen.index, xerr=chosen["half_width"], fmt="o", ms=4, color=colour
            )
        for sign in (-1, 1):
            axes.axvline(
                groups["mean"][0] + sign * groups["half_width"][0],
                color="#bbb",
                ls="--",
                lw=0.8,
                zorder=0,
            )
        axes.set_yticks(groups.index, groups["name"])
        axes.set(ylim=(len(groups) - 0.4, -0.6), xlabel=response, title=", ".join(comparison.term))
        axes.locator_params("x", nbins=5)
    return figure


def interactions(runs: pd.DataFrame, response: str, factors: list[str]) -> Figure:
    pairs = list(itertools.combinations(factors, 2))[:15]
    figure, panels = _panels(len(pairs))
    for pair, axes in zip(pairs, panels, strict=True):
        lines, across = sorted(pair, key=lambda name: runs[name].nunique())
        means = runs.pivot_table(response, across, lines, observed=True)
        axes.plot(range(len(means)), means.to_numpy(), "o-", ms=4)
        axes.set_xticks(range(len(means)), means.index)
        axes.set(xlabel=across, ylabel=response)
        _legend(axes, list(means.columns), lines)
    return figure


def assumptions(model: Model) -> Figure:
    figure, (normal, spread) = _panels(2, 3)
    (expected, ordered), (slope, intercept, _) = stats.probplot(model.residuals)
    normal.plot(expected, ordered, ".", ms=3)
    normal.plot(expected, slope * expected + intercept, color="#858585", lw=1)
    normal.set(xlabel="normal quantile", ylabel="residual", title="Normality")
    spread.plot(model.fitted, model.residuals, ".", ms=3)
    spread.axhline(0, color="#858585", lw=1)
    spread.set(xlabel="fitted value", ylabel="residual", title="Equal variance")
    return figure


def learning_curves(points: pd.DataFrame, factors: list[str], label: str) -> Figure:
    """The mean of the column _value at each epoch, for each level of each factor."""
    figure, panels = _panels(len(factors))
    for name, axes in zip(factors, panels, strict=True):
        means = points.pivot_table("_value", "_epoch", name, observed=True)
        axes.plot(means.index, means.to_numpy(), ".-" if len(means) < 30 else "-")
        axes.set(xlabel="epoch", ylabel=label)
        axes.locator_params("x", integer=True)
        _legend(axes, list(means.columns), name)
    return figure
