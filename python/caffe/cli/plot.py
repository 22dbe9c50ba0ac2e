"""caffe plot: curves from a training log, qcaffe's or Caffe's."""

import argparse
import io
import re
from collections import defaultdict
from pathlib import Path

from caffe._core import Error
from caffe.support.files import read_bytes, read_lines, write_new
from caffe.support.tables import to_csv

# The points of each curve, by net and name.
Curves = dict[tuple[str, str], dict[int, float]]

_COLUMNS = ["log", "net", "name", "iteration", "value"]
_MARK = "caffe plot"

_NUMBER = r"([-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf))"
_ITERATION = re.compile(r"\] Iteration (\d+)(?:, Testing net \(#(\d+)\))?")
_SOLVER_VALUE = re.compile(rf"\] Iteration \d+.*, (loss|lr) = {_NUMBER}")
_OUTPUT = re.compile(rf"(Train|Test) net output #(\d+): (.+?) = {_NUMBER}")


def read_curves(path: Path) -> Curves:
    curves: Curves = defaultdict(dict)
    first_elements: dict[tuple[str, str], int] = {}
    iteration, test_net = 0, "test"
    for _, line in read_lines(path):
        if match := _ITERATION.search(line):
            iteration = int(match[1])
            test_net = {None: test_net, "0": "test"}.get(match[2], f"test {match[2]}")
        if match := _SOLVER_VALUE.search(line):
            curves["solver", match[1]][iteration] = float(match[2])
        elif match := _OUTPUT.search(line):
            net, name = "train" if match[1] == "Train" else test_net, match[3]
            element = int(match[2]) - first_elements.setdefault((net, name), int(match[2]))
            curves[net, f"{name}[{element}]" if element else name][iteration] = float(match[4])
    if not curves:
        raise Error(f"{path} has no training log lines. Save them with: caffe train ... 2> LOG")
    return curves


def _table(logs: dict[Path, Curves]) -> bytes:
    rows = (
        (str(path), *key, *point)
        for path, curves in logs.items()
        for key, points in curves.items()
        for point in points.items()
    )
    return to_csv(_COLUMNS, rows)


def _picture(logs: dict[Path, Curves], extension: str) -> bytes:
    from matplotlib.figure import Figure

    names = list(
        dict.fromkeys(name for curves in logs.values() for _, name in curves if "[" not in name)
    )[:12]
    columns = min(len(names), 3)
    rows = -(-len(names) // columns)
    figure = Figure((4.2 * columns, 3.2 * rows), layout="constrained")
    for index, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, columns, index, xlabel="iteration")
        axes.set_title(name, parse_math=False)
        labels = []
        for path, curves in logs.items():
            for net, points in (
                (key[0], points) for key, points in curves.items() if key[1] == name
            ):
                if net == "solver" and ("train", name) in curves:
                    continue  # the CSV has both
                axes.plot(list(points), list(points.values()), marker="." if "test" in net else "")
                labels.append(f"{path}: {net}" if len(logs) > 1 else net)
        for label in axes.legend(axes.lines, labels).get_texts():
            label.set_parse_math(False)
        axes.grid(alpha=0.3)
    try:
        figure.savefig(
            content := io.BytesIO(),
            format=extension,
            dpi=150,
            metadata={"Software": _MARK} if extension == "png" else None,
        )
    except ValueError as error:
        raise Error(str(error)) from None
    return content.getvalue()


def plot(options: argparse.Namespace) -> None:
    """Draw the curves in training logs, and write them as CSV."""
    logs = {path: read_curves(path) for path in options.logs}
    picture = options.out or Path(f"{options.logs[0]}.png")
    table = options.csv or picture.with_suffix(".csv")
    for path, flag, mark in (
        (picture, "out", _MARK.encode()),
        (table, "csv", to_csv(_COLUMNS, [])),
    ):
        if path.resolve() in {log.resolve() for log in logs}:
            raise Error(f"{path} is one of the logs")
        if not getattr(options, flag) and path.exists() and mark not in read_bytes(path, 1000):
            raise Error(f"{path} exists, and is not an earlier plot's. Name a file with --{flag}")
    for path, content in ((picture, _picture(logs, picture.suffix[1:])), (table, _table(logs))):
        write_new(path, content, overwrite=True)
        print(f"Wrote {path}")
