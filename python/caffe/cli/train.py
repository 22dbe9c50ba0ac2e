"""caffe train."""

import argparse
import contextlib
import os
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from caffe._core import Error
from caffe.cli.devices import choose_device, named_gpus
from caffe.cli.flags import listed, required
from caffe.cli.launching import run_workers
from caffe.engine.device import gpu_properties
from caffe.proto import caffe_pb2
from caffe.support.logs import LogStream, log
from caffe.support.signals import FATAL
from caffe.training import workers
from caffe.training.monitor import Monitor
from caffe.training.settings import SolverSettings
from caffe.training.solver import Solver


class _SnapshotRequests(Monitor):
    """Takes a requested snapshot between passes, not inside the signal handler."""

    pending = False

    def trained(self, solver: Solver, losses: Sequence[float]) -> None:
        if solver.workers.any("answer signals", self.pending):
            self.pending = False
            solver.snapshot()

    def testing(self, solver: Solver) -> None:
        if solver.workers.count == 1:  # workers do not keep in step within a test
            self.trained(solver, ())


@contextlib.contextmanager
def _handling_signals(solver: Solver, effects: dict[signal.Signals, str]) -> Iterator[None]:
    requests, received = _SnapshotRequests(), set()
    solver.monitors.append(requests)

    def handle(number: int, _frame: object) -> None:
        effect = effects[signal.Signals(number)]
        received.add(number)
        requests.pending |= effect == "snapshot"
        if effect == "stop":
            solver.stop()

    previous = {number: signal.signal(number, handle) for number in effects}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    # torchrun restarts only a job that has failed.
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    if may_restart and solver.workers.any("end", signal.SIGTERM in received):
        raise Error(f"SIGTERM has stopped training at iteration {solver.iter}")


def _settings(options: argparse.Namespace) -> SolverSettings:
    if options.snapshot and options.weights:
        raise Error("give --snapshot to resume or --weights to fine-tune, not both")
    if options.snapshot and options.resume:
        raise Error("give --snapshot FILE or --resume, not both")
    settings = SolverSettings.read(required(options, "solver"))
    param = settings.param
    if param.max_iter == 0:
        raise Error(f"{options.solver}: max_iter is missing or zero")
    param.train_state.MergeFrom(
        caffe_pb2.NetState(level=options.level, stage=listed(options.stage))
    )
    if options.snapshot or options.weights:
        del param.weights[:]
    if options.tensorboard:
        param.tensorboard = True
    return settings


def _start_record(solver: Solver) -> None:
    """A run that writes no weights needs no folder that it can write to."""
    if not (solver.param.snapshot or solver.param.snapshot_after_train or solver.best):
        try:
            solver.start_record()
        except Error as error:
            log.warning("This run keeps no record: %s", error)


def _train_on_several(ordinals: Sequence[int], words: Sequence[str]) -> None:
    for ordinal in ordinals:
        gpu_properties(ordinal)
    workers.require_torch()
    from caffe.training.workers.sums import require_nccl

    require_nccl()
    run_workers(len(ordinals), words)


def train(options: argparse.Namespace) -> None:
    """Train or fine-tune a model."""
    settings = _settings(options)
    everyone = workers.joined()
    if everyone.count == 1 < len(ordinals := named_gpus(options)):
        return _train_on_several(ordinals, options.words)
    with contextlib.ExitStack() as stack:
        display = None
        if LogStream().isatty() and everyone.is_leader:
            from caffe.training.terminal import ProgressDisplay

            display = stack.enter_context(ProgressDisplay(Path(options.solver)))
        device = choose_device(options, settings.param)
        log.info("Using %s", everyone.describe(device))
        solver = Solver(settings)
        resumed = solver.resume() if options.resume else None
        if resumed:
            log.info("Resuming from %s", resumed)
        for file in () if resumed else listed(options.weights):
            log.info("Finetuning from %s", file)
            solver.fine_tune(file)
        if options.snapshot:
            log.info("Restoring previous solver status from %s", options.snapshot)
            solver.restore(options.snapshot)
        _start_record(solver)
        if display:
            display.follow(solver, device)
        effects = dict.fromkeys(FATAL, "stop") | {
            signal.SIGINT: options.sigint_effect,
            signal.SIGHUP: options.sighup_effect,
        }
        log.info("Starting Optimization")
        with _handling_signals(solver, effects):
            solver.solve()
