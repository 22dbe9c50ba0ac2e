"""Training and inference of a net on a fixed batch, beside its peer."""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import caffe
from benchmarks import subjects
from benchmarks.measuring import Table, repeated, scaled, share_of_limit
from caffe import models
from peers.graph import Graph


@dataclass
class Case:
    name: str
    project: models.Project
    peer: Callable[[caffe.Net], Any] = Graph
    scores: str = ""  # the blob that the peer gives, if not the net's output


def compare(
    title: str, cases: Iterable[Case], modes: Sequence[str], options: argparse.Namespace
) -> None:
    columns = ("qcaffe", *modes, "Speed-up", "Limit")
    table = Table(
        f"{title}: milliseconds for training, then for inference",
        "Net",
        "Batch",
        *columns,
        *columns,
    )
    for case in cases:
        solver = subjects.trainer(case.project)
        net = subjects.predictor(solver)
        shape, cells = net.blobs[net.inputs[0]].shape, list[object]()
        # Loose, since one gate or maximum may flip. The tests compare layers closely.
        if (
            error := subjects.output_error(
                net, case.peer(net).eval(), case.scores or net.outputs[0]
            )
        ) > 1e-2:
            sys.exit(f"{case.name}: the outputs differ from the peer's by {error:.1e}")
        net = subjects.predictor(solver)  # one that nobody has looked into
        for kind, subject, run in (
            ("Training", solver.net, solver.step),
            ("Inference", net, repeated(net.forward)),
        ):
            (ours,), theirs = subjects.beside_peer(
                [run], partial(case.peer, subject), modes, shape, subject is not net
            )
            cells += [
                *scaled([ours, *theirs], 1e3),
                table.ratio(kind, theirs, ours),
                share_of_limit(subject, ours, subject is not net),
            ]
        table.row(case.name, shape[0], *cells)
        if options.stages:
            subjects.print_stages(solver)
    table.finish()
