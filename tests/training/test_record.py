"""A run's log, metrics, events and curves, and what a notebook shows."""

import csv
import struct
from pathlib import Path

import nbclient
import nbformat
import pytest
from tensorboardX.proto.event_pb2 import Event

import caffe
from caffe import layers as L
from caffe.cli import main
from caffe.support.logs import terminal
from support import ROOT, write


@pytest.fixture
def spec():
    net = caffe.NetSpec()
    net.x, net.y = L.Data(source="dataset:mnist-sample/test", batch_size=50, scale=1 / 255, ntop=2)
    net.fc = L.InnerProduct(net.x, num_output=10)
    net.accuracy, net.each = L.Accuracy(net.fc, net.y, ntop=2)
    net.loss = L.SoftmaxWithLoss(net.fc, net.y, loss_weight=3)
    return net


def solver_file(spec, settings=""):
    write("net.prototxt", spec.to_proto())
    return write("solver.prototxt", f'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" max_iter: 40 test_iter: 2 test_interval: 20 {settings}')  # fmt: skip


def points(file, net, name):
    rows = csv.DictReader(Path(file).read_text().splitlines())
    return {
        int(r["iteration"]): float(r["value"]) for r in rows if (r["net"], r["name"]) == (net, name)
    }


@pytest.mark.parametrize("settings", ["", "snapshot_after_train: false"])
def test_even_a_quiet_run_keeps_its_log_and_metrics(spec, capfd, settings):
    terminal.setLevel("ERROR")
    assert main(["train", "--solver", solver_file(spec, f"display: 10 {settings}")]) == 0
    assert not capfd.readouterr().err
    text = Path("solver_run.log").read_text()
    assert "with seed" in text and "Test net output #0: accuracy" in text and "Done." in text
    assert list(points("solver_metrics.csv", "test", "each[9]")) == [0, 20, 40]
    assert points("solver_metrics.csv", "solver", "loss")[2] == pytest.approx(3 * 2.3, 0.02)
    for source in ("solver_metrics.csv", "solver_run.log"):
        assert main(["plot", source, "--out", "curves.svg"]) == 0
        assert "test[9]" in Path("curves.svg").read_text()


def test_a_new_run_moves_the_last_ones_record_away(spec):
    for _ in range(2):
        assert main(["train", "--solver", solver_file(spec)]) == 0
    (earlier,) = Path().glob("before-*")
    assert (earlier / "solver_run.log").read_text().count("Optimization Done") == 1
    assert points(earlier / "solver_metrics.csv", "test", "loss").keys() == {0, 20, 40}


def test_the_log_ends_with_the_cause_of_a_failure(spec):
    assert main(["train", "--solver", solver_file(spec, "weight_decay: 1e30")]) == 1
    assert "diverged" in Path("solver_run.log").read_text().splitlines()[-1]


def test_tensorboard_gets_the_same_points(spec):
    assert main(["train", "--tensorboard", "--solver", solver_file(spec)]) == 0
    (file,) = Path("solver_tensorboard").iterdir()
    content, found = file.read_bytes(), {}
    while content:
        (size,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        for value in event.summary.value:
            if value.tag == "accuracy/test":
                found[event.step] = value.simple_value
    assert found == pytest.approx(points("solver_metrics.csv", "test", "accuracy"))


def test_a_solver_from_a_spec_writes_nothing_and_describes_itself(spec):
    solver = caffe.AdamWSolver(spec, base_lr=0.01, max_iter=3)
    solver.solve()
    assert not list(Path().iterdir())
    assert "AdamWSolver at iteration 3 of 3" in repr(solver) and "7,850 parameters" in repr(solver)
    assert "fc (InnerProduct)" in repr(spec) and "kernel_size" in L.Convolution.__doc__
    assert "10, 784" in repr(solver.net.params["fc"][0]) and "FQReLU" in dir(L)


def test_the_notebook_runs_and_shows_its_progress():
    notebook = nbformat.read(ROOT / "examples/quaternions.ipynb", 4)
    nbclient.execute(notebook, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert (
        "<progress" in pages and "Learning curves" in pages and "validation accuracy 0.9" in pages
    )
    assert not [output for output in outputs if output.get("name") == "stderr"]
