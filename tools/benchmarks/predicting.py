"""`caffe predict` on a folder of JPEGs, from process start, beside a PyTorch script; and what the
whole training recipe and array sources cost.

--photos takes class folders of JPEGs, which are linked to as often as --files takes.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

import caffe
from benchmarks.measuring import Table, scaled, seconds_each
from caffe import models
from caffe.data import folders, named
from peers import predict
from peers.graph import Graph

MODELS = ("cifar10/FQReLU-QIP-1", "imagenet/resnet-18")


def _seconds(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start


def _chances(table: str) -> list[float]:
    return [float(line.rpartition(",")[2]) for line in Path(table).read_text().split()[1:]]


def _save_both(project: models.Project) -> tuple[int, int]:
    """The same model as w.caffemodel and w.pt. Returns its shorter side and its crop."""
    (solver := caffe.get_solver(project.write("subject", overwrite=True))).net.forward()
    solver.net.save("w.caffemodel")
    model = caffe.load("w.caffemodel")
    (own,), peer = model.inputs, Graph(model.net).eval().requires_grad_(False)
    caffe.load_torch_weights(model.net, peer.state_dict())
    model.save("w.caffemodel")
    mean, scale = torch.tensor(own.mean), torch.tensor(own.scale)
    torch.jit.trace(lambda x: peer((x - mean) * scale), torch.zeros(1, *own.shape)).save("w.pt")
    return own.stated.transform.resize_shorter_side, own.shape[1]


def _predicting(photos: Path, names: Sequence[str], counts: Sequence[int]) -> None:
    table = Table("Seconds from process start", "Model", "Files", "qcaffe", "PyTorch", "Speed-up")
    for count in counts:
        Path(str(count)).mkdir()
        for number, file in zip(range(count), cycle(folders.images_in(photos))):
            Path(f"{count}/{number:05}.jpg").symlink_to(file)
    for name in names:
        size = 224 if name in models.RESNETS else 32
        sides = _save_both(models.build(name, data=photos, image_size=size, batch_size=8))
        for count in counts:
            ours = _seconds(
                "-m", "caffe", "predict", "--weights=w.caffemodel", count, "--out=a.csv"
            )
            theirs = _seconds(predict.__file__, "w.pt", *sides, count, "b.csv")
            np.testing.assert_allclose(_chances("a.csv"), _chances("b.csv"), atol=0.01)
            table.row(name, count, ours, theirs, table.ratio("Speed-up", [theirs], ours))
    table.finish()


def _training() -> None:
    images, labels = named.load("cifar10", "train")
    np.savez("arrays", x=images, y=labels)
    settings = {"plain": {}, "arrays": {"data": "arrays.npz"}, "whole recipe": {"recipe": "modern"}}
    solvers = [
        caffe.get_solver(
            models.build("cifar10/FQReLU-QIP-1", **own).write(name),  # type: ignore[arg-type]
            test_initialization=False,
            test_interval=1 << 30,
        )
        for name, own in settings.items()
    ]
    table = Table("Milliseconds for an iteration of cifar10/FQReLU-QIP-1", *settings)
    table.row(*scaled(seconds_each(*(solver.step for solver in solvers)), 1e3))


def run(options: argparse.Namespace) -> None:
    if not options.photos:
        sys.exit(__doc__)
    _training()
    _predicting(options.folder / options.photos, options.models or MODELS, options.files)
