"""Puts the analysis together as report.html, with its tables and plots as files."""

import base64
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from caffe._core import Error
from caffe.study.presets import FACTORS
from caffe.study.report import anova, figures, methods, paper, tukey, wording
from caffe.study.report.results import Results, read_results
from caffe.support.files import read_bytes, write_new
from caffe.support.tables import to_csv

_RIVALS_OF_BASELINES = 5


@dataclass
class _Plots:
    folder: Path

    def add(self, name: str, figure: Figure) -> str:
        """Save a plot as PDF and SVG, and return it as a data URL."""
        stem = re.sub(r"[^\w-]+", "-", name)[:100]
        for kind in ("pdf", "svg"):
            figure.savefig(
                content := io.BytesIO(),
                format=kind,
                metadata={"CreationDate" if kind == "pdf" else "Date": None},
            )
            write_new(self.folder / f"{stem}.{kind}", content.getvalue(), overwrite=True)
        return f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"


def _cell_names(table: pd.DataFrame, columns: list[str]) -> "pd.Series[str]":
    return pd.Series(
        [", ".join(filter(None, map(str, row))) for row in table[columns].to_numpy()],
        table.index,
        dtype=str,
    )


def _against_baselines(results: Results) -> tuple[tukey.Comparison | None, list[str]]:
    if results.baselines.empty:
        return None, []
    runs, baselines, response = results.runs, results.baselines, results.response
    ours = pd.DataFrame({"cell": _cell_names(runs, results.factors), "y": runs[response]})
    labels = [name for name in dict.fromkeys(["model", *results.factors]) if name in baselines]
    theirs = pd.DataFrame({"cell": _cell_names(baselines, labels), "y": baselines[response]})
    means = ours.groupby("cell")["y"].mean()
    best = (-means if results.lowest else means).nlargest(_RIVALS_OF_BASELINES).index
    rivals = pd.concat([ours[ours["cell"].isin(best)], theirs])
    return tukey.compare(rivals, "y", ("cell",), results.lowest), list(theirs["cell"])


def _cell_table(results: Results, preset: str | None) -> list[dict[str, Any]]:
    keys = ["model", paper.INIT] if preset else results.factors
    published = paper.published(preset) if preset else {}
    rows: list[dict[str, Any]] = []
    for table in (results.runs, results.baselines):
        by = keys if table is results.runs or preset else list(dict.fromkeys(["model", *keys]))
        for key, runs in table.groupby(by, observed=True) if len(table) else ():
            name = [x for x in map(str, key) if x]
            row = {
                "name": ", ".join(name),
                "runs": len(runs),
                "mean": runs[results.response].mean(),
                "sd": runs[results.response].std(),
                "values": list(runs[results.response]),
            }
            if results.study:
                columns = {
                    "train": f"train_{results.measure}",
                    "final": f"final_test_{results.measure}",
                }
                columns |= {"weights": "weights", "epoch": "epoch"}
                row |= {key: runs[column].mean() for key, column in columns.items()}
                row |= {"epoch_sd": runs["epoch"].std(), "diverged": runs["diverged"].sum()}
            rows.append(row | {"paper": published.get(tuple(name))})
    return sorted(rows, key=lambda row: row["mean"], reverse=not results.lowest)


def _curve_points(results: Results, folder: Path) -> pd.DataFrame:
    curves = {
        name: pd.read_csv(folder / "runs" / name / "curve.csv") for name in results.runs["run"]
    }
    points: pd.DataFrame = pd.concat(curves, names=["run"]).reset_index()
    column = f"test_{results.measure}"
    points = points[["run", "epoch", column]]
    points = points[points["epoch"] > 0].rename(columns={"epoch": "_epoch", column: "_value"})
    return points.merge(results.runs[["run", *results.factors]], on="run")


def _paper_section(results: Results, preset: str, plots: _Plots) -> dict[str, Any]:
    evidence = paper.Evidence(results)
    is_complete = (
        len(results.runs.groupby(list(FACTORS), observed=True)) == 48
        and results.baselines[paper.INIT].nunique() == 2
    )
    terms: dict[str, list[anova.Term]] = {
        "mnist": [(paper.INIT, paper.WEIGHTS), (paper.ACTIVATION, paper.WEIGHTS)],
        "cifar10": [(paper.ACTIVATION, paper.INIT, paper.WEIGHTS)],
    }
    shown = [
        (f"figure-{3 if preset == 'mnist' else 5}{'ab'[i]}", [term])
        for i, term in enumerate(terms[preset])
    ]
    shown.append(("figure-6", [(paper.INIT,), (paper.WEIGHTS,)]))
    images = []
    for name, group in shown:
        if comparisons := [c for term in group if (c := evidence.compare(*term))]:
            images.append(plots.add(name, figures.intervals(comparisons, results.response)))
    return {
        "claims": paper.check_claims(preset, evidence, is_complete),
        "images": images,
        "anova": evidence.anova.full,
    }


