"""Factorial studies: train every combination of some factors, and analyse the results."""

from collections.abc import Sequence
from pathlib import Path

from caffe.study.design import Design
from caffe.study.estimate import estimate_seconds
from caffe.study.loading import load_design
from caffe.study.scheduling import Resources, run
from caffe.support.files import StrPath

__all__ = ["Design", "Resources", "estimate_seconds", "load_design", "run", "write_report"]


def write_report(
    results: StrPath,
    out: StrPath,
    response: str | None = None,
    factors: Sequence[str] = (),
    goal: str | None = None,
) -> Path:
    """Analyse a study folder or a CSV file, and return the path of report.html.

    `goal` is "highest" or "lowest".
    """
    from caffe.study.report.page import write

    return write(Path(results), Path(out), response, factors, goal)
