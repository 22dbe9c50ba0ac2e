"""caffe predict."""

import argparse
import io
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from caffe._core import Error
from caffe.cli import drawing
from caffe.cli.answers import Answers, answers_for
from caffe.cli.devices import choose_device
from caffe.cli.model_flags import open_model
from caffe.models.feeding import Items
from caffe.models.model import Model
from caffe.models.passes import Rows
from caffe.support.files import replacing
from caffe.support.logs import LogStream
from caffe.support.tables import csv_rows

_ARRAYS = (".npy", ".npz")

Batches = Iterator[tuple[Sequence[int], Rows]]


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


def _write_arrays(
    model: Model, items: Items, batches: Batches, file: IO[bytes], alone: bool
) -> None:
    """An .npy file of the one output, or an .npz file of each and of the items' names."""
    if model.finds_boxes or (alone and len(model.outputs) > 1):
        raise Error(
            f"this model's results go in {'a .csv' if model.finds_boxes else 'an .npz'} file"
        )
    parts = [results for _, results in batches]
    try:
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in model.outputs}
    except ValueError:
        raise Error("the results differ in shape. Use --draw, or Model.predict in Python") from None
    if alone:
        np.save(file, arrays[model.outputs[0]])
    else:
        np.savez(file, **{"files": np.array(items.names)} | arrays)  # type: ignore[arg-type]


def _write_table(answers: Answers, batches: Batches, file: IO[bytes]) -> None:
    for number, (indices, results) in enumerate(batches):
        rows = answers.rows(indices, results)
        file.write(csv_rows(rows if number else [answers.header, *rows]))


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
    if out and out.is_file() and out.suffix.lower() not in (".csv", ".txt", *_ARRAYS):
        raise Error(f"{out} exists, and is no table. Give --out a name that ends in .csv")
    if out and out.exists() and any(Path(x).exists() and out.samefile(x) for x in options.paths):
        raise Error(f"{out} is one of the inputs")
    choose_device(options)
    model = open_model(options)
    is_paired = len(model.inputs) > 1
    inputs = model.items(*(options.paths if is_paired else [options.paths]))
    items, failures, in_array = inputs[0], list[Error](), out and out.suffix.lower() in _ARRAYS

    def report(error: Error) -> None:
        failures.append(error)
        LogStream().write(f"caffe: {error}\n")

    batches = model.batches(*inputs, on_error=None if in_array else report)
    answers = answers_for(model, items, options.top, options.threshold)
    if options.draw:
        batches = drawing.drawn(batches, answers, options.draw)
    if has_bar := LogStream().isatty():
        batches = _with_bar(batches, len(items))
    with replacing(out) if out else _printing(has_bar and sys.stdout.isatty()) as file:
        if in_array:
            _write_arrays(model, items, batches, file, out.suffix.lower() == ".npy")
        else:
            _write_table(answers, batches, file)
    if out:
        print(f"Wrote {out}, for {len(items) - len(failures):,} items")
    if failures:
        raise Error(f"{len(failures)} of {len(items)} files could not be read, and are left out")
