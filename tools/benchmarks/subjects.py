"""qcaffe's side of the benchmarks, and its comparison with a peer. It writes files where it is."""

import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

import caffe
from benchmarks.measuring import TRIAL_SECONDS, TRIALS, Run, place, repeated, seconds_each
from caffe import models
from caffe.proto import Message, caffe_pb2
from peers import modes


def write(project: models.Project, iterations: int = 0) -> Path:
    """With a solver that only trains, for some logged intervals of `iterations`."""
    project.solver = caffe_pb2.SolverParameter(
        net="train_test.prototxt",
        paths_from_solver_folder=True,
        base_lr=1e-5,
        lr_policy="fixed",
        momentum=0.9,
        weight_decay=5e-4,
        snapshot_after_train=False,
        display=iterations,
        max_iter=(TRIALS + 1) * iterations,
    )
    return project.write("subject", overwrite=True)


def from_deploy(deploy: Message, batch: int) -> models.Project:
    """Trains on a fixed batch, as the peers do. The deploy net starts with its Input."""
    deploy.layer[0].input_param.shape[0].dim[0] = batch
    training = caffe_pb2.NetParameter(
        layer=[layer for layer in deploy.layer if layer.type != "Softmax"]
    )
    scores = next(layer.top[0] for layer in reversed(training.layer) if layer.top)
    training.layer[0].top.append("label")
    training.layer[0].input_param.shape.add(dim=[batch])
    training.layer.add(name="loss", type="SoftmaxWithLoss", bottom=[scores, "label"], top=["loss"])
    return models.Project(training, deploy, None)


def _with_batch(net: caffe.Net) -> caffe.Net:
    images = net.blobs[net.inputs[0]]
    images.data[...] = np.random.default_rng(0).standard_normal(images.shape, np.float32)
    return net


def trainer(project: models.Project) -> caffe.Solver:
    solver = caffe.get_solver(write(project))
    _with_batch(solver.net)
    return solver


def predictor(solver: caffe.Solver) -> caffe.Net:
    net = caffe.Net("subject/deploy.prototxt", caffe.TEST)
    net.share_with(solver.net)
    return _with_batch(net)


def train_arguments(solver: Path) -> list[str]:
    return [
        "-m",
        "caffe",
        "train",
        "--solver",
        str(solver),
        "--cpu" if place() == "cpu" else "--gpu=0",
    ]


def command_seconds(project: models.Project, estimate: float) -> float:
    """From the rates that `caffe train` logs, after the first interval."""
    solver = write(project, max(int(TRIAL_SECONDS / estimate), 2))
    command = [sys.executable, *train_arguments(solver)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return 1 / statistics.median(map(float, re.findall(r"\((\S+) iter/s", log)[2:]))


def peer_runs(
    create: Callable[[], Any], mode: str, shape: tuple[int, ...], training: bool
) -> list[Run]:
    """Eager is tried in both layouts."""
    step = modes.training_step if training else modes.inference_step
    layouts = [True, False] if mode == "eager" else [True]
    replicates = range(8 if mode == "tuned-x8" else 1)
    return [
        repeated(*(step(create(), mode, place(), shape, last) for _ in replicates))
        for last in layouts
    ]


def beside_peer(
    ours: Sequence[Run],
    create: Callable[[], Any],
    peer_modes: Sequence[str],
    shape: tuple[int, ...],
    training: bool,
) -> tuple[list[float], list[float]]:
    """Seconds for each of our runs, and for each of the peer's modes."""
    torch.compiler.reset()
    theirs = [peer_runs(create, mode, shape, training) for mode in peer_modes]
    times = iter(seconds_each(*ours, *(run for runs in theirs for run in runs)))
    return [next(times) for _ in ours], [min([next(times) for _ in runs]) for runs in theirs]


def output_error(net: caffe.Net, model: Any, blob: str) -> float:
    """Gives the net the peer's weights, and compares a blob with the peer's output."""
    orders = caffe.load_torch_weights(net, model.state_dict())
    with torch.no_grad():
        expected = model(torch.tensor(net.blobs[net.inputs[0]].data)).numpy()
    expected = expected[:, orders.get(net.outputs[0], slice(None))]
    return float(
        np.linalg.norm(net.forward([blob])[blob].reshape(expected.shape) - expected)
        / np.linalg.norm(expected)
    )


def print_stages(solver: caffe.Solver) -> None:
    for stage, seconds in solver._core.profile():
        print(f"{seconds * 1e6:10.1f}  {stage[:200]}")
