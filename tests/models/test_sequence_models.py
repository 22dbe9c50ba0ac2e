"""Whole nets of the sequence and colour layers: the examples, training, predicting and export."""

import csv
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe import layers as L
from caffe.cli import main
from support import ROOT, assert_close, solver_from


def test_the_gesture_classifier_learns(capsys):
    runpy.run_path(str(ROOT / "examples/gestures.py"))
    assert float(capsys.readouterr().out.split()[-1]) > 0.95


def test_the_denoising_study_learns():
    shutil.copytree(ROOT / "examples/denoising", "design")
    noisy = -20 * np.log10(runpy.run_path("design/pictures.py")["NOISE"])
    flags = ["--epochs", "3", "--replicates", "1", "--cpu", "--jobs", "1", "--out", "out"]
    assert main(["study", "run", "design/design.toml", *flags]) == 0
    rows = list(csv.DictReader(Path("out/runs.csv").read_text().splitlines()))
    assert len(rows) == 4
    assert all(float(row["test_psnr"]) > noisy + 3 for row in rows)
    assert not caffe.study.load_design("design/design.toml").response.lowest


def encoder(batch, width=2):
    """Attention and a GRU, over an .npz file's sequences."""
    net = caffe.NetSpec()
    net.x, net.length, net.label = L.Data(source="set.npz", batch_size=batch, ntop=3)
    top = L.QFC(net.x, num_output=width, axis=2)
    top = L.Eltwise(top, L.MultiHeadAttention(L.LayerNorm(top), net.length, heads=2))
    top = L.GELU(L.PHM(top, num_output=4 * width, axis=2))
    top = L.QuaternionGRU(top, net.length, num_output=width, bidirectional=True)
    net.scores = L.QIP(L.SequenceMean(top, net.length), num_output=2)
    net.loss = L.SoftmaxWithLoss(net.scores, net.label)
    net.accuracy = L.Accuracy(net.scores, net.label)
    return net


@pytest.fixture
def data(rng):
    """The label is the sign of the last real part, with noise after it."""
    x, lengths = rng.normal(size=(200, 6, 4)).astype("f"), rng.integers(1, 7, 200)
    labels = x[np.arange(200), lengths - 1, 0] > 0
    np.savez("set.npz", x=x, length=lengths, label=labels.astype(int))
    return x, lengths, labels.astype(int)


def test_fit_predict_and_export(data, rng):
    onnxruntime = pytest.importorskip("onnxruntime")
    x, lengths, labels = data
    caffe.fit(encoder(16), *data, epochs=30, base_lr=0.01, type="Adam").save("net.caffemodel")
    model = caffe.load("net.caffemodel")
    chances = model.predict(x, lengths)
    assert np.mean(chances.argmax(1) == labels) > 0.95
    repadded = np.where(np.arange(6)[:, None] < lengths[:, None, None], x, rng.normal(size=x.shape))
    assert_close(model.predict(repadded[:5], lengths[:5]), chances[:5])

    Path("net.prototxt").write_text(str(encoder(16).to_proto()))
    model.export("whole")
    caffe.export.export("net.prototxt", "net.caffemodel", "onnx", "trained")
    longer = {"x": np.pad(x, [(0, 0), (0, 3), (0, 0)]), "length": lengths.astype("f")}
    for file in ("whole.onnx", "trained.onnx"):
        assert_close(onnxruntime.InferenceSession(file).run(None, longer)[0], chances)


def test_training_is_the_same_layer_by_layer_and_after_resuming(data, device, monkeypatch):
    def weights(*steps, plan="on"):
        monkeypatch.setenv("CAFFE_PLAN", plan)
        state = None
        for count in steps:
            settings = 'base_lr: 0.1 lr_policy: "fixed" iter_size: 2 random_seed: 1'
            solver = solver_from(
                encoder(3, 32), f'{settings} snapshot_prefix: "{plan}{len(steps)}"'
            )
            if state:
                solver.restore(state)
            solver.step(count)
            solver.snapshot()
            state = f"{plan}{len(steps)}_iter_{count}.solverstate"
            values = np.hstack([b.data.ravel() for bs in solver.net.params.values() for b in bs])
            del solver
        return values

    whole = weights(3)
    np.testing.assert_array_equal(weights(1, 2), whole)
    assert_close(weights(3, plan="off"), whole, 1e-5)
