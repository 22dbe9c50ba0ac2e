"""Trains and scores one run."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from caffe import _core
from caffe._core import Error
from caffe.engine import device, kernel_cache, weights
from caffe.engine.description import Description
from caffe.engine.net import TEST, TRAIN, Net
from caffe.engine.plugins import load_plugin
from caffe.engine.scoring import Tally
from caffe.proto import Message, caffe_pb2, wire
from caffe.proto.files import Block, parse_text
from caffe.study.data import StudyData
from caffe.study.design import Run, digest, digest_of_files
from caffe.study.templates import batch_size, data_layers, epoch_length, file_fields
from caffe.support.errors import at_place
from caffe.support.files import as_file_name, as_text, write_all
from caffe.training.settings import SolverSettings, check_solver
from caffe.training.solver import DivergedError, Monitor, Solver

Point = dict[str, float]

_loading_code = threading.Lock()


@dataclass
class Result:
    row: dict[str, Any]
    curve: list[Point]
    weights: bytes


@dataclass
class Failure:
    cause: str


def _install(run: Run) -> dict[str, str]:
    """Put the design's files on this machine, which may have none, and return their paths."""
    if not run.code and not run.files:
        return {}
    folder = kernel_cache.folder_for(digest([run.code, digest_of_files(run.files)]))
    code = {name: os.fsencode(as_file_name(text)) for name, text in run.code.items()}
    code |= {name: content for name, content in run.files.items() if name.endswith(".py")}
    data = {name: folder / digest(name) for name in run.files.keys() - code.keys()}
    with _loading_code:
        if sys.path[0] != str(folder):
            write_all({folder / name: content for name, content in code.items()}, overwrite=True)
            write_all({path: run.files[name] for name, path in data.items()}, overwrite=True)
            for name in code:
                sys.modules.pop(name.removesuffix(".py"), None)  # an earlier study's, on a worker
                if name.endswith(".cpp"):
                    load_plugin(folder / name)
            sys.path.insert(0, str(folder))
    return {name: as_text(path) for name, path in data.items()}


class _Losses(Monitor):
    def __init__(self, cancelled: threading.Event | None) -> None:
        self.total, self.count, self._cancelled = 0.0, 0, cancelled

    def check_cancelled(self) -> None:
        if self._cancelled and self._cancelled.is_set():
            raise InterruptedError

    def trained(self, solver: Solver, losses: Sequence[float]) -> None:
        self.check_cancelled()
        self.total, self.count = self.total + sum(losses), self.count + len(losses)

    def take_mean(self) -> float:
        mean = self.total / self.count if self.count else math.nan
        self.total, self.count = 0.0, 0
        return mean


class Trainer:
    """A run's solver, and nets that score it on every image of a split exactly once."""

    def __init__(self, run: Run, data: StudyData, backend: _core.Backend) -> None:
        self._paths = _install(run)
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
        for message, name in file_fields(net):
            setattr(message, name, self._paths[getattr(message, name)])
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

    def score(self, split: str, between: Callable[[], None]) -> tuple[float, float]:
        """Accuracy and loss."""
        tally = Tally()
        for net, batch, passes in self.scorers(split):
            tally.add_passes(net.runner, passes, batch, between)
        name = _accuracy_output(net)
        accuracy = round(float(tally.totals[name])) / max(float(tally.weights[name]), 1)
        means = tally.means().items()
        return accuracy, sum(net.blob_loss_weights[n] * float(v.sum()) for n, v in means)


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
            point[f"{split}_accuracy"], point[f"{split}_loss"] = trainer.score(
                split, losses.check_cancelled
            )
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
        "train_accuracy": trainer.score("train", losses.check_cancelled)[0],
        "validation_accuracy": scored.get("validation_accuracy"),
        "epoch": scored["epoch"],
        "final_test_accuracy": curve[-1]["test_accuracy"],
        "diverged": diverged,
        "weights": sum(layer[0].count for layer in solver.net.params.values()),
        "device": backend.name,
        "threads": None if backend.is_gpu else 1,
        "seconds": round(time.perf_counter() - start, 2),
    }
    return Result(
        row, curve, b"".join(wire.sealed(weights.serialised(solver.net.name, solver.net.graph)))
    )


def attempt(
    run: Run, data: StudyData, backend: _core.Backend, cancelled: threading.Event | None = None
) -> Result | Failure:
    try:
        return train(run, data, backend, cancelled)
    except Exception as error:  # one run's fault must not cost the others
        return Failure(str(error) if isinstance(error, Error) else repr(error))


def check(run: Run, data: StudyData) -> None:
    """Find a cell's mistakes before anything is trained."""
    with at_place(f'cell "{run.cell.name}"'):
        net = Trainer(run, data, _core.cpu_backend()).solver.net
        net.advice.before_training()
        size = wire.size_of(weights.serialised(net.name, net.graph))
        wire.require_fit(size, "its weights", "A study cannot store them")
