"""The second paper's families at 224 pixels."""

import argparse
from functools import partial

import caffe
from benchmarks import subjects
from benchmarks.measuring import place
from benchmarks.whole_nets import Case, compare
from caffe import models
from peers.resnets import ResNet


def _peer(name: str, _: caffe.Net) -> ResNet:
    return ResNet(name, 224, 1000)


def case_of(name: str, batch: int) -> Case:
    return Case(
        name, subjects.from_deploy(models.build(name).deploy, batch), partial(_peer, name), "fc"
    )


def run(options: argparse.Namespace) -> None:
    names = options.models or [name for name in models.RESNETS if name.endswith("26")]
    batches = [options.batch] if options.batch else [10, 64] if place() == "cuda" else [10]
    compare(
        "ResNets",
        (case_of(n, b) for n in names for b in batches),
        options.modes or ["eager", "tuned"],
        options,
    )
