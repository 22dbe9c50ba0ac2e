"""caffe export, judged by ONNX Runtime and by reading the Caffe files back."""

import re
from operator import attrgetter
from pathlib import Path

import pytest
from exporting import assert_same, net_of, onnxruntime, run, run_session
from fork_cases import WITH_EQUALS

import caffe
import cases
from caffe import layers as L
from caffe import models
from caffe.cli import main
from caffe.export.onnx.registry import REASONS
from caffe.proto import caffe_pb2
from caffe.proto.files import read_text
from support import GAUSSIAN, assert_close, inputs, net_from, write

FORK_TYPES = {c.type for c in cases.FORK_LAYERS}
CAFFE_1_TYPES = {c.type for c in cases.LAYERS if "Q" not in c.type} - FORK_TYPES - {
    "PHM",
    "PHMConvolution",
    "ModReLU",
    "AxialAttention",
} | {"DummyData", "Input", "Silence"}
ONLY_IN_ONNX = FORK_TYPES - {c.type for c, _ in WITH_EQUALS} | {
    "AxialAttention",
    "QuaternionGRU",
    "QuaternionLSTM",
    "QuaternionNormalize",
    "QuaternionPooling",
    "QuaternionRNN",
}


def export(kind, model="net.prototxt", *flags):
    return main(
        [
            "export",
            "--model",
            model,
            "--weights",
            "net.caffemodel",
            "--format",
            kind,
            "--out",
            "out",
            *flags,
        ]
    )


def has_new_fields(message):
    return any(
        field.number >= 1000
        or field.name == "round_mode"
        or (
            field.message_type and any(map(has_new_fields, value if field.is_repeated else [value]))
        )
        for field, value in message.ListFields()
    )


def run_exported(kind, arrays):
    if kind == "onnx":
        return run_session(onnxruntime.InferenceSession("out.onnx"), arrays)
    read_text("out.prototxt", param := caffe_pb2.NetParameter())
    assert {layer.type for layer in param.layer} <= CAFFE_1_TYPES
    assert not has_new_fields(param)
    return run(caffe.Net("out.prototxt", caffe.TEST, weights="out.caffemodel"), arrays)


def assert_refused_by_name(net, capsys):
    net.save("net.caffemodel")
    assert export("caffe") == 1
    assert re.search('layer "layer": .* cannot be expressed in BVLC', capsys.readouterr().err)
    assert not list(Path().glob("out*"))


def check(kind, net, arrays, model="net.prototxt"):
    net.save("net.caffemodel")
    assert export(kind, model) == 0
    assert_same(run_exported(kind, arrays), run(net, arrays))


@pytest.mark.parametrize("kind", ["caffe", "onnx"])
@pytest.mark.parametrize(
    "name",
    [name for name, c in cases.names().items() if c.bottoms and c.type not in REASONS],
)
def test_each_layer_is_equal_or_named(name, kind, capsys, rng):
    case = cases.names()[name]
    net, arrays = net_of(case, rng)
    if kind == "caffe" and case.type in ONLY_IN_ONNX:
        assert_refused_by_name(net, capsys)
    else:
        check(kind, net, arrays)


@pytest.mark.parametrize("case", [case for case, _ in WITH_EQUALS], ids=attrgetter("type"))
def test_a_forks_layer_becomes_caffes(case, rng):
    check("caffe", *net_of(case, rng))
    assert "DEPTHWISE" not in Path("out.prototxt").read_text()


def test_caffe_has_no_tops_for_statistics(rng, capsys):
    net, _ = net_of(cases.case("BN", [cases.IMAGE], "bn_param { bn_mode: LEARN }", 3), rng)
    assert_refused_by_name(net, capsys)


