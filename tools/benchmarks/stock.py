"""Caffe's own models. --models takes their prototxts, as FILE=C,H,W if they have a data layer."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import caffe
from benchmarks import subjects
from benchmarks.measuring import Table, repeated, scaled, seconds_each
from benchmarks.whole_nets import Case, compare
from caffe.engine.description import Description
from caffe.export.deployed import without_training
from caffe.proto import caffe_pb2


def case_of(model: str, options: argparse.Namespace) -> Case:
    path, _, given = model.partition("=")
    description = Description.read(options.folder / path)
    shape = [int(size) for size in given.split(",") if size]
    layers = [
        layer
        for layer, _ in without_training(
            description, description.state(caffe.TEST, None, None), shape
        )
    ]
    for layer in layers:
        layer.ClearField("batch_norm_param")  # so that training measures the batch
        for own in (
            own
            for field, own in layer.ListFields()
            if field.name in ("convolution_param", "inner_product_param")
        ):
            own.weight_filler.type = "xavier"
    batch = options.batch or (64 if layers[0].input_param.shape[0].dim[-1] <= 64 else 8)
    return Case(Path(path).stem, subjects.from_deploy(caffe_pb2.NetParameter(layer=layers), batch))


def _bvlc_seconds(options: argparse.Namespace, training: bool) -> float:
    """Of the passes alone, without the solver's update."""
    model, phase, line = (
        ("train_test", "TRAIN", "Forward-Backward")
        if training
        else ("deploy", "TEST", "Forward pass")
    )
    command = [
        options.folder / options.bvlc / "caffe",
        "time",
        f"--model=subject/{model}.prototxt",
        f"--phase={phase}",
        "--iterations=3",
    ]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return float(re.findall(rf"Average {line}: (\S+) ms", log)[0]) / 1e3


def run(options: argparse.Namespace) -> None:
    if not options.models:
        sys.exit(__doc__)
    cases = [case_of(model, options) for model in options.models]
    compare("Stock nets", cases, options.modes or ["eager"], options)
    if not options.bvlc:
        return
    table = Table(
        "Milliseconds for training, then for inference",
        "Net",
        *("qcaffe", "BVLC Caffe", "Speed-up") * 2,
    )
    for case in cases:
        solver, cells = subjects.trainer(case.project), list[object]()
        times = seconds_each(solver.step, repeated(subjects.predictor(solver).forward))
        for kind, ours in zip(("Training", "Inference"), times, strict=True):
            theirs = _bvlc_seconds(options, kind == "Training")
            cells += [*scaled([ours, theirs], 1e3), table.ratio(kind, [theirs], ours)]
        table.row(case.name, *cells)
    table.finish()
