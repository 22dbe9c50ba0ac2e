"""The data and the training recipe of Shahadat and Maida's models."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from caffe._core import Error
from caffe.data import catalogue, folders
from caffe.data.sources import NAMED_PREFIX
from caffe.models import parts, resnets
from caffe.models.project import Project
from caffe.proto import Message, caffe_pb2
from caffe.support.errors import suggestion

IMAGE_SIZE, BATCH, MOST_TEST_BATCH = 224, 10, 50
EPOCHS, REPAA_EPOCHS, WARM_UP_EPOCHS, STEP_EPOCHS = 150, 90, 10, (20, 40, 70)
MEAN, DEVIATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@dataclass
class Images:
    sources: tuple[str, ...]  # for training and testing
    counts: tuple[int, ...]
    classes: int
    channels: int = 3
    side: int | None = None  # if they all have one


def _listed(sources: tuple[str, ...], *listings: folders.Listing) -> Images:
    return Images(sources, tuple(len(x.files) for x in listings), len(listings[0].classes))


def _find_images(data: str) -> Images:
    name, splits = data.removeprefix(NAMED_PREFIX), ("train", "test")
    named = tuple(f"{NAMED_PREFIX}{name}/{split}" for split in splits)
    if name == folders.IMAGENET300K:
        if folders.has_imagenet300k():
            return _listed(named, *map(folders.imagenet300k, splits))
        return Images(named, (300_000, 50_000), 1000)
    if known := catalogue.DATA_SETS.get(name):
        return Images(named, tuple(known.sizes.values()), len(known.classes), *known.shape[:2])
    if not Path(data).is_dir():
        hint = suggestion(name, [*catalogue.DATA_SETS, folders.IMAGENET300K])
        raise Error(f"{data} is neither a named data set nor a folder{hint}")
    found = folders.split_folders(Path(data).resolve())
    if "test" not in found:
        raise Error(f"{data} needs the folders train and val, each with a folder for every class")
    return _listed(tuple(map(str, found.values())), *map(folders.list_folder, found.values()))


def _transforms(images: Images, size: int) -> tuple[dict[str, Any], dict[str, Any]]:
    count = images.channels
    both = {"mean_value": MEAN[:count], "std_value": DEVIATION[:count], "crop_size": size}
    mirror = {"mirror": True} if count == 3 else {}  # the grey sets include digits
    if images.side == size:
        return both | mirror | {"pad": size // 8}, both
    return both | mirror | {"random_resized_crop": True}, both | {
        "resize_shorter_side": size * 8 // 7
    }


def _solver(epoch: int, epochs: int, paper_epochs: int, cosine: bool) -> Message:
    """The paper's schedule, stretched to the length of the run."""
    if epoch * epochs >= 1 << 31:
        raise Error(f"{epochs} epochs of {epoch} batches are over the limit of 2^31 iterations")

    def iteration(paper_epoch: int) -> int:
        return epoch * epochs * paper_epoch // paper_epochs

    steps = {"lr_policy": "multistep", "gamma": 0.1, "stepvalue": map(iteration, STEP_EPOCHS)}
    return parts.solver(
        base_lr=0.1,
        warmup_iter=iteration(WARM_UP_EPOCHS),
        weight_decay=9e-5,
        max_iter=epoch * epochs,
        test_interval=epoch,
        test_initialization=False,
        snapshot=epoch * max(epochs // 10, 1),
        **({"lr_policy": "cosine"} if cosine else steps),
    )


def build(
    name: str,
    data: str | None,
    epochs: int | None,
    classes: int | None,
    image_size: int | None,
    batch_size: int | None,
    cosine: bool,
) -> Project:
    for flag, value, least, most in (
        ("classes", classes, 2, 1 << 20),
        ("image-size", image_size, 8, 4096),
        ("batch-size", batch_size, 1, 1 << 16),
    ):
        if value is not None and not least <= value <= most:
            raise Error(f"--{flag} must be {least} to {most:,}, not {value}")
    images = _find_images(data or folders.IMAGENET300K)
    if data and classes and classes < images.classes:
        raise Error(f"{data} has {images.classes} classes, more than --classes {classes}")
    size = image_size or images.side or IMAGE_SIZE
    batch = batch_size or BATCH
    classes = classes or images.classes
    # A test then sees each image exactly once.
    test_batch = max(n for n in range(1, MOST_TEST_BATCH + 1) if images.counts[1] % n == 0)
    training, testing = map(
        parts.data_layer,
        (caffe_pb2.TRAIN, caffe_pb2.TEST),
        images.sources,
        (batch, test_batch),
        _transforms(images, size),
    )
    classifier = partial(resnets.add_classifier, name=name, image_size=size, classes=classes)
    paper_epochs = REPAA_EPOCHS if "repaa" in name else EPOCHS
    solver = _solver(
        math.ceil(images.counts[0] / batch), epochs or paper_epochs, paper_epochs, cosine
    )
    solver.test_iter.append(images.counts[1] // test_batch)
    return Project(
        parts.train_test_net(training, testing, classifier, top_five=classes > 5),
        parts.deploy_net((images.channels, size, size), classifier),
        solver,
    )
