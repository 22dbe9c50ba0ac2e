"""Each item that counts enters a score once, and nothing else does."""

import re

import h5py
import numpy as np
import pytest

import caffe
from caffe import layers as L
from caffe.cli import main
from support import assert_close, inputs, net_from, solver_from, write


@pytest.fixture
def data(rng):
    scores, labels = rng.normal(size=(24, 3)), rng.choice([0, 1, 2, 9], 24)
    labels[:6] = 9
    with h5py.File("d.h5", "w") as file:
        file["x"], file["label"] = scores, labels
    write("list", "d.h5")
    return scores[labels != 9], labels[labels != 9]


def judged(spec):
    spec.s = L.Scale(spec.x)
    spec.accuracy, spec.each = L.Accuracy(spec.s, spec.label, ignore_label=9, ntop=2)
    spec.loss = L.SoftmaxWithLoss(spec.s, spec.label, loss_param={"ignore_label": 9})
    return spec


def reading(batch):
    spec = caffe.NetSpec()
    spec.x, spec.label = L.HDF5Data(source="list", batch_size=batch, ntop=2)
    return judged(spec)


def expected(scores, labels):
    hits = scores.argmax(1) == labels
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(len(labels)), labels]
    return [hits.mean(), *(hits[labels == c].mean() for c in range(3)), losses.mean()]


@pytest.mark.parametrize("batch", [1, 5, 24, 50])
def test_the_command_scores_each_labelled_record_once(batch, data, device, capsys):
    net_from(reading(batch)).save("w")
    flag = "--cpu" if device == "cpu" else "--gpu=0"
    assert main(["test", "--model", "net.prototxt", "--weights", "w", flag]) == 0
    found = re.findall(r"\] (?:accuracy|each|loss) = (\S+)", capsys.readouterr().err)
    assert_close(np.array(found, float), expected(*data))


@pytest.mark.parametrize("batch", [2, 6])
def test_a_solver_weights_each_batch_by_its_labels(batch, data, device):
    settings = f'base_lr: 0 lr_policy: "fixed" test_interval: 9 test_iter: {24 // batch}'
    scores = solver_from(reading(batch), settings).test()
    assert_close(np.hstack(list(scores.values())), expected(*data))


def test_a_long_test_keeps_its_precision():
    spec = caffe.NetSpec()
    spec.x = L.DummyData(shape={"dim": [1]}, data_filler={"value": 0.1})
    solver = solver_from(spec, 'base_lr: 0 lr_policy: "fixed" test_interval: 9 test_iter: 300000')
    assert_close(solver.test()["x"], [0.1], 2e-5)


def test_padding_reaches_no_loss_and_no_statistics(data, device):
    scores, labels = data[0][:7], data[1][:7]
    net = net_from(judged(inputs(x=(5, 3), label=(5,))))
    last = net.forward_all(x=scores, label=labels)["loss"][-1]
    assert_close(last, np.mean(np.log(np.exp(scores).sum(1))[5:] - scores[[5, 6], labels[5:]]))
    assert net.blobs["x"].shape == (5, 3)
    spec = inputs(x=(5, 3))
    spec.y = L.BatchNorm(spec.x, eps=1)
    outputs, _ = net_from(spec).forward_backward_all(x=scores, y=scores)
    assert_close(outputs["y"][5:], (scores[5:] - scores[5:].mean(0)) / np.sqrt(scores[5:].var(0) + 1))  # fmt: skip
