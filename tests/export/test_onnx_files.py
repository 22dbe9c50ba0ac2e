"""Whole ONNX files: which sizes they leave open, their nodes, and their comparison with the net."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from exporting import assert_agrees, exported, input_layers, layer

import caffe
from caffe.export.onnx.layers import EXPORTS
from support import give_statistics, net_from

FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" }'
IMAGE = input_layers(x=(1, 3, 8, 8))
HALVE = "pooling_param { kernel_size: 2 stride: 2 }"


def convolution(bottom, top, settings="kernel_size: 3 pad: 1", kind="Convolution"):
    return layer(kind, bottom, top, f"convolution_param {{ num_output: 4 {settings} {FILLERS} }}")


def dense(bottom, top):
    return layer("InnerProduct", bottom, top, f"inner_product_param {{ num_output: 5 {FILLERS} }}")


DOWN_AND_UP = (
    convolution("x", "a")
    + layer("Pooling", "a", "b", HALVE)
    + convolution("b", "c", "kernel_size: 2 stride: 2", "Deconvolution")
)

# The layers after IMAGE, the input's declared shape, and another that it takes.
NETS = {
    "classifier": (convolution("x", "a") + layer("Pooling", "a", "b", HALVE) + dense("b", "y"), ["batch", 3, 8, 8], (2, 3, 8, 8)),
    "pyramid": (layer("SPP", "x", "a", "spp_param { pyramid_height: 2 }") + dense("a", "y"), ["batch", 3, "height", "width"], (2, 3, 11, 5)),
    "cropped": (DOWN_AND_UP + layer("Crop", "c x", "y"), ["batch", 3, "height", "width"], (2, 3, 11, 5)),
    "even sizes": (DOWN_AND_UP + layer("Eltwise", "a c", "y"), ["batch", 3, "height", "width"], (2, 3, 12, 6)),
    "fixed height": (layer("Reshape", "x", "y", "reshape_param { shape { dim: [0, 24] } num_axes: 3 }"), ["batch", 3, 8, "width"], (2, 3, 8, 5)),
    "fixed batch": (layer("Reshape", "x", "y", "reshape_param { shape { dim: [1, 3, 0, 0] } }"), [1, 3, "height", "width"], (1, 3, 5, 4)),
    "constants": (layer("DummyData", "", "like", "dummy_data_param { shape { dim: [1, 3, 4, 4] } data_filler { value: 2 } }") + layer("Crop", "x like", "a") + layer("Eltwise", "a like", "y"), [1, 3, "height", "width"], (1, 3, 5, 9)),
    "passed on": (layer("Dropout", "x", "a") + layer("Split", "a", "y z rest") + layer("Silence", "rest", "", name="end"), ["batch", 3, "height", "width"], (2, 3, 5, 9)),
}  # fmt: skip


@pytest.mark.parametrize("name", NETS)
def test_sizes_are_open_where_the_net_allows(name, rng):
    text, declared, other = NETS[name]
    net = net_from(IMAGE + text, caffe.TEST)
    session = exported(net)
    assert session.get_inputs()[0].shape == declared
    assert_agrees(session, net, {"x": rng.normal(size=other)})


def test_fixed_size_leaves_only_the_batch_open():
    session = exported(net_from(IMAGE + convolution("x", "y"), caffe.TEST), fixed_size=True)
    assert session.get_inputs()[0].shape == ["batch", 3, 8, 8]


def test_a_crop_that_does_not_fit_fails_as_in_the_net():
    text = IMAGE + input_layers(like=(1, 3, 4, 4)) + layer("Crop", "x like", "y")
    session = exported(net_from(text, caffe.TEST))
    with pytest.raises(Exception, match="cannot be reshaped"):
        session.run(None, {"x": np.zeros((1, 3, 3, 3), "f"), "like": np.zeros((1, 3, 4, 4), "f")})


def test_layers_after_a_count_that_the_data_sets(rng):
    text = (
        input_layers(x=(1, 3, 2), keep=(1,))
        + layer("Filter", "x keep", "a")
        + layer("Reshape", "a", "y", "reshape_param { shape { dim: [1, -1, 2] } }")
    )
    net = net_from(text, caffe.TEST)
    arrays = {"x": rng.normal(size=(4, 3, 2)), "keep": np.array([1, 0, 1, 1])}
    assert_agrees(exported(net), net, arrays)


def test_an_ordinary_net_has_an_ordinary_graph():
    text = (
        convolution("x", "a")
        + layer("BatchNorm", "a", "a", name="norm")
        + layer("Scale", "a", "a", "scale_param { bias_term: true }", name="scale")
        + layer("ReLU", "a", "a", name="relu")
        + layer("Pooling", "a", "b", "pooling_param { kernel_size: 3 stride: 2 }")
        + layer("Pooling", "b", "c", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }")
        + layer("Dropout", "c", "c", name="drop")
        + layer("Pooling", "c", "d", "pooling_param { pool: AVE global_pooling: true }")
        + dense("d", "y")
    )
    give_statistics(net := net_from(IMAGE + text, caffe.TEST))
    assert exported(net).get_inputs()[0].shape == ["batch", 3, "height", "width"]
    operators = " ".join(node.op_type for node in onnx.load("out.onnx").graph.node)
    assert (
        operators
        == "Conv BatchNormalization Relu MaxPool AveragePool GlobalAveragePool Flatten Gemm"
    )


def test_a_layer_without_an_export_gives_its_reason():
    settings = 'python_param { module: "python_layers" layer: "Amplify" param_str: "3" }'
    with pytest.raises(caffe.Error, match=r'layer "y": Python .* runs only in Python'):
        exported(net_from(IMAGE + layer("Python", "x", "y", settings), caffe.TEST))


def test_the_comparison_says_what_it_checked(capsys):
    exported(net_from(IMAGE + convolution("x", "y"), caffe.TEST))
    lines = capsys.readouterr().err.splitlines()
    assert [line.split("random ")[1].split(" to ")[0] for line in lines] == [
        "x 1x3x8x8: the outputs agree",
        "x 2x3x13x13: the outputs agree",
    ]


def test_export_needs_no_onnx_runtime(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    exported(net_from(IMAGE + convolution("x", "y"), caffe.TEST))
    assert "not compared" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "shape"),
    [
        (lambda op, layer, x: op("Tanh", x) * 1.001, "1x3x8x8"),
        (lambda op, layer, x: op("Tanh", x) * op.floats(x.shape[2]) / 8.0, "2x3x13x13"),
    ],
)
def test_a_wrong_export_is_refused_with_its_layer(fault, shape, monkeypatch):
    monkeypatch.setitem(EXPORTS, "TanH", fault)
    net = net_from(IMAGE + layer("TanH", "x", "a") + convolution("a", "y"), caffe.TEST)
    with pytest.raises(caffe.Error, match=f'layer "a": in ONNX Runtime.* for x {shape}'):
        exported(net)
    assert not Path("out.onnx").exists()
    assert exported(net, check=False).get_outputs()[0].name == "y"


# Each turns rounding into a large difference.
TOUCHY = {
    "gate": layer("Power", "x", "a", "power_param { scale: 3.3 shift: 0.7 }") + layer("Exp", "a", "b") + layer("Log", "b", "c") + layer("Eltwise", "a c", "d", "eltwise_param { coeff: [1, -1] }") + layer("Threshold", "d", "y"),
    "flat plane": layer("Power", "x", "a", "power_param { scale: 1e-7 shift: 0.7 }") + layer("MVN", "a", "y"),
    "saturated": layer("Power", "x", "a", "power_param { shift: -20 }") + layer("Sigmoid", "a", "y"),
}  # fmt: skip


@pytest.mark.parametrize("name", TOUCHY)
def test_rounding_raises_no_alarm(name, capsys):
    exported(net_from(IMAGE + TOUCHY[name], caffe.TEST))
    assert "each layer agrees, but the net magnifies rounding" in capsys.readouterr().err


def test_values_outside_a_domain_raise_no_alarm(capsys):
    exported(net_from(IMAGE + layer("Log", "x", "a") + layer("ReLU", "a", "y"), caffe.TEST))
    assert "Compared with the net" in capsys.readouterr().err
