"""The 26 models of Altamirano and Gershenson's study (arXiv 2409.00140, Tables 1 and 3)."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from caffe._core import Error
from caffe.models import parts
from caffe.models.images import Images
from caffe.models.project import Project
from caffe.net_spec import NetSpec, Top, layers, params
from caffe.proto import Message

TEST_BATCH = 100


@dataclass(frozen=True)
class Model:
    family: str
    activation: str
    head: str  # the type of the fully connected layers
    widths: tuple[int, ...]  # num_output of every weighted layer but the last

    @property
    def is_quaternion(self) -> bool:
        return self.head != "InnerProduct"


@dataclass(frozen=True)
class Recipe:
    batch: int
    epochs: int
    weight_decay: float
    side: int
    least_side: int  # for which its convolutions need no padding
    mean: tuple[float, ...] = ()


RECIPES = {
    "mnist": Recipe(64, 100, 5e-4, 28, 16),
    "cifar10": Recipe(100, 600, 4e-3, 32, 31, (125.3, 123.0, 113.9)),
}

# Channel-wise He quadruples the variance in each layer, and unclipped, MNIST's first steps diverge.
MNIST_GRADIENT_CLIP = 10

_CIFAR_WIDTHS = {"1": (16, 16, 32), "1-2": (8, 8, 16), "1-4": (4, 4, 8)}
_WIDTHS = {
    ("mnist", "QIP"): {"1": (10, 25, 256), "1-2": (5, 13, 128), "1-4": (3, 6, 64)},
    ("mnist", "QFC"): {"1": (20, 50, 128), "1-2": (10, 25, 64), "1-4": (5, 13, 32)},
    ("cifar10", "QIP"): _CIFAR_WIDTHS,
    ("cifar10", "QFC"): _CIFAR_WIDTHS,
}

MODELS = {
    f"{family}/{activation}-{head}-{size}": Model(family, activation, head, widths)
    for (family, head), sizes in _WIDTHS.items()
    for activation in ("FQReLU", "SQReLU")
    for size, widths in sizes.items()
} | {
    "mnist/CONV-ReLU-IP": Model("mnist", "ReLU", "InnerProduct", (20, 52, 500)),
    "cifar10/CONV-ReLU-IP": Model("cifar10", "ReLU", "InnerProduct", (32, 32, 64)),
}

# The first of each is the default.
INITIALISATIONS = {
    "qhe": {"type": "qhe"},
    "qxavier": {"type": "qxavier"},
    "xavier": {"type": "channelwise_xavier"},
    "he": {"type": "channelwise_he"},
}
_REAL_INITIALISATIONS = {
    "he": {"type": "msra"},
    "xavier": {"type": "xavier", "variance_norm": "AVERAGE"},
}


def _add_classifier(
    net: NetSpec, model: Model, filler: dict[str, str], classes: int, pads: bool
) -> Top:
    """Add the layers from `net.data` to the class scores."""
    prefix = "Quaternion" if model.is_quaternion else ""
    top: Top = net.data

    def add(name: str, kind: str, **settings: Any) -> None:
        nonlocal top
        top = net[name] = getattr(layers, kind)(top, **settings)

    add("quaternions", "ToQuaternion")
    is_mnist = model.family == "mnist"
    for i, width in enumerate(model.widths[:2] if is_mnist else model.widths, start=1):
        add(
            f"conv{i}",
            f"{prefix}Convolution",
            num_output=width,
            kernel_size=5,
            weight_filler=filler,
            **({"pad": 2} if pads else {}),
        )
        if not is_mnist:
            add(f"relu{i}", model.activation, in_place=True)
        if i < 3:
            window = 2 if is_mnist else 3
            add(
                f"pool{i}",
                f"{prefix}Pooling",
                pool=params.Pooling.AVE,
                kernel_size=window,
                stride=2,
            )
    if is_mnist:
        add("fc1", model.head, num_output=model.widths[2], weight_filler=filler)
        add("relu1", model.activation, in_place=True)

    last = "fc2" if is_mnist else "fc1"
    if model.head != "QFC":
        add(last, model.head, num_output=classes, weight_filler=filler)
        return top
    add(last, "QFC", num_output=math.ceil(classes / 4), weight_filler=filler)
    return parts.keep_first_scores(net, top, classes) if classes % 4 else top


def _transforms(
    recipe: Recipe, images: Images, size: tuple[int, int], augment: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    mean = recipe.mean[:1] if images.channels == 1 else recipe.mean
    both: dict[str, Any] = {"scale": (4 if augment else 1) / 255, "mean_value": mean}
    shifted = {"pad": 2, "crop_size": size[0]} if size[0] == size[1] else {}
    if images.size != size:
        both, shifted = both | {"resize_shorter_side": size[0], "crop_size": size[0]}, {}
    return both | ({"mirror": True} | shifted if augment else {}), both


def _solver(recipe: Recipe, images: Images, epochs: int, augment: bool) -> Message:
    epoch = math.ceil(images.counts[0] / recipe.batch)
    iterations = epochs * epoch
    return parts.solver(
        test_iter=[parts.test_passes(images, TEST_BATCH)],
        test_interval=epoch,
        base_lr=0.01,
        lr_policy="multistep",
        gamma=0.1,
        stepvalue=[iterations * 7 // 10, iterations * 9 // 10],
        weight_decay=1e-3 if augment else recipe.weight_decay,
        max_iter=iterations,
        snapshot=epoch * max(10, epochs // 10),
    )


def build(
    name: str,
    images: Images,
    epochs: int | None,
    image_size: int | None,
    batch_size: int | None,
    init: str | None,
    augment: bool,
) -> Project:
    model = MODELS[name]
    fillers = INITIALISATIONS if model.is_quaternion else _REAL_INITIALISATIONS
    if init is not None and init.lower() not in fillers:
        raise Error(f'{name} is initialised by {" or ".join(fillers)}, not "{init}"')
    filler = fillers[init.lower()] if init else next(iter(fillers.values()))

    if augment and model.family != "cifar10":
        raise Error("the augmented recipe is for the cifar10 models: a mirrored digit is no digit")
    recipe = RECIPES[model.family]
    recipe = replace(recipe, batch=batch_size or recipe.batch)
    size = parts.input_size(images, image_size, recipe.side)
    classifier = partial(
        _add_classifier,
        model=model,
        filler=filler,
        classes=images.classes,
        pads=min(size) < recipe.least_side,
    )
    transforms = _transforms(recipe, images, size, augment)
    training, testing = parts.data_layers(images, (recipe.batch, TEST_BATCH), transforms)
    project = Project(
        parts.train_test_net(training, testing, classifier),
        parts.deploy_net((images.channels, *size), classifier),
        _solver(recipe, images, epochs or recipe.epochs, augment),
    )
    if model.family == "mnist" and filler["type"] == "channelwise_he":
        project.solver.clip_gradients = MNIST_GRADIENT_CLIP
    return project
