"""Tukey's honestly significant differences between pooled groups, as the paper takes them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import interpolate, stats

from caffe.study.report.anova import ALPHA, Term

_SMALLEST_P = 1e-10  # SciPy's integral is no more exact than this
_GRID_POINTS = 40


@dataclass
class Comparison:
    term: Term
    groups: pd.DataFrame  # name, mean, count, half_width, standing and values; best first
    pairs: pd.DataFrame  # group1, group2, difference, p, lower, upper and significant
    goal: str

    @property
    def best(self) -> str:
        return str(self.groups["name"].iloc[0])

    @property
    def like_best(self) -> list[str]:
        return list(self.groups["name"][self.groups["standing"] == "same"])

    def difference(self, first: str, second: str) -> tuple[float, float]:
        """The first mean less the second, and its p-value."""
        pairs = self.pairs.set_index(["group1", "group2"])
        sign, key = (
            (1, (first, second)) if (first, second) in pairs.index else (-1, (second, first))
        )
        row: Any = pairs.loc[key]
        return sign * float(row["difference"]), float(row["p"])


def _p_values(ranges: Any, groups: int, df: int) -> Any:
    """Each value is a double integral, so many are interpolated from a few."""
    if len(ranges) <= _GRID_POINTS:
        return np.maximum(stats.studentized_range.sf(ranges, groups, df), _SMALLEST_P)
    grid = np.sinh(np.linspace(0, np.arcsinh(max(ranges.max(), 1) / 4), _GRID_POINTS)) * 4
    exact = np.maximum(stats.studentized_range.sf(grid, groups, df), _SMALLEST_P)
    return np.exp(interpolate.PchipInterpolator(grid, np.log(exact))(ranges))


def compare(
    runs: pd.DataFrame, response: str, term: Term, lowest: bool = False
) -> Comparison | None:
    """None if the groups have no spread to compare against. Unequal sizes follow Kramer."""
    by_group = runs.groupby(list(term), observed=True)[response]
    groups = by_group.agg(["mean", "count", list])
    groups = groups.iloc[np.argsort(groups["mean"].to_numpy() * (lowest or -1), kind="stable")]
    names = np.array([", ".join(np.atleast_1d(key)) for key in groups.index], object)
    means = groups["mean"].to_numpy()
    counts = groups["count"].to_numpy()
    df = len(runs) - len(groups)
    squares = float(((runs[response] - by_group.transform("mean")) ** 2).sum())
    if len(groups) < 2 or df < 1 or squares <= 1e-24 * (runs[response] ** 2).sum():
        return None

    critical = float(stats.studentized_range.ppf(1 - ALPHA, len(groups), df))
    first, second = np.triu_indices(len(groups), 1)
    differences = means[first] - means[second]
    errors = np.sqrt(squares / df / 2 * (1 / counts[first] + 1 / counts[second]))
    significant = abs(differences) > critical * errors
    pairs = {
        "group1": names[first],
        "group2": names[second],
        "difference": differences,
        "p": _p_values(abs(differences) / errors, len(groups), df),
        "lower": differences - critical * errors,
        "upper": differences + critical * errors,
        "significant": significant,
    }
    table = {
        "name": names,
        "mean": means,
        "count": counts,
        # Two groups of equal size differ exactly when their intervals do not overlap.
        "half_width": critical * np.sqrt(squares / df / counts) / 2,
        "standing": ["best", *np.where(significant[first == 0], "worse", "same")],
        "values": groups["list"].to_numpy(),
    }
    return Comparison(
        term, pd.DataFrame(table), pd.DataFrame(pairs), "lowest" if lowest else "highest"
    )
