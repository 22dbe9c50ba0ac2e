"""From the start of a process to its import, and to its first iteration."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import study, subjects
from benchmarks.measuring import Table, place

# Eager, which starts sooner than any other mode. It makes its batch up instead of loading a set.
PEER = """
import torch
from torch import nn
from peers.layers import FQReLU, QuaternionConv as Conv
from peers.modes import training_step
pool = nn.AvgPool2d(3, 2, ceil_mode=True)
model = nn.Sequential(Conv(4, 64, 5), FQReLU(), pool, Conv(64, 64, 5), FQReLU(), pool,
                      Conv(64, 128, 5), FQReLU(), nn.Flatten(), nn.Linear(128, 10))
training_step(model, "eager", "{}", (100, 4, 32, 32))()
"""


def _seconds(*arguments: str, cold: bool = False) -> float:
    times = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as empty:
            search = os.pathsep.join(
                filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
            )
            variables = (
                os.environ | {"PYTHONPATH": search} | ({"CAFFE_KERNEL_DIR": empty} if cold else {})
            )
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, *arguments], env=variables, check=True, capture_output=True
            )
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def run(_: argparse.Namespace) -> None:
    study.invent_data()
    solver = subjects.write(study.project_of("cifar10/FQReLU-QIP-1"))
    solver.write_text(solver.read_text().replace("max_iter: 0", "max_iter: 1"))
    train = subjects.train_arguments(solver)
    table = Table("Seconds", "Until", "qcaffe", "PyTorch", "Speed-up")
    first = _seconds("-c", PEER.format(place()))
    for name, ours, theirs in (
        ("The import", _seconds("-c", "import caffe"), _seconds("-c", "import torch")),
        ("One iteration of cifar10/FQReLU-QIP-1", _seconds(*train), first),
        ("The same with no cached kernels", _seconds(*train, cold=True), first),
    ):
        table.row(name, ours, theirs, f"{theirs / ours:.1f}x")
