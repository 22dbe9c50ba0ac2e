"""pycaffe's solver: the schedule of tests, log lines and snapshots around the C++ iterations."""

import contextlib
import math
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from caffe import _core
from caffe._core import DivergedError as DivergedError
from caffe.engine import diagnosis, positions
from caffe.engine.net import Net
from caffe.engine.scoring import SLICE_SECONDS, Tally
from caffe.engine.seeds import next_seed
from caffe.proto.params import to_params
from caffe.support.files import StrPath
from caffe.support.logs import describe_output, log
from caffe.support.signals import putting_off_death
from caffe.training import snapshots
from caffe.training.rates import rates, update_rates
from caffe.training.settings import SolverSettings

Scores = dict[str, NDArray[np.float32]]


class _StoppedError(Exception):
    pass


class Monitor:
    """Subclass this and append it to `solver.monitors` to follow training."""

    def trained(self, solver: "Solver", losses: Sequence[float]) -> None:
        """Called after every few iterations, with the loss of each."""

    def testing(self, solver: "Solver") -> None:
        """Called after every few batches of a test."""

    def tested(self, solver: "Solver", net_index: int, scores: Scores) -> None:
        """Called with the mean of each output of a test net."""

    def saved(self, solver: "Solver", weights_file: Path, state_file: Path) -> None:
        """Called after a snapshot."""


