"""The study's 26 models."""

import pytest

import caffe
from caffe import models
from support import ROOT

# Tables 1 and 3, the same for both activations.
WEIGHTS = {
    "mnist": {"QIP-1": 438160, "QIP-1-2": 114776, "QIP-1-4": 27316, "QFC-1": 513136, "QFC-1-2": 129168, "QFC-1-4": 34008, "ReLU-IP": 449000},
    "cifar10": {"QIP-1": 79680, "QIP-1-2": 20640, "QIP-1-4": 5520, "QFC-1": 78784, "QFC-1-2": 20192, "QFC-1-4": 5296, "ReLU-IP": 80640},
}  # fmt: skip


@pytest.mark.parametrize("name", models.MODELS)
def test_model_has_the_papers_weight_count(name):
    net = caffe.Net(ROOT / "models" / name / "deploy.prototxt", caffe.TEST)
    family, model = name.split("/")
    assert (
        sum(blobs[0].count for blobs in net.params.values())
        == WEIGHTS[family][model.split("-", 1)[1]]
    )
    assert net.forward()["prob"].shape == (1, 10)


def test_the_models_folder_is_what_the_builder_writes():
    """Run tools/write_models.py after changing a builder."""
    folder = ROOT / "models"
    stored = {
        p.relative_to(folder).as_posix(): p.read_text() for p in folder.glob("*/*/*.prototxt")
    }
    built = {
        f"{n}/{file}": text for n in models.MODELS for file, text in models.build(n).files().items()
    }
    assert len(models.MODELS) == 26
    assert stored == built


@pytest.mark.parametrize(
    ("name", "init", "filler"),
    [
        ("FQReLU-QFC-1", None, "qhe"),
        ("FQReLU-QFC-1", "QXavier", "qxavier"),
        ("SQReLU-QIP-1", "xavier", "channelwise_xavier"),
        ("SQReLU-QIP-1", "he", "channelwise_he"),
        ("CONV-ReLU-IP", None, "msra"),
        ("CONV-ReLU-IP", "xavier", "xavier"),
    ],
)
def test_init_chooses_every_filler(name, init, filler):
    assert (
        models.build(f"mnist/{name}", init).files()["train_test.prototxt"].count(f'"{filler}"') == 4
    )


def test_augmented_recipe():
    project = models.build("cifar10/FQReLU-QIP-1", epochs=50, augment=True)
    train, test = (layer.transform_param for layer in project.train_test.layer[:2])
    assert (train.mirror, train.pad, test.mirror, test.pad) == (True, 2, False, 0)
    assert train.scale == test.scale == pytest.approx(4 / 255)
    assert project.solver.weight_decay == pytest.approx(1e-3)
    assert [*project.solver.stepvalue, project.solver.max_iter] == [17500, 22500, 25000]
