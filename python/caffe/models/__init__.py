"""Builders of the models that `caffe new` writes."""

from typing import Any

from caffe._core import Error
from caffe.models import imagenet, qcnn
from caffe.models.project import Project
from caffe.models.qcnn import INITIALISATIONS, MODELS
from caffe.models.resnets import RESNETS
from caffe.support.errors import suggestion

__all__ = ["INITIALISATIONS", "MODELS", "NAMES", "RESNETS", "Project", "build"]

NAMES = [*MODELS, *RESNETS]


def build(
    name: str,
    init: str | None = None,
    data: str | None = None,
    epochs: int | None = None,
    augment: bool = False,
    *,
    classes: int | None = None,
    image_size: int | None = None,
    batch_size: int | None = None,
    cosine: bool = False,
) -> Project:
    """The nets and solver of a model such as "mnist/FQReLU-QIP-1" or "imagenet/repaa-26"."""
    if name not in NAMES:
        raise Error(f'unknown model "{name}"{suggestion(name, NAMES) or ". See caffe new --list"}')
    if epochs is not None and not 1 <= epochs <= 1_000_000:
        raise Error(f"the number of epochs must be 1 to 1,000,000, not {epochs}")
    for_study: dict[str, Any] = {"init": init, "augment": augment}
    for_resnets: dict[str, Any] = {
        "classes": classes,
        "image_size": image_size,
        "batch_size": batch_size,
        "cosine": cosine,
    }
    own, other = (for_study, for_resnets) if name in MODELS else (for_resnets, for_study)
    for setting, value in other.items():
        if value is not None and value is not False:
            raise Error(f"{name} does not take --{setting.replace('_', '-')}")
    project = (qcnn if name in MODELS else imagenet).build(name, data=data, epochs=epochs, **own)
    project.train_test.name = project.deploy.name = name
    return project  # type: ignore[no-any-return]
