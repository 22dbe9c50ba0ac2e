"""A run survives kills, full disks, bad data and divergence. STRESS=1 runs the long forms."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import caffe
import cases
from caffe import layers as L
from caffe import models
from caffe.cli import main
from support import GAUSSIAN, ROOT, assert_close, inputs, solver_from, write

KILLS = 50 if os.environ.get("STRESS") else 2


def project(folder, iterations=30, snapshot=10, **settings):
    """Shuffles, crops at random, drops out and keeps statistics."""
    built = models.build("mnist/SQReLU-QIP-1-4", data="mnist-sample")
    layers = built.train_test.layer
    layers[0].transform_param.MergeFrom(type(layers[0].transform_param)(pad=2, crop_size=28))
    at = next(i for i, layer in enumerate(layers) if layer.name == "fc2")
    for kind in ("Dropout", "BatchNorm", "Dropout"):
        layers.insert(at, type(layers[0])(name=kind, type=kind, bottom=["fc1"], top=["fc1"]))
    built.solver.test_iter[0] = 2
    built.solver.MergeFrom(
        type(built.solver)(
            **{"max_iter": iterations, "snapshot": snapshot, "random_seed": 1, "test_interval": 25}
            | settings
        )
    )
    return built.write(folder, overwrite=True)


def train(solver, *flags):
    return main(["train", "--solver", str(solver), "--cpu", *flags])


def weights(folder, iteration=30):
    return Path(folder, f"snapshots/model_iter_{iteration}.caffemodel").read_bytes()


@pytest.fixture
def expected():
    assert train(project("whole")) == 0
    return weights("whole")


def test_a_killed_run_resumes_to_the_same_bits():
    """It spends most of its time on snapshots, so that is where most kills land."""
    iterations, draws = 60, random.Random(0)
    assert train(project("whole", iterations, 1)) == 0
    for kill in range(KILLS):
        solver = project("run", iterations, 1)
        process = subprocess.Popen(
            [sys.executable, "-m", "caffe", "train", "--solver", solver, "--cpu", "--resume"],
            stderr=subprocess.DEVNULL,
        )
        trigger = Path(f"run/snapshots/model_iter_{draws.randrange(1, 40)}.caffemodel")
        while not trigger.exists() and process.poll() is None:
            time.sleep(0.001)
        time.sleep(draws.uniform(0, 0.01))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        moved = Path("run").rename(f"moved {kill}")
        assert train(moved / "solver.prototxt", "--resume") == 0
        assert weights(moved, iterations) == weights("whole", iterations)
        assert not list(moved.rglob("*.partial"))
        shutil.rmtree(moved)


@pytest.mark.parametrize("damage", ["cut", "flip", "remove"])
@pytest.mark.parametrize("suffix", ["caffemodel", "solverstate"])
def test_resume_passes_over_a_damaged_snapshot(suffix, damage, expected, capsys):
    assert train(project("run", 20)) == 0
    file = Path(f"run/snapshots/model_iter_20.{suffix}")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.unlink() if damage == "remove" else file.write_bytes(
        content[: -1000 if damage == "cut" else None]
    )
    assert train(project("run"), "--resume") == 0
    assert "Resuming from run/snapshots/model_iter_10.solverstate" in capsys.readouterr().err
    assert weights("run") == expected


@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_resume_follows_the_latest_run_not_the_longest(form):
    for iterations in (40, 10):
        assert train(solver := project("run", iterations, snapshot_format=form)) == 0
    assert "iter_10." in caffe.get_solver(solver).resume().name


def test_resume_starts_only_if_there_is_nothing_and_repeats_nothing(expected, capsys):
    for _ in range(2):
        assert (
            train(
                project("run"), "--resume", "--weights", "whole/snapshots/model_iter_10.caffemodel"
            )
            == 0
        )
    assert capsys.readouterr().err.count("Finetuning") == 1
    assert len(list(Path("run/snapshots").glob("*iter*"))) == 6
    for file in Path("run/snapshots").glob("*.caffemodel"):
        file.write_bytes(b"")
    assert train("run/solver.prototxt", "--resume") == 1
    assert "none of the 3 snapshots" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_a_full_disk_leaves_earlier_snapshots_whole(form):
    solver = caffe.get_solver(project("run", snapshot_format=form))
    solver.step(10)
    before = {path: path.read_bytes() for path in Path("run/snapshots").glob("*iter*")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        for action in (solver.snapshot, lambda: solver.step(10)):
            with pytest.raises(caffe.Error, match=r"cannot write run/snapshots/model_iter_"):
                action()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in Path("run/snapshots").glob("*iter*")} == before


def test_recurrent_and_memory_layers_resume_exactly(device, rng):
    spec = caffe.NetSpec()
    spec.x, spec.target = L.MemoryData(batch_size=2, channels=1, height=1, width=3, ntop=2)
    spec.continues = L.DummyData(shape={"dim": [2, 1]}, data_filler={"value": 1})
    spec.loss = L.EuclideanLoss(
        L.LSTM(spec.x, spec.continues, num_output=1, weight_filler=GAUSSIAN), spec.target
    )
    arrays = rng.normal(size=(10, 1, 1, 3)), rng.normal(size=10)
    whole, resumed = (
        solver_from(spec, 'base_lr: 0.1 lr_policy: "fixed" snapshot: 3') for _ in range(2)
    )
    whole.net.set_input_arrays(*arrays)
    whole.step(5)
    resumed.resume()
    resumed.net.set_input_arrays(*arrays)
    resumed.step(2)
    np.testing.assert_array_equal(cases.weights_of(resumed.net), cases.weights_of(whole.net))


def test_a_stored_run_of_format_1_goes_on_as_it_did(device):
    """It has the attention, PHM and quaternion norm layers, a checksum and places in the data."""
    folder = shutil.copytree(ROOT / "tests/stored/run_format_1", "run")
    solver, losses = caffe.get_solver(f"{folder}/solver.prototxt"), []
    assert solver.resume().name == "model_iter_3.solverstate"
    for _ in range(3):
        solver.step(1)
        losses.append(float(solver.net.blobs["loss"].data))
    assert_close(losses, [2.442103, 2.497489, 2.610502])


def test_a_stored_run_with_averaged_weights_predicts_and_goes_on_as_it_did(device):
    """It has AdamW's moments, a validation split, mixup, and weights that are a whole model."""
    folder = shutil.copytree(ROOT / "tests/stored/whole_model_format_1", "run")
    picture, model = np.load("run/data.npz")["x"][:1], caffe.load("run/model_iter_3.caffemodel")
    assert list(model.classes) == ["blue", "green", "red"]
    assert_close(model.predict(picture), [[0.00547006, 0.0217803, 0.97274965]])
    solver = caffe.get_solver(f"{folder}/solver.prototxt")
    assert solver.resume().name == "model_iter_3.solverstate"
    solver.step(3)
    solver.snapshot()
    assert_close(solver.net.blobs["loss"].data, 0.0823599)
    later = caffe.load("run/model_iter_6.caffemodel")
    assert_close(later.predict(picture), [[7.041723e-04, 3.4222058e-03, 0.99587363]])