def _write_table(path: Path, table: pd.DataFrame) -> None:
    rows = table.astype(object).where(table.notna(), None).to_numpy()
    write_new(path, to_csv(map(str, table), rows), overwrite=True)


def _number_format(results: Results, column: str) -> wording.Format:
    is_share = "accuracy" in column.lower() and results.runs[column].between(0, 1).all()
    return lambda value: (
        "\N{EN DASH}" if math.isnan(value) else f"{value:.2%}" if is_share else f"{value:.4g}"
    )


def _analyse(results: Results, out: Path) -> dict[str, Any]:
    runs = results.runs
    response = results.response
    plots = _Plots(out / "plots")
    value = _number_format(results, response)
    compare = partial(tukey.compare, runs, response, lowest=results.lowest)
    analysis = anova.analyse(runs, response, results.factors)
    model, findings, images = analysis.reduced, [], dict[str, Any]()
    comparisons: list[tukey.Comparison] = []
    checks = {}
    if model:
        factors = [term[0] for term in model.terms if len(term) == 1]
        singles = [c for name in factors if (c := compare((name,)))]
        kept = [term for term in model.highest_terms() if len(term) > 1]
        combined = {term: compare(term) for term in (*kept, tuple(factors)) if len(term) > 1}
        comparisons = [*singles, *filter(None, combined.values())]
        if cells := combined.get(tuple(factors)):
            findings.append(wording.best_group(cells, value))
        findings += [wording.main_effect(model, comparison, value) for comparison in singles]
        if analysis.full and len(analysis.full.terms[-1]) > 1:
            findings.append(wording.interactions(model))
        checks = anova.check_assumptions(runs, response, factors, model)
        images["factors"] = singles and plots.add("factors", figures.intervals(singles, response))
        images["groups"] = [
            (c, plots.add(f"groups-{i}-{'-'.join(c.term)}", figures.intervals([c], response)))
            for i, c in enumerate(comparisons[len(singles) :], start=1)
        ]
        images["interactions"] = factors[1:] and plots.add(
            "interactions", figures.interactions(runs, response, factors)
        )
        images["assumptions"] = plots.add("assumptions", figures.assumptions(model))

    rivals, baselines = _against_baselines(results)
    if rivals:
        findings.append(wording.against_baseline(rivals, baselines, value))
        images["baseline"] = plots.add("baselines", figures.intervals([rivals], response))
    if results.folder and len(points := _curve_points(results, results.folder)):
        images["curves"] = plots.add(
            "learning-curves",
            figures.learning_curves(points, results.factors, f"test {results.measure}"),
        )

    empty = pd.DataFrame(columns=["term", "df", "sum_sq", "F", "p"])
    _write_table(out / "anova.csv", analysis.full.table if analysis.full else empty)
    pairs = [c.pairs.assign(term=":".join(c.term)) for c in (*comparisons, *filter(None, [rivals]))]
    table = pd.concat(pairs) if pairs else pd.DataFrame(columns=["term"])
    _write_table(out / "tukey.csv", table[["term", *table.columns.drop("term")]])

    is_papers = (response, results.factors) == (paper.RESPONSE, list(FACTORS))
    preset = results.study.get("preset") if is_papers else None
    table_of_cells = _cell_table(results, preset)
    images["runs"] = plots.add("runs", figures.each_run(table_of_cells, response))
    return {
        "results": results,
        "methods": methods.describe(results),
        "best": "lowest" if results.lowest else "highest",
        "measured": results.study and _number_format(results, f"test_{results.measure}"),
        "study": results.study,
        "findings": findings,
        "cautions": [*results.notes, *analysis.notes, *wording.assumptions(checks)],
        "analysis": analysis,
        "checks": checks,
        "cells": table_of_cells,
        "images": images,
        "preset": preset,
        "paper": preset and _paper_section(results, preset, plots),
        "value": value,
        "p_value": wording.p_value,
    }


def _refuse_other_files(source: Path, out: Path) -> None:
    """A report replaces only an earlier report."""
    starts = {
        "report.html": b"<title>Study: ",
        "anova.csv": b"term,df,sum_sq",
        "tukey.csv": b"term",
    }
    present = [out / name for name in starts if (out / name).exists()]
    for file in present:
        if file.resolve() == source.resolve() or starts[file.name] not in read_bytes(file, 1000):
            raise Error(f"{file} exists, and is not part of a report. Choose another --out")
    if not present and out != source / "report" and any(out.glob("plots/*.[ps][dv][fg]")):
        raise Error(f"{out / 'plots'} has pictures that are not a report's. Choose another --out")


def write(
    source: Path, out: Path, response: str | None, factors: Sequence[str], goal: str | None
) -> Path:
    _refuse_other_files(source, out)
    with matplotlib.rc_context(figures.STYLE):
        context = _analyse(read_results(source, response, factors, goal), out)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    page = templates.get_template("report.html.j2").render(context)
    write_new(out / "report.html", page.encode(), overwrite=True)
    return out / "report.html"
