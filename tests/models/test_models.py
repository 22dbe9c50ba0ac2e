"""The two papers' models."""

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
        f"{n}/{file}": text
        for n in models.NAMES
        if n[-2:] not in ("18", "35", "50")
        for file, text in models.build(n).files().items()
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


PARAMETERS = {
    "resnet": (13_696_552, 18_509_608, 25_557_032),
    "qresnet": (15_766_376, 20_587_880, 27_649_896),
    "axial": (5_944_936, 8_232_104, 11_586_216),
    "quate": (6_099_848, 8_459_080, 11_919_048),
    "quate-qphm": (5_331_912, 7_691_144, 11_151_112),
    "repaa": (3_237_064, 4_676_360, 6_789_384),
}


@pytest.mark.parametrize("name", [name for name in models.RESNETS if name[-2:] != "18"])
def test_resnet_has_the_reference_parameter_count(name):
    models.build(name).write(".")
    family, depth = name.removeprefix("imagenet/").rsplit("-", 1)
    assert (
        caffe.Net("deploy.prototxt", caffe.TEST).learned_parameters()
        == PARAMETERS[family][("26", "35", "50").index(depth)]
    )


def test_the_second_papers_recipe():
    solver = models.build("imagenet/quate-35").solver
    assert [solver.warmup_iter, *solver.stepvalue, solver.max_iter] == [
        30_000 * epoch for epoch in (10, 20, 40, 70, 150)
    ]
    assert solver.test_iter == [1000]
    solver = models.build(
        "imagenet/repaa-26", data="cifar10", epochs=9, batch_size=100, cosine=True
    ).solver
    assert (solver.lr_policy, solver.warmup_iter, solver.max_iter) == ("cosine", 500, 4500)


def test_small_images_keep_their_resolution_and_phm_its_classes():
    models.build("imagenet/repaa-26", data="cifar10").write(".")
    net = caffe.Net("deploy.prototxt", caffe.TEST)
    assert [net.blobs[name].shape for name in ("block1a", "fc", "prob")] == [
        (1, 128, 32, 32),
        (1, 12),
        (1, 10),
    ]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("imagenet/repa-26", {}, "imagenet/repaa-26"),
        ("imagenet/axial-26", {"init": "he"}, "does not take --init"),
        ("mnist/CONV-ReLU-IP", {"cosine": True}, "does not take --cosine"),
        ("imagenet/axial-26", {"image_size": 0}, "--image-size must be"),
        ("imagenet/axial-26", {"data": "cifar10", "classes": 4}, "has 10 classes"),
        ("imagenet/axial-26", {"data": "cifar"}, 'Did you mean "cifar10"'),
    ],
)
def test_settings_that_do_not_fit(name, settings, message):
    with pytest.raises(caffe.Error, match=message):
        models.build(name, **settings)
