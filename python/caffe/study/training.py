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
from caffe.engine import device, kernel_cache, trained, weights
from caffe.engine.description import Description
from caffe.engine.net import TEST, TRAIN, Net
from caffe.engine.plugins import load_plugin
from caffe.engine.scoring import Tally, is_accuracy
from caffe.proto import Message, caffe_pb2, wire
from caffe.proto.files import Block, parse_text
from caffe.study.data import StudyData
from caffe.study.design import Run, digest, digest_of_files
from caffe.study.templates import batch_size, data_layers, epoch_length, file_fields, read_from
from caffe.support.errors import at_place, suggestion
from caffe.support.files import as_file_name, as_text, write_all
from caffe.support.installation import VERSION
from caffe.training.monitor import Monitor
from caffe.training.settings import SolverSettings, check_solver
from caffe.training.solver import DivergedError, Solver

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
        self.solver.net.trained = trained.describe(self.scorers("test")[0][0])

    def _net(self, phase: int, source: str) -> Message:
        parse_text(self._run.cell.net, "net", net := caffe_pb2.NetParameter())
        for message, name in file_fields(net):
            setattr(message, name, self._paths[getattr(message, name)])
        for layer in data_layers(net, phase):
            read_from(layer, source, phase)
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
            for shape in (shape for x in param.layer for shape in x.dummy_data_param.shape):
                shape.dim[:1] = [batch] if shape.dim[:1] == [usual] else shape.dim[:1]
            stated = Description(param, Block(self._run.cell.name)), caffe_pb2.NetState(phase=TEST)
            with device.using(self._backend):
                net = Net.from_description(*stated, self._run.seed)
            self.solver.share_weights(net)
            _response_output(net, self._run.response.output)
            nets.append((net, batch, len(rows) // batch))
        return self._scorers.setdefault(split, nets)

    def score(self, split: str, between: Callable[[], None]) -> Point:
        """The response, the weighted loss, and the other outputs that are single numbers."""
        tally = Tally()
        for net, batch, passes in self.scorers(split):
            tally.add_passes(net.runner, passes, batch, between)
        means, response = tally.means(), self._run.response
        name = _response_output(net, response.output)
        value = float(means[name].mean())
        if is_accuracy(net.graph, name) and means[name].size == 1:
            value = round(float(tally.totals[name])) / max(float(tally.weights[name]), 1)
        loss = sum(net.blob_loss_weights[n] * float(v.sum()) for n, v in means.items())
        others = {n: v.item() for n, v in means.items() if v.size == 1 and n != name}
        return others | {"loss": loss, response.name: value}


def _response_output(net: Net, name: str) -> str:
    if name and name not in net.outputs:
        raise Error(f'the test net has no output "{name}"{suggestion(name, net.outputs)}')
    outputs = (net.graph.blob_names[blob] for blob in sorted(net.graph.outputs))
    if not (name := name or next((x for x in outputs if is_accuracy(net.graph, x)), "")):
        raise Error("the net needs an Accuracy layer in phase TEST, or the design a response")
    return name


def evaluated_epochs(run: Run) -> list[int]:
    return [*range(0, run.epochs, run.test_every), run.epochs]


def train(
    run: Run, data: StudyData, backend: _core.Backend, cancelled: threading.Event | None = None
) -> Result:
    start = time.perf_counter()
    trainer = Trainer(run, data, backend)
    solver, losses = trainer.solver, _Losses(cancelled)
    solver.monitors.append(losses)
    blobs, name = solver.averages or solver.learnables, run.response.name
    criterion = "epoch" if run.selection == "final" else f"{run.selection}_{name}"
    sign = -1 if run.response.lowest and run.selection != "final" else 1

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
            scores = trainer.score(split, losses.check_cancelled)
            point |= {f"{split}_{key}": scores[key] for key in (name, "loss", *scores)}
        if curve and (diverged := not math.isfinite(point["test_loss"] + point[f"test_{name}"])):
            break
        curve.append(point)
        kept["last"] = point, [(blob, blob.data.copy()) for blob in blobs]
        # The untrained net is only a last resort.
        if len(curve) <= 2 or sign * (point[criterion] - kept["best"][0][criterion]) > 0:
            kept["best"] = kept["last"]

    scored, values = kept["last" if diverged else "best"]
    weights.assign(values)
    row: dict[str, Any] = {key: value for key, value in scored.items() if key.startswith("test_")}
    row |= {
        f"train_{name}": trainer.score("train", losses.check_cancelled)[name],
        f"validation_{name}": scored.get(f"validation_{name}"),
        "epoch": scored["epoch"],
        f"final_test_{name}": curve[-1][f"test_{name}"],
        "diverged": diverged,
        "weights": sum(layer[0].count for layer in solver.net.params.values()),
        "device": backend.name,
        "threads": None if backend.is_gpu else 1,
        "seconds": round(time.perf_counter() - start, 2),
        "qcaffe version": VERSION,
    }
    with solver.averaged():
        return Result(row, curve, b"".join(wire.sealed(solver.net.serialised())))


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
        size = wire.size_of(net.serialised())
        wire.require_fit(size, "its weights", "A study cannot store them")
