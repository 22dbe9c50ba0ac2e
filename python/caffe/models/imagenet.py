"""The data and the training recipe of Shahadat and Maida's models."""

import math
from functools import partial
from typing import Any

from caffe._core import Error
from caffe.models import parts, resnets
from caffe.models.images import Images
from caffe.models.project import Project
from caffe.proto import Message

IMAGE_SIZE, BATCH, TEST_BATCH = 224, 10, 50
EPOCHS, REPAA_EPOCHS, WARM_UP_EPOCHS, STEP_EPOCHS = 150, 90, 10, (20, 40, 70)
MEAN, DEVIATION = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def _transforms(images: Images, size: tuple[int, int]) -> tuple[dict[str, Any], dict[str, Any]]:
    count, side = images.channels, size[0]
    both: dict[str, Any] = {"mean_value": MEAN[:count], "std_value": DEVIATION[:count]}
    mirror = {"mirror": True} if count == 3 else {}  # the grey sets include digits
    if side != size[1]:
        return both | mirror, both
    both["crop_size"] = side
    if images.size == size and (images.is_named or side < IMAGE_SIZE):
        return both | mirror | {"pad": side // 8}, both
    resized = {"resize_shorter_side": side * 8 // 7}
    return both | mirror | {"random_resized_crop": True}, both | resized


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
    images: Images,
    epochs: int | None,
    image_size: int | None,
    batch_size: int | None,
    cosine: bool,
) -> Project:
    is_large = images.size and max(images.size) > IMAGE_SIZE
    size = parts.input_size(images, image_size or (IMAGE_SIZE if is_large else None), IMAGE_SIZE)
    batch, test_batch = batch_size or BATCH, min(TEST_BATCH, images.counts[1] or TEST_BATCH)
    training, testing = parts.data_layers(images, (batch, test_batch), _transforms(images, size))
    classifier = partial(
        resnets.add_classifier, name=name, image_size=min(size), classes=images.classes
    )
    paper_epochs = REPAA_EPOCHS if "repaa" in name else EPOCHS
    solver = _solver(
        math.ceil(images.counts[0] / batch), epochs or paper_epochs, paper_epochs, cosine
    )
    solver.test_iter.append(parts.test_passes(images, test_batch))
    return Project(
        parts.train_test_net(training, testing, classifier, top_five=images.classes > 5),
        parts.deploy_net((images.channels, *size), classifier),
        solver,
    )