def test_layers_of_one_name_draw_their_own_numbers():
    text = 'layer { type: "DummyData" top: "%s" dummy_data_param { shape { dim: 9 } data_filler { type: "gaussian" } } }'
    outputs = caffe.Net(write("net.prototxt", text % "a" + text % "b"), caffe.TRAIN).forward()
    assert (outputs["a"] != outputs["b"]).all()


def shrinking():
    spec = caffe.NetSpec()
    spec.x = L.DummyData(shape={"dim": [4, 4]}, data_filler={"type": "uniform", "min": 1, "max": 2})
    spec.fc = L.InnerProduct(spec.x, num_output=1, weight_filler={"value": 1}, bias_term=False)
    spec.root = L.Power(spec.fc, power=0.5)
    spec.act = L.TanH(spec.root, in_place=True)
    spec.loss = L.Reduction(spec.act, loss_weight=1)
    return spec


@pytest.mark.parametrize("in_python", [False, True])
@pytest.mark.parametrize("iter_size", [1, 3])
def test_divergence_names_the_layer_and_keeps_the_last_good_snapshot(iter_size, in_python, device):
    solver = solver_from(
        shrinking(),
        f'base_lr: 0.02 lr_policy: "fixed" max_iter: 5000 snapshot: 7 iter_size: {iter_size}',
    )
    if in_python:
        solver.add_callback(lambda: None, lambda: None)
    with pytest.raises(caffe.DivergedError, match='is that of Power layer "root"') as raised:
        solver.solve()
    assert f"the loss is nan at iteration {solver.iter}." in str(raised.value)
    assert np.isfinite(solver.net.params["fc"][0].data).all()
    last = solver.iter // 7 * 7
    assert last > 0
    assert solver.resume().name == f"solver_iter_{last}.solverstate"


def test_bad_data_is_told_from_a_bad_update(device):
    spec = inputs(x=(1, 4))
    spec.fc = L.InnerProduct(spec.x, num_output=1, weight_filler={"value": 1})
    spec.loss = L.Power(spec.fc, power=0.5, loss_weight=1)
    solver = solver_from(spec, 'base_lr: 0.1 lr_policy: "fixed" snapshot: 1')
    solver.net.blobs["x"].data[0, 0] = np.inf
    with pytest.raises(caffe.DivergedError, match='The data of Input layer "x"'):
        solver.step(1)
    solver.net.blobs["x"].data[...] = 0  # the loss is 0, and its slope is not finite
    with pytest.raises(
        caffe.DivergedError, match='weights of layer "fc" are not finite, so no snapshot'
    ):
        solver.step(1)
    assert not list(Path().glob("solver_iter*"))


