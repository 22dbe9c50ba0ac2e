"""Builds any of the ready-made models, for any images."""

from dataclasses import replace
from pathlib import Path

from caffe._core import Error
from caffe.data.folders import IMAGENET300K
from caffe.models import imagenet, qcnn, recipes
from caffe.models.images import Images, find, of_sources
from caffe.models.project import Project
from caffe.models.qcnn import MODELS
from caffe.models.resnets import RESNETS
from caffe.support.errors import suggestion

NAMES = [*MODELS, *RESNETS]

_LIMITS = {
    "epochs": (1, 1_000_000),
    "classes": (2, 1 << 20),
    "image_size": (8, 4096),
    "batch_size": (1, 1 << 16),
}


def is_name(text: str) -> bool:
    """Whether it is meant as a model's name, and not as a path."""
    family = text.partition("/")[0] in ("mnist", "cifar10", "imagenet") and not Path(text).suffix
    return text in NAMES or (family and not Path(text).exists())


def require_name(name: str) -> None:
    if name not in NAMES:
        raise Error(f'unknown model "{name}"{suggestion(name, NAMES) or ". See caffe new --list"}')


def build(
    name: str,
    init: str | None = None,
    data: str | Path | Images | None = None,
    epochs: int | None = None,
    augment: bool = False,
    *,
    classes: int | None = None,
    image_size: int | None = None,
    batch_size: int | None = None,
    cosine: bool = False,
    recipe: str | None = None,
) -> Project:
    """The nets and solver of a model such as "mnist/FQReLU-QIP-1" or "imagenet/repaa-26"."""
    require_name(name)
    for (setting, (least, most)), value in zip(
        _LIMITS.items(), (epochs, classes, image_size, batch_size), strict=True
    ):
        if value is not None and not least <= value <= most:
            raise Error(f"--{setting.replace('_', '-')} must be {least} to {most:,}, not {value}")
    if recipe not in (None, *recipes.RECIPES):
        raise Error(f'the recipe is {" or ".join(recipes.RECIPES)}, not "{recipe}"')
    for setting, is_given in (
        {"cosine": cosine} if name in MODELS else {"init": init, "augment": augment}
    ).items():
        if is_given:
            raise Error(f"{name} does not take --{setting}")
    usual = MODELS[name].family if name in MODELS else IMAGENET300K
    images = data if isinstance(data, Images) else find(str(data or usual))
    if data and classes and classes < images.classes:
        raise Error(f"{data} has {images.classes} classes, more than --classes {classes}")
    images = replace(images, classes=classes or images.classes)
    if recipe == "modern" and (name not in MODELS or images.counts[0] < recipes.FEW_IMAGES):
        batch_size = batch_size or recipes.BATCH
    if name in MODELS:
        project = qcnn.build(name, images, epochs, image_size, batch_size, init, augment)
    else:
        project = imagenet.build(name, images, epochs, image_size, batch_size, cosine)
    project.train_test.name = project.deploy.name = name
    if recipe == "modern":
        recipes.modernise(project, images)
    if not images.is_named and images.counts[1]:
        project.solver.keep_best = "accuracy"
    return project


def build_for(
    name: str,
    training: str,
    testing: str | None,
    validation: float,
    epochs: int,
    batch_size: int | None,
    recipe: str | None,
) -> Project:
    """For sources of which the solver, and not the layers, will hold a share out."""
    images = of_sources(training, testing, 0)
    kept = images.counts[0] - round(images.counts[0] * validation)
    images = replace(images, counts=(kept, images.counts[1]))
    project = build(name, data=images, epochs=epochs, batch_size=batch_size, recipe=recipe)
    project.solver.ClearField("keep_best")
    return project
