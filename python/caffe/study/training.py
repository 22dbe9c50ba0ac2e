"""Trains and scores one run."""

import math
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from caffe import _core
from caffe._core import Error
from caffe.engine import device, weights
from caffe.engine.description import Description
from caffe.engine.net import TEST, TRAIN, Net
from caffe.engine.plugins import load_plugin
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block, parse_text
from caffe.study.data import StudyData
from caffe.study.design import Run, digest
from caffe.study.templates import batch_size, data_layers, epoch_length
from caffe.support.errors import at_place
from caffe.support.files import cache_folder, write_new
from caffe.training.settings import SolverSettings, check_solver
from caffe.training.solver import DivergedError, Monitor, Solver

Point = dict[str, float]

_loading_code = threading.Lock()


@dataclass
class Result:
    row: dict[str, Any]
    curve: list[Point]
    weights: bytes


def _load_code(code: dict[str, str]) -> None:
    """Make the design's layers available on this machine, which may have none of its files."""
    folder = cache_folder("CAFFE_KERNEL_DIR", "kernels").absolute() / digest(code)
    with _loading_code:
        if not code or sys.path[0] == str(folder):
            return
        for name, text in code.items():
            write_new(folder / name, text.encode(), overwrite=True)
            sys.modules.pop(name.removesuffix(".py"), None)  # an earlier study's, on a worker
            if name.endswith(".cpp"):
                load_plugin(folder / name)
        sys.path.insert(0, str(folder))


class _Losses(Monitor):
    def __init__(self, cancelled: threading.Event | None) -> None:
        self.total, self.count, self._cancelled = 0.0, 0, cancelled

    def trained(self, solver: Solver, losses: Sequence[float]) -> None:
        if self._cancelled and self._cancelled.is_set():
            raise InterruptedError
        self.total, self.count = self.total + sum(losses), self.count + len(losses)

    def take_mean(self) -> float:
        mean = self.total / self.count if self.count else math.nan
        self.total, self.count = 0.0, 0
        return mean


class Trainer:
    """A run's solver, and nets that score it on every image of a split exactly once."""

    def __init__(self, run: Run, data: StudyData, backend: _core.Backend) -> None:
        _load_code(run.code)
        self._run, self._data, self._backend = run, data, backend
        self._scorers: dict[str, list[tuple[Net, int, int]]] = {}
        parse_text(run.cell.solver, "solver", param := caffe_pb2.SolverParameter())
        check_solver(param)
        param.random_seed, param.display = run.seed, 0
        param.net_param.CopyFrom(self._net(TRAIN, data.source("train", backend)))
        self.epoch_length = epoch_length(param, param.net_param, data)
        with device.using(backend):
            self.solver = Solver(SolverSettings(param, Block(run.cell.name)))
        self.scorers("test")

    def _net(self, phase: int, source: str) -> Message:
        parse_text(self._run.cell.net, "net", net := caffe_pb2.NetParameter())
        for layer in data_layers(net, phase):
            layer.data_param.source = source
            # Class folders and many arrays come sorted by label.
            if phase == TRAIN and not layer.data_param.HasField("shuffle"):
                layer.data_param.shuffle = True
        return net

    def scorers(self, split: str) -> list[tuple[Net, int, int]]:
        """Nets with their batch sizes and passes: one for the whole batches, one for the rest."""
        if split in self._scorers:
            return self._scorers[split]
        size, usual = self._data.size(split), batch_size(self._net(TEST, ""), TEST)
        whole = size - size % usual
        nets = []
        for rows in filter(None, (range(whole), range(whole, size))):
            param = self._net(TEST, self._data.source(split, self._backend, rows))
            batch = min(usual, len(rows))
            data_layers(param, TEST)[0].data_param.batch_size = batch
            stated = Description(param, Block(self._run.cell.name)), caffe_pb2.NetState(phase=TEST)
            with device.using(self._backend):
                net = Net.from_description(*stated, self._run.seed)
            net.share_with(self.solver.net)
            _accuracy_output(net)
            nets.append((net, batch, len(rows) // batch))
        return self._scorers.setdefault(split, nets)

    def score(self, split: str) -> tuple[float, float]:
        """Accuracy and loss."""
        correct, loss = 0, 0.0
        for net, batch, passes in self.scorers(split):
            means = net.runner.mean_outputs(passes)
            correct += round(float(means[_accuracy_output(net)]) * batch * passes)
            loss += (
                batch
                * passes
                * sum(net.blob_loss_weights[n] * float(v.sum()) for n, v in means.items())
            )
        return correct / self._data.size(split), loss / self._data.size(split)


def _accuracy_output(net: Net) -> str:
    for name, layer in net.layer_dict.items():
        if layer.type == "Accuracy" and net.top_names[name][0] in net.outputs:
            return net.top_names[name][0]
    raise Error("the net needs an Accuracy layer in phase TEST")


def evaluated_epochs(run: Run) -> list[int]:
    return [*range(0, run.epochs, run.test_every), run.epochs]


def train(
    run: Run, data: StudyData, backend: _core.Backend, cancelled: threading.Event | None = None
) -> Result:
    start = time.perf_counter()
    trainer = Trainer(run, data, backend)
    solver, losses = trainer.solver, _Losses(cancelled)
    solver.monitors.append(losses)
    blobs = [blob for layer in solver.net.params.values() for blob in layer]
    criterion = "epoch" if run.selection == "final" else f"{run.selection}_accuracy"

    curve: list[Point] = []
    kept: dict[str, tuple[Point, weights.Assignments]] = {}
    diverged = False
    for epoch in evaluated_epochs(run):
        try:
            solver.step(epoch * trainer.epoch_length - solver.iter)
        except DivergedError:
            diverged = True
            break
        point = {"epoch": epoch, "train_loss": losses.take_mean()}
        for split in (split for split in data.splits if split != "train"):
            point[f"{split}_accuracy"], point[f"{split}_loss"] = trainer.score(split)
        if curve and (diverged := not math.isfinite(point["test_loss"])):
            break
        curve.append(point)
        kept["last"] = point, [(blob, blob.data.copy()) for blob in blobs]
        # The untrained net is only a last resort.
        if len(curve) <= 2 or point[criterion] > kept["best"][0][criterion]:
            kept["best"] = kept["last"]

    scored, values = kept["last" if diverged else "best"]
    weights.assign(values)
    row = {
        "test_accuracy": scored["test_accuracy"],
        "train_accuracy": trainer.score("train")[0],
        "validation_accuracy": scored.get("validation_accuracy"),
        "epoch": scored["epoch"],
        "final_test_accuracy": curve[-1]["test_accuracy"],
        "diverged": diverged,
        "weights": sum(layer[0].count for layer in solver.net.params.values()),
        "device": backend.name,
        "threads": None if backend.is_gpu else 1,
        "seconds": round(time.perf_counter() - start, 2),
    }
    return Result(row, curve, solver.net.to_proto().SerializeToString())


def check(run: Run, data: StudyData) -> None:
    """Find a cell's mistakes before anything is trained."""
    with at_place(f'cell "{run.cell.name}"'):
        Trainer(run, data, _core.cpu_backend())
