"""Training from an LMDB and from folders of JPEGs. The images are made up."""

import argparse
import math
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

import caffe
from benchmarks import study, subjects
from benchmarks.measuring import Table, place, scaled, seconds_each
from caffe import _core, models
from caffe import layers as L
from caffe.data.cropping import random_box
from caffe.models.imagenet import DEVIATION, MEAN

PHOTOS, BATCH = 1280, 64


def _databases() -> None:
    study.invent_data()
    table = Table(
        "Microseconds for a training iteration",
        "Model",
        "Named set",
        "LMDB",
        "LMDB over the resident limit",
    )
    for name in ("mnist/FQReLU-QIP-1-4", "cifar10/FQReLU-QIP-1-4", "cifar10/FQReLU-QIP-1"):
        data, project = name.split("/")[0], study.project_of(name)
        if not Path(f"{data}-lmdb").exists():
            subprocess.run(
                [sys.executable, "-m", "caffe", "data", data, "--lmdb", f"{data}-lmdb"],
                check=True,
                capture_output=True,
            )
        solvers = [caffe.get_solver(subjects.write(project))]
        project.train_test.layer[0].data_param.source = f"{data}-lmdb/train"
        with (
            mock.patch("caffe.data.sources.MOST_RESIDENT_BYTES", 0),
            mock.patch("caffe.data.sources.resident", {}),
        ):
            streamed = caffe.get_solver(subjects.write(project))
        solvers += [caffe.get_solver(subjects.write(project)), streamed]
        table.row(name, *scaled(seconds_each(*(solver.step for solver in solvers)), 1e6))


def _invent_photos() -> list[Path]:
    """Of ImageNet's usual size, and about as large on disk."""
    rng, paths = np.random.default_rng(0), [Path(f"photos/{i % 10}/{i}.jpg") for i in range(PHOTOS)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (94, 125, 3), np.uint8)).resize(
            (500, 375), Image.Resampling.BICUBIC
        ).save(path, quality=90)
    return paths


class _Photos(torch.utils.data.Dataset):  # type: ignore[misc]
    """What torchvision's ImageFolder and transforms do, through Pillow as they do."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.mean, self.deviation = torch.tensor([MEAN, DEVIATION])[..., None, None]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        image = Image.open(self.paths[index]).convert("RGB")
        rows, columns = random_box(image.height, image.width, random.Random())
        image = image.crop((columns.start, rows.start, columns.stop, rows.stop)).resize(
            (224, 224), Image.Resampling.BILINEAR
        )
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).float().sub_(self.mean).div_(
            self.deviation
        ), 0


def _images_per_second(batches: Iterator[object]) -> float:
    count = 2 * math.ceil(PHOTOS / BATCH)
    list(map(bool, map(id, islice(batches, count // 2))))
    start = time.perf_counter()
    list(map(id, islice(batches, count)))
    return count * BATCH / (time.perf_counter() - start)


def _folders() -> None:
    paths, spec = _invent_photos(), caffe.NetSpec()
    spec.data, spec.label = L.Data(source="photos", batch_size=BATCH, shuffle=True, ntop=2)
    param = spec.to_proto()
    param.layer[0].transform_param.CopyFrom(
        models.build("imagenet/repaa-26").train_test.layer[0].transform_param
    )
    net = caffe.get_solver(subjects.write(models.Project(param, param, None))).net
    ours = _images_per_second(iter(lambda: net.runner.forward(0, 0) or net, None))  # type: ignore[func-returns-value]
    loader = torch.utils.data.DataLoader(
        _Photos(paths),
        BATCH,
        shuffle=True,
        num_workers=_core.cpu_threads(),
        persistent_workers=True,
    )
    theirs = _images_per_second(images.to(place()) for _ in range(3) for images, _ in loader)
    table = Table("Augmented images in a second, on the device", "qcaffe", "DataLoader", "Speed-up")
    table.row(ours, theirs, f"{ours / theirs:.1f}x")


def run(_: argparse.Namespace) -> None:
    _databases()
    _folders()
