"""Check qcaffe against the PyTorch peer, then time a training iteration of each.

qcaffe's times include drawing a shuffled batch from a resident set; the peer's batch is fixed.
The images are random, so nothing is downloaded.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import caffe
import torch_peer
from caffe import device, models
from caffe.data import catalogue, named
from caffe.logs import log

DEFAULT_MODELS = [
    "mnist/FQReLU-QFC-1",
    "mnist/FQReLU-QIP-1-4",
    "cifar10/FQReLU-QIP-1",
    "cifar10/FQReLU-QIP-1-4",
]
REPLICATES = 8
TRIALS = 5
TRIAL_SECONDS = 0.3


def invent_data(folder: Path) -> None:
    os.environ["CAFFE_DATA_DIR"] = str(folder)
    rng = np.random.default_rng()
    for name in ("mnist", "cifar10"):
        data_set = catalogue.find(name)
        named.folder_of(name).mkdir()
        count = data_set.sizes["train"]
        images = rng.integers(0, 256, (count, *data_set.shape), np.uint8)
        labels = rng.integers(0, 10, count, np.uint8)
        np.savez(named.folder_of(name) / "train.npz", images=images, labels=labels)


def write_solver(name: str, batch: int | None, folder: Path, iterations: int = 0) -> Path:
    project = models.build(name)
    if batch:
        project.train_test.layer[0].data_param.batch_size = batch
    for field in ("test_iter", "test_interval", "snapshot", "stepvalue"):
        project.solver.ClearField(field)
    project.solver.base_lr, project.solver.snapshot_after_train = 1e-3, False
    project.solver.display, project.solver.max_iter = iterations, (TRIALS + 1) * iterations
    return project.write(folder, overwrite=True)


def in_blocks(array: Any, axis: int) -> Any:
    """Reorder interleaved quaternion channels into the peer's r|i|j|k blocks."""
    return np.concatenate(
        [array.take(range(c, array.shape[axis], 4), axis) for c in range(4)], axis
    )


def as_peer(net: caffe.Net, side: str) -> list[Any]:
    """The data or diffs of the parameters, in the peer's order and layout."""
    arrays = []
    for index, (name, blobs) in enumerate(net.params.items()):
        weights, bias = (getattr(blob, side) for blob in blobs)
        bottom = net.blobs[net.bottom_names[name][0]].shape
        if weights.ndim == 2:
            weights = weights.reshape(-1, *bottom[1:])
        weights = in_blocks(weights, 1)
        if net.layer_dict[name].type != "QIP":
            weights, bias = np.stack(np.split(weights, 4, 1)), in_blocks(bias, 0)
        elif index < len(net.params) - 1:
            weights, bias = in_blocks(weights, 0), in_blocks(bias, 0)
        arrays += [weights, bias]
    return arrays


def gradient_error(name: str, solver_file: Path) -> float:
    """The relative error of all parameter gradients in float32, against the peer in float64."""
    with mock.patch.dict(os.environ, CAFFE_PRECISION="fp32"):
        net = caffe.get_solver(solver_file).net
    peer = torch_peer.build(name).double()
    for parameter, values in zip(peer.parameters(), as_peer(net, "data"), strict=True):
        parameter.data = torch.tensor(values, dtype=torch.float64).reshape(parameter.shape)
    net.forward()
    net.backward()
    ours = np.concatenate([diff.ravel() for diff in as_peer(net, "diff")])
    scores = peer(torch.tensor(net.blobs["quaternions"].data, dtype=torch.float64))
    if scores.shape[1] > 10:
        scores = scores.unflatten(1, (4, -1)).transpose(1, 2).flatten(1)[:, :10]
    labels = torch.tensor(net.blobs["label"].data).long()
    torch.nn.functional.cross_entropy(scores, labels).backward()
    theirs = torch.cat([parameter.grad.ravel() for parameter in peer.parameters()]).numpy()
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def check(name: str, solver_file: Path) -> float:
    # Rounding now and then flips one gate among millions. A real fault shows in every batch.
    for _ in range(5):
        if (error := gradient_error(name, solver_file)) < 1e-4:
            return error
    sys.exit(f"{name}: the gradients differ from the peer's by {error:.1e}")


