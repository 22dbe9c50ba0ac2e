"""Peak memory in training, at the usual batch size and at larger ones."""

import argparse
from functools import partial

from benchmarks import resnets, subjects
from benchmarks.measuring import Run, Table, peak_bytes, place
from benchmarks.whole_nets import Case
from caffe import models

BATCHES = {
    "mnist/FQReLU-QFC-1": 64,
    "cifar10/FQReLU-QIP-1": 100,
    "imagenet/resnet-26": 10,
    "imagenet/repaa-26": 4,  # so that the peer fits at ten times that
}


def _measure(name: str, batch: int, modes: list[str]) -> list[float]:
    case = (
        resnets.case_of(name, batch)
        if name in models.RESNETS
        else Case(name, subjects.from_deploy(models.build(name).deploy, batch))
    )
    net = subjects.trainer(case.project).net

    def peer(mode: str) -> Run:
        return subjects.peer_runs(lambda: case.peer(net), mode, net.blobs["data"].shape, True)[0]

    sizes = [peak_bytes(lambda: subjects.trainer(case.project).step)]
    sizes += [peak_bytes(partial(peer, mode)) for mode in modes]
    return [size / 2**20 for size in sizes]


def run(options: argparse.Namespace) -> None:
    modes = options.modes or (["eager", "tuned"] if place() == "cuda" else ["eager"])
    table = Table("MiB that training adds", "Model", "Batch", "qcaffe", *modes, "Share")
    _measure("mnist/FQReLU-QIP-1-4", 2, modes)  # so that no row pays for loading the libraries
    for name in options.models or BATCHES:
        for batch in (
            [options.batch] if options.batch else [BATCHES.get(name, 10) * n for n in (1, 3, 10)]
        ):
            ours, *theirs = _measure(name, batch, modes)
            table.row(name, batch, ours, *theirs, f"{ours / min(theirs):.0%}")
