"""caffe predict."""

import argparse
import io
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from caffe._core import Error
from caffe.cli.devices import choose_device
from caffe.cli.model_flags import open_model
from caffe.engine.runner import Arrays
from caffe.models.feeding import Items
from caffe.models.model import Model
from caffe.support.files import replacing
from caffe.support.logs import LogStream
from caffe.support.tables import csv_rows

MOST_COLUMNS = 10_000

Batches = Iterator[tuple[Sequence[int], Arrays]]


def _with_bar(batches: Batches, total: int) -> Batches:
    from rich import progress

    from caffe.support.bars import new_bar

    with new_bar(progress.MofNCompleteColumn(), progress.TimeRemainingColumn(), "left") as bar:
        task, drawn = bar.add_task("", total=total), 0.0
        for indices, results in batches:
            if is_due := time.monotonic() > drawn + 0.1:
                drawn = time.monotonic()
            bar.update(task, completed=indices[-1] + 1, refresh=is_due)
            yield indices, results


def _is_classifier(model: Model) -> bool:
    name, *others = model.outputs
    last = next(node for node in reversed(model.net.graph.nodes) if name in node.param.top)
    is_vector = np.prod(model.net.blobs[name].shape[2:]) == 1
    gives_chances = last.type == "Softmax" or (
        last.type == "Sigmoid" and last.name.endswith("_prob")
    )
    return bool(not others and is_vector and (gives_chances or model.classes))


def _best_classes(
    model: Model, items: Items, batches: Batches, top: int
) -> Iterator[Iterable[Any]]:
    yield [("file", "class", "probability")]
    names = model.classes
    for indices, results in batches:
        (scores,) = (values.reshape(len(indices), -1) for values in results.values())
        best = np.argsort(-scores, 1, kind="stable")[:, :top].tolist()
        yield [
            (items.name(index), names[c] if c < len(names) else c, float(f"{own[c]:.7g}"))
            for index, own, classes in zip(indices, scores, best, strict=True)
            for c in classes
        ]


def _values(items: Items, batches: Batches) -> Iterator[Iterable[Any]]:
    header = None
    for indices, results in batches:
        rows = {name: values.reshape(len(indices), -1) for name, values in results.items()}
        widths = {name: values.shape[1] for name, values in rows.items()}
        if sum(widths.values()) > MOST_COLUMNS or header not in (None, widths):
            raise Error(
                "the model's output is too large, or too varied, for a table. Give --out FILE.npy"
            )
        if header is None:
            header = widths
            yield [
                [
                    "file",
                    *(
                        f"{name}[{i}]" if n > 1 else name
                        for name, n in widths.items()
                        for i in range(n)
                    ),
                ]
            ]
        for index, values in zip(indices, np.hstack(list(rows.values())).tolist(), strict=True):
            yield [[items.name(index), *(float(f"{value:.7g}") for value in values)]]


def _write_array(model: Model, batches: Batches, file: IO[bytes]) -> None:
    parts = [results[model.outputs[0]] for _, results in batches]
    if len(model.outputs) > 1 or len({part.shape[1:] for part in parts}) > 1:
        raise Error("an .npy file takes one output of one shape. Use Model.predict in Python")
    np.save(file, np.concatenate(parts))


@contextmanager
def _printing(at_the_end: bool) -> Iterator[IO[bytes]]:
    """Rows would tear a bar on the same terminal."""
    stream = io.BytesIO() if at_the_end else sys.stdout.buffer
    try:
        yield stream
    finally:
        if isinstance(stream, io.BytesIO) and at_the_end:
            sys.stdout.buffer.write(stream.getvalue())
        sys.stdout.flush()


def predict(options: argparse.Namespace) -> None:
    """Run a trained model on files and folders."""
    if options.top < 1:
        raise Error(f"--top must be at least 1, not {options.top}")
    out = options.out
    if out and out.is_file() and out.suffix.lower() not in (".csv", ".npy", ".txt"):
        raise Error(f"{out} exists, and is no table. Give --out a name that ends in .csv")
    if out and out.exists() and any(Path(x).exists() and out.samefile(x) for x in options.paths):
        raise Error(f"{out} is one of the inputs")
    choose_device(options)
    model = open_model(options)
    is_paired = len(model.inputs) > 1
    inputs = model.items(*(options.paths if is_paired else [options.paths]))
    items, failures, in_array = inputs[0], list[Error](), out and out.suffix.lower() == ".npy"

    def report(error: Error) -> None:
        failures.append(error)
        LogStream().write(f"caffe: {error}\n")

    batches = model.batches(*inputs, on_error=None if in_array else report)
    if has_bar := LogStream().isatty():
        batches = _with_bar(batches, len(items))
    with replacing(out) if out else _printing(has_bar and sys.stdout.isatty()) as file:
        if in_array:
            _write_array(model, batches, file)
        elif _is_classifier(model):
            file.writelines(map(csv_rows, _best_classes(model, items, batches, options.top)))
        else:
            file.writelines(map(csv_rows, _values(items, batches)))
    if out:
        print(f"Wrote {out}, for {len(items) - len(failures):,} items")
    if failures:
        raise Error(f"{len(failures)} of {len(items)} files could not be read, and are left out")
