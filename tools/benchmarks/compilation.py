"""Compiling a training iteration's GPU kernels with an empty cache. It needs no GPU."""

import argparse
import os
import tempfile
import time
from unittest import mock

import caffe
from benchmarks import study, subjects
from benchmarks.measuring import Table
from caffe import _core, models
from caffe.engine import device
from caffe.engine.nvrtc import Compiler
from cards import CARDS

MODELS = ("mnist/FQReLU-QFC-1", "cifar10/FQReLU-QIP-1", "imagenet/resnet-26", "imagenet/repaa-26")


def _seconds(project: models.Project, card: _core.GpuProperties) -> float:
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, CAFFE_KERNEL_DIR=empty),
    ):
        with device.using(_core.cuda_backend(-1, card, True, Compiler(card.architecture))):
            solver = caffe.get_solver(subjects.write(project))
        start = time.perf_counter()
        solver._core.run([0.1] * 4)  # step() would wait for an iteration to be counted
        return time.perf_counter() - start


def run(options: argparse.Namespace) -> None:
    study.invent_data()
    table = Table("Seconds", "Model", *CARDS)
    for name in options.models or MODELS:
        if name in models.RESNETS:
            project = subjects.from_deploy(models.build(name).deploy, options.batch or 64)
        else:
            project = study.project_of(name, options.batch)
        table.row(name, *(_seconds(project, card) for card in CARDS.values()))
