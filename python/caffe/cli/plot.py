"""caffe plot: curves from a training log, qcaffe's or Caffe's."""

import argparse
import csv
import re
from collections import defaultdict
from pathlib import Path

from caffe._core import Error
from caffe.support.files import read_bytes, read_lines, write_new
from caffe.support.tables import from_cell, to_csv
from caffe.training import record
from caffe.training.curves import MARK, Curves, picture

_COLUMNS = ["log", "net", "name", "iteration", "value"]

_NUMBER = r"([-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf))"
_ITERATION = re.compile(r"\] Iteration (\d+)(?:, Testing net \(#(\d+)\))?")
_SOLVER_VALUE = re.compile(rf"\] Iteration \d+.*, (loss|lr) = {_NUMBER}")
_OUTPUT = re.compile(rf"(Train|Test) net output #(\d+): (.+?) = {_NUMBER}")


def _read_metrics(path: Path, lines: list[tuple[int, str]]) -> Curves:
    curves: Curves = defaultdict(dict)
    for number, line in lines:
        try:
            iteration, net, name, value = map(from_cell, next(csv.reader([line])))
            curves[net, name][int(iteration)] = float(value)
        except (ValueError, csv.Error):
            raise Error(f"{path}:{number}: this is no row of {', '.join(record.COLUMNS)}") from None
    return curves


def _read_log(lines: list[tuple[int, str]]) -> Curves:
    curves: Curves = defaultdict(dict)
    first_elements: dict[tuple[str, str], int] = {}
    iteration, test_net = 0, "test"
    for _, line in lines:
        if match := _ITERATION.search(line):
            iteration = int(match[1])
            test_net = {None: test_net, "0": "test"}.get(match[2], f"test {match[2]}")
        if match := _SOLVER_VALUE.search(line):
            curves["solver", match[1]][iteration] = float(match[2])
        elif match := _OUTPUT.search(line):
            net, name = "train" if match[1] == "Train" else test_net, match[3]
            element = int(match[2]) - first_elements.setdefault((net, name), int(match[2]))
            curves[net, f"{name}[{element}]" if element else name][iteration] = float(match[4])
    vectors = {(net, name[:-3]) for net, name in curves if name.endswith("[1]")}
    return {(k[0], k[1] + "[0]" * (k in vectors)): points for k, points in curves.items()}


def read_curves(path: Path) -> Curves:
    lines = read_lines(path)
    is_table = lines and lines[0][1] == ",".join(record.COLUMNS)
    if not (curves := _read_metrics(path, lines[1:]) if is_table else _read_log(lines)):
        raise Error(
            f"{path} has no training log lines. Give the _metrics.csv or _run.log beside a run's "
            "snapshots"
        )
    return curves


def _table(logs: dict[Path, Curves]) -> bytes:
    rows = (
        (str(path), *key, *point)
        for path, curves in logs.items()
        for key, points in curves.items()
        for point in points.items()
    )
    return to_csv(_COLUMNS, rows)


def plot(options: argparse.Namespace) -> None:
    """Draw the curves in training logs or metrics, and write them as CSV."""
    logs = {path: read_curves(path) for path in options.logs}
    drawing = options.out or Path(f"{options.logs[0]}.png")
    table = options.csv or drawing.with_suffix(".csv")
    for path, flag, mark in (
        (drawing, "out", MARK.encode()),
        (table, "csv", to_csv(_COLUMNS, [])),
    ):
        if path.resolve() in {log.resolve() for log in logs}:
            raise Error(f"{path} is one of the logs")
        if not getattr(options, flag) and path.exists() and mark not in read_bytes(path, 1000):
            raise Error(f"{path} exists, and is not an earlier plot's. Name a file with --{flag}")
    drawn = picture({str(path): curves for path, curves in logs.items()}, drawing.suffix[1:])
    for path, content in ((drawing, drawn), (table, _table(logs))):
        write_new(path, content, overwrite=True)
        print(f"Wrote {path}")
