"""caffe.fit: from a net and data to a trained model, in one call."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from caffe._core import Error
from caffe.data import arrays, sources
from caffe.engine.launch import launch
from caffe.engine.net_source import NetSource, description_of
from caffe.engine.prediction import is_loss
from caffe.models import builders
from caffe.models.loading import load
from caffe.models.model import Model
from caffe.proto import Message, caffe_pb2
from caffe.support.files import as_text, read_bytes
from caffe.support.logs import LogStream, log, only_warnings
from caffe.training import binding, workers
from caffe.training.monitor import Monitor
from caffe.training.notebook import in_notebook
from caffe.training.settings import SolverSettings
from caffe.training.solver import Solver

_USUAL_RATES = {"Adam": 1e-3, "AdamW": 1e-3, "RMSProp": 1e-3, "AdaDelta": 1.0}
_SET_BY_FIT = ("net", "snapshot", "snapshot_prefix", "paths_from_solver_folder", "test_iter")


def _usual_solver(fields: Mapping[str, Any]) -> Message:
    """AdamW, unless a rate or a momentum shows that Caffe's own default is meant."""
    kind = fields.get("type", "SGD" if {"base_lr", "momentum"} & fields.keys() else "AdamW")
    momentum = {"AdaGrad": None, "RMSProp": None, "AdaDelta": 0.95}.get(kind, 0.9)
    return caffe_pb2.SolverParameter(
        type=kind, base_lr=_USUAL_RATES.get(kind, 0.01), momentum=momentum, lr_policy="cosine"
    )


class _Data:
    """Holds arrays, and gives the nets sources for them."""

    def __init__(self, net: Message | None, classes: Sequence[str]) -> None:
        self._net, self.classes, self._held = net, list(classes), list[arrays.ArraySet]()

    def sources(self, given: Sequence[Any]) -> tuple[str, str | None]:
        """For training, and for testing if the data has such a part."""
        if len(given) == 1 and isinstance(given[0], str | os.PathLike):
            return sources.parts_of(os.fspath(given[0]))
        if self._net:
            stored = binding.gather(self._net, given, self.classes)
        else:
            stored = arrays.gather(
                binding.by_name(["x", "y"], given), self.classes, are_pictures=True
            )
        self.classes = stored.classes
        self._held.append(stored)
        return arrays.source_for(stored), None


def _epoch_length(net: Message, solver: Message) -> int:
    layer = next(x for x in net.layer if x.type == "Data")
    count = sources.open_reader(layer, True).count
    kept = count - round(count * solver.validation)
    batch = layer.data_param.batch_size * max(solver.iter_size, 1) * launch().count
    return -(-int(kept) // int(batch))


def _trained_model(solver: Solver) -> Model:
    """Only the leader has the file."""
    file = solver.snapshots.best_file if solver.best else solver.snapshots.last_weights
    if solver.workers.count == 1:
        return load(file)
    with solver.workers.together(), tempfile.TemporaryDirectory(prefix="caffe-fit-") as folder:
        own = read_bytes(file) if solver.workers.is_leader else b""
        content = solver.workers.broadcast("load the model", own)
        if not solver.workers.is_leader:
            (file := Path(folder, "model")).write_bytes(content)
        return load(file)


def _train(solver: Solver) -> None:
    with ExitStack() as stack:
        if LogStream().isatty() and not in_notebook() and solver.workers.is_leader:
            from caffe.training.terminal import ProgressDisplay

            display = stack.enter_context(ProgressDisplay())
            display.follow(solver, solver.net.runner.core.backend.name)
        solver.solve()


def fit(
    net: NetSource,
    x: Any,
    y: Any = None,
    *more: Any,
    epochs: int = 10,
    batch_size: int | None = None,
    validation: Any = None,
    transform: Mapping[str, Any] | None = None,
    classes: Sequence[str] = (),
    recipe: str | None = None,
    monitors: Sequence[Monitor] = (),
    **fields: Any,
) -> Model:
    """Train a net, and return it as a Model.

    `net` is a NetSpec, a NetParameter or a prototxt with a loss, or the name of a ready-made model
    such as "imagenet/resnet-18", which is fitted to the data and trained by its `recipe`.
    `x`, `y` and `more` are an array for each input, in order or in a dict, or else `x` is a folder,
    a named set or an .npz file. Labels may be names. `validation` is a share to hold out, or more
    such data in a tuple.
    `transform` sets fields of transform_param, such as mirror or mixup_alpha.

    Other keywords are solver fields: type, base_lr, weights, ema_decay, keep_best, patience and so
    on. Files are kept only under a snapshot_prefix.
    """
    if not isinstance(epochs, int | np.integer) or epochs < 1:
        raise Error(f"epochs must be a whole number from 1 up, not {epochs}")
    share = float(validation) if isinstance(validation, float | int | np.floating) else 0
    is_named = isinstance(net, str) and builders.is_name(net)
    if is_named:
        builders.require_name(str(net))
    elif recipe:
        raise Error("a recipe is for a ready-made model. Give solver fields and a transform")
    param = None if is_named else description_of(net).param
    with ExitStack() as stack, only_warnings(), workers.join().together():
        lender = _Data(param, classes)
        training, testing = lender.sources([x] if y is None else [x, y, *more])
        if not share and validation:
            held = validation if isinstance(validation, tuple | list) else [validation]
            testing = next(filter(None, lender.sources(held)[::-1]))
        if param is None:
            build = partial(builders.build_for, str(net), training, testing, share, epochs)
            project, batch_size = build(batch_size, recipe), None
            param, solver = project.train_test, project.solver
            if launch().count > 1:  # the schedule is that of the whole batch
                own = next(x.data_param.batch_size for x in param.layer if x.type == "Data")
                solver = build(own * launch().count, recipe).solver
            for field in _SET_BY_FIT:
                solver.ClearField(field)
        elif any(map(is_loss, param.layer)):
            solver = _usual_solver(fields)
        else:
            raise Error("the net has no loss. Add one, with an Input for its target")
        param = binding.bind(param, training, testing, batch_size, transform or {})
        solver.MergeFrom(type(solver)(validation=share, iter_size=fields.get("iter_size")))
        solver.test_interval = epoch = _epoch_length(param, solver)
        solver.max_iter, solver.test_initialization = epochs * epoch, False
        solver.test_iter.extend([0] * bool(testing))
        if not fields.get("snapshot_prefix"):
            folder = tempfile.mkdtemp(prefix="caffe-fit-")
            fields["snapshot_prefix"] = as_text(Path(folder, "model"))
            stack.push(lambda failure, *_: _leave(folder, failure is KeyboardInterrupt))
        trainer = Solver(SolverSettings.read(solver, net=param, **fields))
        if lender.classes and trainer.net.trained:
            trainer.net.trained.class_name[:] = lender.classes
        trainer.monitors += monitors
        _train(trainer)
        return _trained_model(trainer)


def _leave(folder: str, was_interrupted: bool) -> None:
    if was_interrupted and (kept := sorted(Path(folder).glob("*.caffemodel"))):
        log.warning("The weights so far are in %s", kept[-1])
    else:
        shutil.rmtree(folder, ignore_errors=True)