class Solver:
    """Trains the net that a solver file names, on the device that is selected."""

    _TYPE: ClassVar[str | None] = None

    def __init__(self, solver_file: StrPath | SolverSettings) -> None:
        settings = solver_file
        if not isinstance(settings, SolverSettings):
            settings = SolverSettings.read(settings, self._TYPE)
        self.param = param = settings.param
        seeds = random.Random(param.random_seed if param.random_seed >= 0 else next_seed())
        self.net = Net.from_description(
            *settings.train_net(), seeds.getrandbits(64), passes=param.iter_size
        )
        self.test_nets = [
            Net.from_description(*n, seeds.getrandbits(64)) for n in settings.test_nets()
        ]
        for net in self.test_nets:
            net.share_with(self.net)
            net.advice.warns_of_weights = False  # it rightly has no statistics yet
        for file in settings.weight_files():
            self.net.copy_from(file)
        self.monitors: list[Monitor] = []
        self._core = _core.Solver(self.net.runner.core, to_params(param))
        self._snapshots = snapshots.Snapshots(settings.snapshot_prefix())
        self._callbacks: list[tuple[Callable[[], object], Callable[[], object]]] = []
        self._slice = 1
        self._stopping = False
        self._saved_at: int | None = None
        self._tests_began: list[positions.Position] | None = None  # while they are running
        self._recent_losses: deque[float] = deque(maxlen=param.average_loss)
        self._last_display = (0, time.perf_counter())
        log.info("Solver scaffolding done.")

    @property
    def iter(self) -> int:
        return self._core.iteration

    @property
    def history(self) -> list[_core.Blob]:
        """A blob for each parameter, then a second such run for rules that keep two."""
        return self._core.history()

    @property
    def lr(self) -> float:
        """The learning rate of the next iteration."""
        return rates(self.param, self.iter, 1)[0]

    def step(self, iterations: int) -> None:
        """Train, with the tests, log lines and snapshots that fall due."""
        self._train_until(self.iter + iterations)

    def _train_until(self, end: int) -> bool:
        """Returns whether it was asked to stop."""
        param = self.param
        self._recent_losses.clear()
        self.net.advice.before_training()
        if param.snapshot:
            self._snapshots.claim(self)
        while self.iter < end and not self._stopping:
            if self._is_due(param.test_interval) and (self.iter > 0 or param.test_initialization):
                self._test_all()
                if self._stopping:  # so that it keeps the weights that were tested
                    break
            displays = self._is_due(param.display)
            losses = self._run(1 if displays else min(self._quiet_stretches(end)))
            if displays:
                self._display(self.iter - 1)
            if self._is_due(param.snapshot):
                self.snapshot()
            for monitor in self.monitors:
                monitor.trained(self, losses)
        stopped, self._stopping = self._stopping, False
        return stopped

    def solve(self, resume_file: StrPath | None = None) -> None:
        """Train up to max_iter."""
        with putting_off_death(self.stop):
            try:
                self._solve(resume_file)
            finally:
                self._snapshots.release()

    def _solve(self, resume_file: StrPath | None) -> None:
        param = self.param
        log.info("Solving %s", self.net.name)
        log.info("Learning Rate Policy: %s", param.lr_policy)
        if resume_file is not None:
            log.info("Restoring previous solver status from %s", resume_file)
            self.restore(resume_file)
        if param.snapshot or param.snapshot_after_train:
            self._snapshots.claim(self)
        self._last_display = (self.iter, time.perf_counter())
        stopped = self._train_to_the_end()
        if (stopped or param.snapshot_after_train) and not self._is_due(param.snapshot):
            self.snapshot()
        if stopped:
            log.info("Optimization stopped early.")
            return
        if self._is_due(param.display):
            self.net.forward()
            self._recent_losses.append(self.net.runner.loss())
            log.info("Iteration %d, loss = %g", self.iter, statistics.fmean(self._recent_losses))
        if self._is_due(param.test_interval):
            self._test_all()
        self._stopping = False
        log.info("Optimization Done.")

    def _train_to_the_end(self) -> bool:
        first = self.iter
        try:
            return self._train_until(self.param.max_iter)
        except BaseException as error:
            # Bad data, a fault in a Python layer or Ctrl-C leaves the weights sound.
            is_sound = not isinstance(error, DivergedError) or diagnosis.BAD_DATA in str(error)
            wanted = self.param.snapshot or self.param.snapshot_after_train
            if is_sound and wanted and self.iter not in (first, self._saved_at):
                with contextlib.suppress(Exception):
                    self.snapshot()
            raise

    def apply_update(self) -> None:
        """Update the weights from the gradients that they hold, and count an iteration."""
        self._core.apply_update(update_rates(self.param, self.iter, 1)[0])

    def add_callback(
        self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object]
    ) -> None:
        """Call these in each iteration, before the passes and before the update."""
        self._callbacks.append((on_start, on_gradients_ready))

    def share_weights(self, net: Net) -> None:
        """Make another net use the weights that are being trained."""
        net.share_with(self.net)

    def stop(self) -> None:
        """Make step return soon, or solve snapshot and return. Safe in a signal handler."""
        self._stopping = True

    def test(self, net_index: int = 0) -> Scores:
        """Run a test net for its test_iter batches, and return the mean of each output."""
        return self._test(net_index, lambda: None)

    def _test(self, net_index: int, between: Callable[[], None]) -> Scores:
        net = self.test_nets[net_index]
        log.info("Iteration %d, Testing net (#%d)", self.iter, net_index)
        net.share_with(self.net)
        scores = Tally().add_passes(net.runner, self.param.test_iter[net_index], 1, between).means()
        if self.param.test_compute_loss:
            weights = net.blob_loss_weights
            log.info("Test loss: %g", sum(weights[name] * v.sum() for name, v in scores.items()))
        _log_outputs("Test", net, scores)
        for monitor in self.monitors:
            monitor.tested(self, net_index, scores)
        return scores

    def snapshot(self) -> None:
        weights_file, state_file = self._snapshots.save(self, self._tests_began)
        self._saved_at = self.iter
        for monitor in self.monitors:
            monitor.saved(self, weights_file, state_file)

    def restore(self, state_file: StrPath) -> None:
        self._snapshots.restore(self, state_file)

    def resume(self) -> Path | None:
        """Restore the newest whole snapshot under snapshot_prefix, if any, and return its file."""
        return self._snapshots.restore_newest(self)

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _quiet_stretches(self, end: int) -> Iterator[int]:
        """The iterations until each thing that needs Python."""
        yield from (self._slice, end - self.iter)
        for interval in (self.param.test_interval, self.param.display, self.param.snapshot):
            if interval:
                yield interval - self.iter % interval

    def _run(self, count: int) -> list[float]:
        first, start = self.iter, time.perf_counter()
        in_python = bool(self._callbacks) or self.net.runner.needs_python
        try:
            if in_python:
                losses = [self._iterate_in_python() for _ in range(count)]
            else:
                losses = self._core.run(update_rates(self.param, first, count))
        except DivergedError as error:
            cause = diagnosis.first_not_finite(
                self.net.runner, 1 if in_python else self.param.iter_size
            )
            raise DivergedError(
                f"training diverged: {error} at iteration {self.iter}. {cause}"
            ) from None
        affordable = int(count * SLICE_SECONDS / (time.perf_counter() - start))
        self._slice = min(max(affordable, 1), _core.Solver.MOST_ITERATIONS_PER_RUN)
        self._recent_losses.extend(losses)
        return losses

    def _iterate_in_python(self) -> float:
        net, loss = self.net, 0.0
        net.clear_param_diffs()
        for on_start, _ in self._callbacks:
            on_start()
        for _ in range(self.param.iter_size):
            net.runner.forward()
            loss += net.runner.loss() / self.param.iter_size
            if not math.isfinite(loss):
                net.runner.core.rewind(1)
                raise DivergedError(f"the loss is {loss}")
            net.runner.backward()
        for _, on_gradients_ready in self._callbacks:
            on_gradients_ready()
        self.apply_update()
        return loss

    def _test_all(self) -> None:
        """Tests that are stopped or snapshotted half-way are run whole on resuming."""

        def between() -> None:
            for monitor in self.monitors:
                monitor.testing(self)
            if self._stopping:
                raise _StoppedError

        self._tests_began = began = [positions.of(net.runner) for net in self.test_nets]
        try:
            for index in range(len(self.test_nets)):
                self._test(index, between)
        except _StoppedError:
            for net, position in zip(self.test_nets, began, strict=True):
                positions.move(net.runner, position)
        finally:
            self._tests_began = None

    def _display(self, iteration: int) -> None:
        now, (last_iteration, then) = time.perf_counter(), self._last_display
        self._last_display = (iteration, now)
        log.info(
            "Iteration %d (%g iter/s, %gs/%d iters), loss = %g",
            iteration,
            (iteration - last_iteration) / (now - then),
            now - then,
            self.param.display,
            statistics.fmean(self._recent_losses),
        )
        _log_outputs("Train", self.net, {n: self.net.blobs[n].data for n in self.net.outputs})
        log.info("Iteration %d, lr = %g", iteration, rates(self.param, iteration, 1)[0])


def _log_outputs(kind: str, net: Net, outputs: Scores) -> None:
    elements = ((name, value) for name, values in outputs.items() for value in values.flat)
    for index, (name, value) in enumerate(elements):
        description = describe_output(name, float(value), net.blob_loss_weights[name])
        log.info("    %s net output #%d: %s", kind, index, description)


class SGDSolver(Solver):
    _TYPE = "SGD"


class NesterovSolver(Solver):
    _TYPE = "Nesterov"


class AdaGradSolver(Solver):
    _TYPE = "AdaGrad"


class RMSPropSolver(Solver):
    _TYPE = "RMSProp"


class AdaDeltaSolver(Solver):
    _TYPE = "AdaDelta"


class AdamSolver(Solver):
    _TYPE = "Adam"


def get_solver(solver_file: StrPath) -> Solver:
    """A solver of the type that the file names."""
    settings = SolverSettings.read(solver_file)
    return next(c for c in Solver.__subclasses__() if settings.param.type == c._TYPE)(settings)