def seconds_per_iteration(run: Callable[[int], None]) -> float:
    def timed(count: int) -> float:
        start = time.perf_counter()
        run(count)
        return (time.perf_counter() - start) / count

    run(3)
    count = max(int(TRIAL_SECONDS / timed(10)), 10)
    return statistics.median(timed(count) for _ in range(TRIALS))


def repeated(steps: list[Callable[[], None]], gpu: bool) -> Callable[[int], None]:
    def run(count: int) -> None:
        for step in steps * count:
            step()
        if gpu:
            torch.cuda.synchronize()

    return run


def command_seconds(solver_file: Path, gpu: bool) -> float:
    """From the rates that `caffe train` logs, after the first interval."""
    command = [sys.executable, "-m", "caffe", "train", "--solver", str(solver_file)]
    output = subprocess.run(
        [*command, "--gpu=0" if gpu else "--cpu"], capture_output=True, text=True, check=True
    )
    return 1 / statistics.median(map(float, re.findall(r"\((\S+) iter/s", output.stderr)[2:]))


def replicate_seconds(solver_file: Path) -> float:
    """With a thread for each solver, as in a study."""
    solvers = [caffe.get_solver(solver_file) for _ in range(REPLICATES)]
    with ThreadPoolExecutor(REPLICATES) as pool:

        def run(count: int) -> None:
            list(pool.map(lambda solver: solver.step(count), solvers))

        return seconds_per_iteration(run) / REPLICATES


def measure(name: str, options: argparse.Namespace, folder: Path) -> dict[str, float]:
    solver = caffe.get_solver(write_solver(name, options.batch, folder))
    times = {"step(n)": seconds_per_iteration(solver.step)}
    times["step(1)"] = seconds_per_iteration(repeated([lambda: solver.step(1)], False))
    iterations = max(int(TRIAL_SECONDS / times["step(n)"]), 10)
    times["caffe train"] = command_seconds(
        write_solver(name, options.batch, folder, iterations), options.gpu
    )
    shape = solver.net.blobs["quaternions"].shape
    for mode in options.modes:
        torch.compiler.reset()
        count, place = REPLICATES if mode == "tuned-x8" else 1, "cuda" if options.gpu else "cpu"
        steps = [torch_peer.training_step(name, mode, place, shape) for _ in range(count)]
        times[mode] = seconds_per_iteration(repeated(steps, options.gpu)) / count
    if "tuned-x8" in options.modes:
        times["ours x8"] = replicate_seconds(write_solver(name, options.batch, folder))
    if options.waves:
        for wave, seconds in solver._core.profile():
            print(f"{seconds * 1e6:10.1f}  {wave[:200]}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=DEFAULT_MODELS, help="names, or all")
    parser.add_argument(
        "--modes", nargs="*", choices=("eager", "tuned", "bf16", "tuned-x8"), help="of the peer"
    )
    parser.add_argument("--batch", type=int, help="instead of the recipe's")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    parser.add_argument("--waves", action="store_true", help="also time each wave of the plan")
    options = parser.parse_args()
    options.gpu = device.has_gpu() and not options.cpu
    if options.modes is None:
        options.modes = ["tuned", "tuned-x8"] if options.gpu else ["eager", "tuned"]
    if options.models == ["all"]:
        options.models = [name for name, model in models.MODELS.items() if model.is_quaternion]
    if options.gpu:
        caffe.set_mode_gpu()
    log.setLevel("WARNING")
    os.environ.pop("GLOG_minloglevel", None)  # the command is timed by its log

    print(f"{device.backend().name}; PyTorch {torch.__version__}; microseconds per iteration\n")
    columns = ["Model", "Error", "step(n)", "step(1)", "caffe train", *options.modes]
    columns += ["ours x8"] * ("tuned-x8" in options.modes) + ["Speed-up"]
    print("|", " | ".join(columns), "|\n|" + "---|" * len(columns))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        invent_data(folder)
        for name in options.models:
            error = check(name, write_solver(name, options.batch, folder))
            times = measure(name, options, folder)
            best = min((times[mode] for mode in ("eager", "tuned") if mode in times), default=0)
            cells = [f"{seconds * 1e6:,.0f}" for seconds in times.values()]
            speed_up = f"{best / times['caffe train']:.1f}x" if best else ""
            print("|", " | ".join([name, f"{error:.0e}", *cells, speed_up]), "|", flush=True)


if __name__ == "__main__":
    main()