def test_a_run_that_meets_a_bad_file_goes_on_once_it_is_mended(monkeypatch, rng):
    import cv2

    monkeypatch.setattr("caffe.data.sources.MOST_RESIDENT_BYTES", 0)
    for name in ("first", "late"):
        cv2.imwrite(f"{name}.png", rng.integers(0, 256, (3, 3, 3), np.uint8))
    spec = caffe.NetSpec()
    spec.x, spec.label = L.ImageData(
        source=write("list", "first.png 0\n" * 5000 + "late.png 1\n"), batch_size=64, ntop=2
    )
    spec.loss = L.SoftmaxWithLoss(L.QIP(spec.x, num_output=2), spec.label)
    settings = 'base_lr: 1e-6 momentum: 0.9 lr_policy: "fixed" max_iter: 90 random_seed: 1 snapshot_prefix: '
    (whole := solver_from(spec, settings + '"whole"')).solve()
    Path("late.png").rename("away.png")
    with pytest.raises(caffe.Error, match=r"late\.png"):
        solver_from(spec, settings + '"run"').solve()
    Path("away.png").rename("late.png")
    resumed = solver_from(spec, settings + '"run"')
    assert resumed.resume().name == "run_iter_64.solverstate"
    resumed.solve()
    np.testing.assert_array_equal(cases.weights_of(resumed.net), cases.weights_of(whole.net))


class Acting(caffe.Monitor):
    """Acts once, in the test or after the training that reaches iteration 25."""

    def __init__(self, action, moment):
        self.waits, self.action = int(moment == "testing"), action  # for one batch
        setattr(self, moment, self.act)

    def act(self, solver, *_):
        self.waits -= solver.iter == 25
        if self.waits == -1 and solver.iter == 25:
            self.action(solver)


@pytest.mark.parametrize("action", ["stop", "snapshot"])
def test_a_test_can_be_interrupted_and_is_then_run_whole(action, monkeypatch):
    monkeypatch.setattr("caffe.engine.scoring.SLICE_SECONDS", 0)
    (whole := caffe.get_solver(project("whole"))).solve()
    solver = caffe.get_solver(project("run"))
    solver.monitors.append(Acting(getattr(caffe.Solver, action), "testing"))
    solver.solve()
    assert solver.iter == (25 if action == "stop" else 30)
    (resumed := caffe.get_solver(project("run"))).solve("run/snapshots/model_iter_25.solverstate")
    assert resumed.test() == whole.test()


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ZeroDivisionError, MemoryError])
def test_whatever_ends_training_the_snapshot_comes_first(fault, expected):
    def fail(_):
        raise fault

    (solver := caffe.get_solver(project("run"))).monitors.append(Acting(fail, "trained"))
    with pytest.raises(fault):
        solver.solve()
    assert (
        train("run/solver.prototxt", "--snapshot", "run/snapshots/model_iter_25.solverstate") == 0
    )
    assert weights("run") == expected


def test_a_log_that_cannot_be_written_costs_nothing(expected):
    command = [sys.executable, "-m", "caffe", "train", "--cpu", "--solver", project("run")]
    with Path("/dev/full").open("w") as full:
        subprocess.run(command, stderr=full)
    assert weights("run") == expected


def test_a_second_process_on_one_prefix_is_refused():
    (solver := caffe.get_solver(project("run"))).step(1)
    command = [sys.executable, "-m", "caffe", "train", "--cpu", "--solver", "run/solver.prototxt"]
    assert "another process is training" in subprocess.run(command, capture_output=True, text=True).stderr  # fmt: skip
    solver.solve()
    assert subprocess.run(command, capture_output=True).returncode == 0
    assert not list(Path("run/snapshots").glob(".*"))


def test_a_snapshot_that_fails_its_checksum_is_not_resumed():
    (solver := caffe.get_solver(project("run"))).step(10)
    solver.net.params["fc2"][0].data[...] = 0
    solver.net.save("run/snapshots/model_iter_10.caffemodel")
    with pytest.raises(caffe.Error, match="not the ones that were saved"):
        solver.restore("run/snapshots/model_iter_10.solverstate")


def test_data_that_is_not_finite_costs_no_training():
    spec = caffe.NetSpec()
    spec.x, spec.y = L.MemoryData(batch_size=1, channels=1, height=1, width=1, ntop=2)
    spec.loss = L.EuclideanLoss(L.InnerProduct(spec.x, num_output=1), spec.y)
    solver = solver_from(spec, 'base_lr: 0.1 lr_policy: "fixed" max_iter: 9')
    solver.net.set_input_arrays(np.reshape([1, 1, 1, np.nan], (4, 1, 1, 1)), np.ones(4))
    with pytest.raises(caffe.DivergedError, match="The data of MemoryData"):
        solver.solve()
    assert solver.resume().name == "solver_iter_3.solverstate"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_ends_a_script_only_after_a_snapshot(number):
    code = f"""import caffe, signal
solver = caffe.get_solver("{project("run", snapshot=0)}")
solver.add_callback(lambda: solver.iter == 3 and signal.raise_signal({int(number)}), lambda: None)
solver.solve()"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == -number
    assert len(list(Path("run/snapshots").glob("*.solverstate"))) == 1
