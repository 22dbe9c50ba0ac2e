"""The two studies of Altamirano and Gershenson's paper."""

import itertools

from caffe import models
from caffe._core import Error
from caffe.data import catalogue
from caffe.data.splits import Origin
from caffe.models.qcnn import MNIST_GRADIENT_CLIP, RECIPES
from caffe.proto.files import to_text
from caffe.study.data import StudyData
from caffe.study.design import Cell, Design
from caffe.study.templates import fit_schedule

FACTORS = {
    "activation": ["FQReLU", "SQReLU"],
    "fully_connected": ["QIP", "QFC"],
    "initialisation": ["QXavier", "QHe", "Xavier", "He"],
    "size": ["1", "1-2", "1-4"],
}
BASELINE = "CONV-ReLU-IP"

# Replicates, and epochs between tests.
PRESETS = {"mnist": (10, 1), "cifar10": (8, 2)}

_EVALUATION_BATCH = 500
_SET_BY_THE_STUDY = (
    "net", "test_iter", "test_interval", "display", "snapshot", "snapshot_prefix", "lr_policy",
    "stepvalue",
)  # fmt: skip


def _cell(family: str, model: str, levels: dict[str, str], data: StudyData, epochs: int) -> Cell:
    named_set = data.name if data.name in catalogue.DATA_SETS else None
    project = models.build(f"{family}/{model}", levels["initialisation"], named_set)
    project.train_test.layer[1].data_param.batch_size = _EVALUATION_BATCH
    if family == "mnist":  # in every cell, so that the cells differ only in their factors
        project.solver.clip_gradients = MNIST_GRADIENT_CLIP
    for field in _SET_BY_THE_STUDY:
        project.solver.ClearField(field)
    fit_schedule(project.solver, project.train_test, data, epochs)
    return Cell(
        levels, to_text(project.train_test), to_text(project.solver), model, model == BASELINE
    )


def load_preset(
    family: str, epochs: int | None, replicates: int | None, source: str | None
) -> Design:
    data, shape = StudyData(Origin(source or family)), catalogue.find(family).shape
    if data.shape != shape or not 0 < data.classes <= 10:
        raise Error(
            f"the {family} models take 10 classes of {shape}, not {data.classes} of {data.shape}"
        )
    epochs = epochs or RECIPES[family].epochs
    cells = []
    for combination in itertools.product(*FACTORS.values()):
        levels = dict(zip(FACTORS, combination, strict=True))
        cells.append(
            _cell(
                family,
                "{activation}-{fully_connected}-{size}".format_map(levels),
                levels,
                data,
                epochs,
            )
        )
    cells += [
        _cell(family, BASELINE, {"initialisation": i}, data, epochs) for i in ("Xavier", "He")
    ]
    usual_replicates, test_every = PRESETS[family]
    return Design(
        family,
        FACTORS,
        cells,
        data,
        replicates or usual_replicates,
        epochs,
        test_every,
        "test",
        preset=family,
    )
