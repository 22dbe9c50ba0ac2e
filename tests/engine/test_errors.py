"""Mistakes get a short message with the cause and the place, in Python and from the command."""

import re
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe import layers as L
from caffe import models
from caffe.cli import main
from support import inputs, net_from, single_layer, solver_from, write

MISTAKES = [
    ("train_test", '"QuaternionConvolution"', '"QuaternionConv"', r'prototxt:\d+: layer "conv1": unknown layer type "QuaternionConv". Did you mean "QuaternionConvolution"'),
    ("train_test", "kernel_size: 5", "kernal_size: 5", r'prototxt:\d+: ConvolutionParameter has no field "kernal_size". Did you mean "kernel_size"'),
    ("train_test", "kernel_size: 5", "kernel_size: 5.5", r"prototxt:\d+: .*integer: 5.5"),
    ("train_test", "kernel_size: 5", "kernel_size: 50", r'layer "conv1": the kernel spans 50 pixels'),
    ("train_test", "kernel_size: 5", "kernel_size: 5 stride: 0", r'layer "conv1": stride must be positive'),
    ("train_test", "kernel_size: 5", "kernel_size: 4000000000", r'layer "conv1": .* over the limit'),
    ("train_test", "kernel_size: 5", "kernel_size: 5 {", r"prototxt:\d+: this block is never closed"),
    ("train_test", 'bottom: "quaternions"', 'bottom: "data"', r'prototxt:\d+: layer "conv1": .* has 1 channel, .* multiple of 4. A ToQuaternion'),
    ("train_test", 'bottom: "pool1"', 'bottom: "pool"', r'layer "conv2": no earlier layer has a top named "pool". Did you mean "pool1"'),
    ("train_test", 'name: "conv2"', 'name: "conv1"', r'layer "conv1": an earlier layer has the same name'),
    ("train_test", '"qhe"', '"qhee"', r'layer "conv1": unknown filler type "qhee"'),
    ("train_test", "num_output: 10", "num_output: 9", r'prototxt:\d+: layer "(loss|accuracy)": label 9 is out of range: there are 9 classes'),
    ("train_test", "dataset:mnist-sample/train", "my/lmdb", r'prototxt:\d+: layer "data": source .*my/lmdb does not exist'),
    ("train_test", "mnist-sample/train", "mnist-sampel/train", r'unknown data set "mnist-sampel". Did you mean "mnist-sample"'),
    ("train_test", "mnist-sample/train", "mnist-sample", r"use mnist-sample/train or mnist-sample/test"),
    ("train_test", "scale:", 'mean_file: "absent" scale:', r'layer "data": cannot read absent: No such file'),
    ("solver", "train_test.prototxt", "absent.prototxt", r"solver.prototxt: net .*absent.prototxt does not exist"),
    ("solver", "base_lr", "base_rl", r'solver.prototxt:\d+: SolverParameter has no field "base_rl"'),
    ("solver", '"multistep"', '"multi_step"', r'solver.prototxt: unknown lr_policy "multi_step". Did you mean'),
]  # fmt: skip


@pytest.mark.parametrize(("file", "right", "wrong", "message"), MISTAKES)
def test_mistake(file, right, wrong, message, capsys):
    solver = models.build("mnist/FQReLU-QIP-1-4", data="mnist-sample", epochs=1).write("run")
    path = Path("run", f"{file}.prototxt")
    path.write_text(path.read_text().replace(right, wrong, 1))
    with pytest.raises(caffe.Error, match=message):
        caffe.get_solver(solver).step(1)
    assert main(["train", "--solver", str(solver), "--cpu"]) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert re.match(f"caffe: .*{message}", last_line)
    assert len(last_line) < 300


def test_the_line_is_the_layers_own():
    text = "# layer {\nlayer { name: 'a{' type: 'Input' top: 'a' }\n\nlayer {\n type: 'Nope' }"
    with pytest.raises(caffe.Error, match=r"^net\.prototxt:4: "):
        net_from(text)


@pytest.mark.parametrize("label", [3, -1, 0.5, np.nan])
def test_a_bad_label_teaches_nothing(label, device, plan):
    spec = inputs(x=(2, 4), label=(2,))
    spec.fc = L.QIP(spec.x, num_output=3)
    spec.loss = L.SoftmaxWithLoss(spec.fc, spec.label)
    solver = solver_from(spec, 'base_lr: 1 lr_policy: "fixed"')
    solver.net.blobs["x"].data[...] = 1
    solver.net.blobs["label"].data[...] = [0, label]
    before = solver.net.params["fc"][0].data.copy()
    with pytest.raises(caffe.Error, match=f'layer "loss": label {label} is out of range'):
        solver.step(1)
    np.testing.assert_array_equal(solver.net.params["fc"][0].data, before)
    solver.net.blobs["label"].data[...] = 1
    solver.step(1)
    assert (solver.net.params["fc"][0].data != before).any()


@pytest.mark.parametrize(
    ("tear", "splits"),
    [
        (lambda q: L.Slice(q, slice_point=[2, 6], ntop=3, name="tear")[1], True),
        (lambda q: L.Reshape(q, shape={"dim": [0, 4, 8, 4]}, name="tear"), True),
        (lambda q: L.ReLU(L.Flatten(q, name="tear")), True),
        (lambda q: L.Concat(L.Convolution(q, num_output=2, kernel_size=1), q, L.Convolution(q, num_output=2, kernel_size=1), name="tear"), True),
        (lambda q: L.Slice(q, slice_point=4, ntop=2)[1], False),
        (lambda q: L.Reshape(q, shape={"dim": [0, 0, 2, 8]}), False),
        (lambda q: L.Reshape(L.Flatten(q), shape={"dim": [0, 8, 4, 4]}), False),
    ],
)  # fmt: skip
def test_split_quaternions_are_refused(tear, splits):
    spec = inputs(x=(2, 8, 4, 4))
    spec.y = L.FQReLU(tear(L.FQReLU(spec.x)))
    if splits:
        with pytest.raises(caffe.Error, match='layer "y": layer "tear" splits the quaternions'):
            net_from(spec)
    else:
        assert net_from(spec).outputs[-1] == "y"


def test_convolution_in_place_is_refused():
    with pytest.raises(caffe.Error, match="cannot work in place"):
        single_layer("Convolution", (1, 1, 3, 3), num_output=1, kernel_size=1, in_place=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "is empty"), ("\n\x01a", "no layer matches"), ("\n\x7fcut", "damaged")],
)
def test_useless_weights_are_refused(content, message):
    with pytest.raises(caffe.Error, match=f"w.caffemodel.*{message}"):
        single_layer("QFC", (1, 4), num_output=1).copy_from(write("w.caffemodel", content))


def test_a_gpu_that_is_not_there():
    with pytest.raises(caffe.Error, match="cannot use GPU 99"):
        caffe.set_device(99)