@pytest.mark.parametrize("kind", ["caffe", "onnx"])
@pytest.mark.parametrize(
    "name",
    [
        "mnist/FQReLU-QFC-1-4",
        "mnist/SQReLU-QIP-1-4",
        "cifar10/FQReLU-QIP-1-4",
        "cifar10/SQReLU-QFC-1-4",
        "cifar10/CONV-ReLU-IP",
    ],
)
def test_study_model(name, kind, rng):
    models.build(name).write(".")
    net = caffe.Net("deploy.prototxt", caffe.TEST)
    check(
        kind, net, {"data": rng.normal(size=(5, *net.blobs["data"].shape[1:]))}, "deploy.prototxt"
    )


@pytest.mark.parametrize(
    ("family", "kind"), [("repaa", "onnx"), ("quate-qphm", "onnx"), ("resnet", "caffe")]
)
def test_resnet(family, kind, rng):
    models.build(f"imagenet/{family}-26", classes=10, image_size=72).write(".")
    arrays = {"data": rng.normal(size=(3, 3, 72, 72))}
    learner = caffe.Net("deploy.prototxt", caffe.TRAIN)
    for name in (name for name in learner.params if name.endswith("scale")):
        learner.params[name][0].data[...] = 0.3
    run(learner, arrays)
    net = caffe.Net("deploy.prototxt", caffe.TEST)
    net.share_with(learner)
    check(kind, net, arrays, "deploy.prototxt")


@pytest.mark.parametrize("kind", ["caffe", "onnx"])
def test_flatten_and_in_place_layers(kind, rng):
    spec = inputs(x=(1, 8, 3, 2))
    spec.norm = L.QuaternionBatchNorm(spec.x, in_place=True)
    spec.flat = L.Flatten(L.FQReLU(spec.norm, in_place=True))
    spec.y = L.Eltwise(
        L.QFC(spec.flat, num_output=3, transpose=True, bias_filler=GAUSSIAN),
        L.PHM(spec.flat, n=2, num_output=12),
    )
    net, x = net_from(spec, caffe.TEST), rng.normal(size=(4, 8, 3, 2))
    net.save("net.caffemodel")
    assert export(kind) == 0
    assert_close(run_exported(kind, {"x": x})["y"], run(net, {"x": x})["y"])


@pytest.mark.parametrize("kind", ["caffe", "onnx"])
def test_constants_stay_and_writers_go(kind, rng):
    spec = inputs(x=(2, 3))
    spec.twos = L.DummyData(shape={"dim": [2, 3]}, data_filler={"value": 2})
    spec.y = L.Eltwise(spec.x, spec.twos, operation="PROD")
    net_from(spec).save("net.caffemodel")
    spec.writer = L.HDF5Output(spec.x, spec.twos, file_name="written.h5", ntop=0)
    write("net.prototxt", spec.to_proto())
    assert export(kind) == 0
    x = rng.normal(size=(2, 3))
    assert_same(run_exported(kind, {"x": x}), {"y": 2 * x})
    assert not Path("written.h5").exists()


@pytest.mark.parametrize("flags", [[], ["--input-shape", "1,28,28"]])
def test_a_training_net_gives_its_predictions(flags, rng):
    models.build("mnist/FQReLU-QFC-1-4", data="mnist" if flags else "mnist-sample").write(".")
    net, x = caffe.Net("deploy.prototxt", caffe.TEST), {"data": rng.normal(size=(2, 1, 28, 28))}
    net.save("net.caffemodel")
    assert export("onnx", "train_test.prototxt", *flags) == 0
    assert_close(run_exported("onnx", x)["scores_prob"], run(net, x)["prob"])


def test_nothing_is_lost_or_left_untrained(capsys):
    spec = inputs(x=(1, 4))
    spec.first = L.QFC(spec.x, num_output=1)
    net_from(spec).save("net.caffemodel")
    write("out.caffemodel", "precious")
    assert export("caffe") == 1
    assert [p.read_text() for p in Path().glob("out*")] == ["precious"]
    assert export("caffe", "net.prototxt", "--force") == 0
    spec.second = L.QFC(spec.first, num_output=1)
    net_from(spec)
    assert export("onnx") == 1
    assert "no weights for: second" in capsys.readouterr().err
