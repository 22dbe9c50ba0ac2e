"""The caffe command and the example scripts, run as a user would."""

import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from caffe.cli import main
from support import ROOT, run_python

COMMAND = [sys.executable, "-m", "caffe"]


def new(folder="my run", epochs=1):
    assert (
        main(["new", "mnist/SQReLU-QIP-1-4", folder, "--data=mnist-sample", f"--epochs={epochs}"])
        == 0
    )
    return f"{folder}/solver.prototxt"


def test_new_train_test_and_time(device, capsys, monkeypatch):
    new()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    where = ["--cpu"] if device == "cpu" else ["-gpu", "0"]
    assert main(["-solver", "../my run/solver.prototxt", "train", *where]) == 0
    log = capsys.readouterr().err
    assert f"Using {device[:3].upper()}" in log
    trained = float(re.findall(r"accuracy = (\S+)", log)[-1])
    assert trained > 0.75

    model = "--model=../my run/train_test.prototxt"
    weights = "-weights=../my run/snapshots/model_iter_157.caffemodel"
    assert main(["test", model, weights, "-iterations", "20", *where]) == 0
    assert float(re.search(r"\] accuracy = (\S+)", capsys.readouterr().err)[1]) == pytest.approx(
        trained
    )

    assert main(["time", model, "--iterations=2", *where]) == 0
    assert re.search(
        r"conv2\tbackward: \S+ ms.*Average Forward-Backward: ", capsys.readouterr().err, re.S
    )


def test_fine_tuning_starts_from_the_weights(capsys):
    assert main(["train", "--solver", new()]) == 0
    capsys.readouterr()
    assert (
        main(
            [
                "train",
                "--solver",
                new("next"),
                "--weights",
                "my run/snapshots/model_iter_157.caffemodel",
            ]
        )
        == 0
    )
    assert float(re.search(r"accuracy = (\S+)", capsys.readouterr().err)[1]) > 0.75


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_signals_snapshot_and_stop(stop):
    command = [*COMMAND, "train", "--solver", new(epochs=100000)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:

        def wait_for(text):
            return next(line for line in process.stderr if text in line)

        wait_for("lr = ")
        process.send_signal(signal.SIGHUP)
        wait_for("Snapshotting solver state")
        wait_for("lr = ")
        process.send_signal(stop)
        state = wait_for("Snapshotting solver state").split(" file ")[1].strip()
        wait_for("Optimization stopped early.")
    assert process.returncode == 0
    assert Path(state).is_file()


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    command = [*COMMAND, "train", "--cpu", "--solver", new(epochs=100000)]
    screen = ""
    with subprocess.Popen(
        command, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    ) as process:
        os.close(theirs)
        while not re.search(
            r"loss [\d.]+  accuracy [\d.]+%  [\d,]+ images/s.*\d+:\d\d.* left", screen
        ):
            screen += os.read(ours, 4096).decode(errors="ignore")
        process.send_signal(signal.SIGINT)
        while "--snapshot 'my run/snapshots/model_iter_" not in screen:
            screen += os.read(ours, 4096).decode(errors="ignore")
    os.close(ours)
    assert process.returncode == 0
    assert "net output" not in screen


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: VERB"),
        ("trian", 'Did you mean "train"'),
        ("train solver.prototxt", "Files follow a flag"),
        ("train", "needs --solver"),
        ("train --slover x", 'Did you mean "--solver"'),
        ("train --solver absent", "cannot read absent"),
        ("train --solver x --weights w --snapshot s", "not both"),
        ("test --model x", "needs --weights"),
        ("time --model x --gpu 0,1", "several GPUs"),
        ("device_query --gpu 99", "cannot use GPU 99"),
        ("new mnist/FQReLu-QIP1 out", 'Did you mean "mnist/FQReLU-QIP-1"'),
        ("new mnist/CONV-ReLU-IP out --init qhe", "he or xavier"),
        ("new mnist/FQReLU-QIP-1 out --data photos", "photos is neither a named data set"),
        ("data cifar", 'Did you mean "cifar10"'),
        ("data mnist --from .", "has no train-images-idx3-ubyte"),
    ],
)
def test_usage_mistakes(arguments, message, capsys):
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_new_keeps_edited_files():
    solver = Path(new())
    solver.write_text("# mine")
    command = ["new", "mnist/FQReLU-QIP-1", "my run"]
    assert (main(command), solver.read_text()) == (1, "# mine")
    assert main([*command, "--force"]) == 0
    assert "base_lr" in solver.read_text()


def test_device_query(capsys):
    assert main(["device_query"]) == 0
    assert re.search(r"CPU: .* thread", capsys.readouterr().err)


def test_script_saves_its_pictures():
    script = ROOT / "scripts" / "train_mnist.py"
    result = run_python(
        script, "--data=mnist-sample", "--epochs=1", "--model=FQReLU-QFC-1-4", "--out=out"
    )
    assert result.returncode == 0, result.stderr
    assert float(re.search(r"Test accuracy: (\S+)%", result.stdout)[1]) > 75
    for picture in ("learning_curves.png", "confusion_matrix.png"):
        assert Path("out", picture).read_bytes().startswith(b"\x89PNG")
