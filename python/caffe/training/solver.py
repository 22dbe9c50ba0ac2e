"""pycaffe's solver: the schedule of tests, log lines and snapshots around the C++ iterations."""

import contextlib
import math
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from caffe import _core
from caffe._core import DivergedError as DivergedError
from caffe.engine import diagnosis, positions, trained, weights
from caffe.engine.net import Net
from caffe.engine.scoring import SLICE_SECONDS, Tally, score_each_record
from caffe.engine.seeds import next_seed
from caffe.proto.params import to_params
from caffe.support.files import StrPath
from caffe.support.logs import describe_output, log
from caffe.support.signals import putting_off_death
from caffe.training import averaging
from caffe.training.best import Best
from caffe.training.fine_tuning import fine_tune
from caffe.training.monitor import Monitor, Scores
from caffe.training.notebook import notebook_display
from caffe.training.rates import rates, update_rates
from caffe.training.record import Record, events_writer
from caffe.training.settings import SolverSettings, SolverSource
from caffe.training.snapshots import Snapshots
from caffe.training.validation import check_sources


class _StoppedError(Exception):
    pass


class Solver:
    """Trains a net, on the device that is selected.

    The source is a solver file, a SolverParameter, or a net as a NetSpec or NetParameter.
    Keywords set solver fields, as in SGDSolver(spec, base_lr=0.01, momentum=0.9).
    """

    _TYPE: ClassVar[str | None] = None

    def __init__(self, solver_file: SolverSource | SolverSettings = None, **fields: Any) -> None:
        settings = solver_file
        if not isinstance(settings, SolverSettings):
            settings = SolverSettings.read(settings, self._TYPE, **fields)
        self.param = param = settings.param
        self._create_nets(settings)
        self.monitors: list[Monitor] = []
        self._core = _core.Solver(self.net.runner.core, to_params(param))
        self.averages = self._core.averages()
        for net in self.test_nets:
            self.share_weights(net)
            net.advice.warns_of_weights = False  # it rightly has no statistics yet
        for file in settings.weight_files():
            self.fine_tune(file)
        judges = param.HasField("keep_best") or param.patience
        self.best = Best(param, self.test_nets[0]) if judges else None
        if param.tensorboard:
            events_writer()
        self.snapshots = Snapshots(settings.snapshot_prefix(), param.snapshot_format == param.HDF5)
        self.record: Record | None = None
        self._callbacks: list[tuple[Callable[[], object], Callable[[], object]]] = []
        self._slice = 1
        self._stopping = False
        self._saved_at: int | None = None
        self._tests_began: list[positions.Position] | None = None  # while they are running
        self._recent_losses: deque[float] = deque(maxlen=param.average_loss)
        self._last_display = (0, time.perf_counter())
        log.info("Solver scaffolding done.")

    def _create_nets(self, settings: SolverSettings) -> None:
        param, (training, tests) = self.param, settings.nets()
        self.seed = param.random_seed if param.random_seed >= 0 else next_seed()
        seeds = random.Random(self.seed)
        self.net = Net.from_description(*training, seeds.getrandbits(64), passes=param.iter_size)
        self.test_nets = [Net.from_description(*n, seeds.getrandbits(64)) for n in tests]
        check_sources(self.net, self.test_nets)
        names = [f"test {index}" if index else "test" for index in range(len(param.test_iter))]
        self.test_names = ["validation"] * bool(param.validation) + names
        self.net.trained = trained.describe((*self.test_nets, self.net)[0])
        for net in self.test_nets:
            net.trained = self.net.trained

    def __repr__(self) -> str:
        return (
            f"<caffe.{self.param.type}Solver at iteration {self.iter:,} of "
            f"{self.param.max_iter:,}, rate {self.lr:g}, for {self.net!r}>"
        )

    @property
    def iter(self) -> int:
        """How many iterations have been done."""
        return self._core.iteration

    @property
    def history(self) -> list[_core.Blob]:
        """A blob for each parameter, then a second such run for rules that keep two."""
        return self._core.history()

    @property
    def lr(self) -> float:
        """The learning rate of the next iteration."""
        return self.rate_at(self.iter)

    def rate_at(self, iteration: int) -> float:
        return rates(self.param, iteration, 1)[0]

    @property
    def learnables(self) -> list[_core.Blob]:
        """Each parameter once, in the order of `history`."""
        return averaging.learnables(self.net.graph)

    def fine_tune(self, weights_file: StrPath) -> None:
        """Like net.copy_from, but a last layer that was trained for other classes starts anew."""
        fine_tune(self.net, weights_file, getattr(self.net.trained, "class_name", ()))

    def start_averages(self) -> None:
        """Make the moving average equal to the weights."""
        for average, blob in zip(self.averages, self.learnables, strict=False):
            average.data[...] = blob.read()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within the block, the net has the weights that are tested and saved."""
        if self.iter == 0:
            self.start_averages()
        with averaging.swapped_in(self.averages, self.net.graph):
            yield

    def step(self, iterations: int) -> None:
        """Train, with the tests, log lines and snapshots that fall due."""
        with self._recording(bool(self.param.snapshot or self.best)):
            self._train_until(self.iter + iterations)

    def _recording(self, writes_files: bool) -> contextlib.AbstractContextManager[None]:
        if writes_files:
            self.snapshots.claim(self)
        if writes_files or self.param.tensorboard:
            self.start_record()
        return self.record.logging() if self.record else contextlib.nullcontext()

    def start_record(self) -> None:
        """Keep a log and a table of metrics under snapshot_prefix, as a run with snapshots does."""
        if self.record is None:
            self.snapshots.claim(self)
            self.record = Record(self)

    def _watchers(self) -> list[Monitor]:
        return [self.record, *self.monitors] if self.record else self.monitors

    def _train_until(self, end: int, may_give_up: bool = False) -> bool:
        """Returns whether it was asked to stop."""
        param = self.param
        self._recent_losses.clear()
        self.net.advice.before_training()
        while self.iter < end and not self._stopping:
            if self._is_due(param.test_interval) and (self.iter > 0 or param.test_initialization):
                self._test_all()
                if self._stopping:  # so that it keeps the weights that were tested
                    break
            if may_give_up and self.best and self.best.is_exhausted:
                break
            displays = self._is_due(param.display)
            losses = self._run(1 if displays else min(self._quiet_stretches(end)))
            if displays:
                self._display(self.iter - 1)
            if self.record:  # before the snapshot, from which a resumed record goes on
                self.record.trained(self, losses)
            if self._is_due(param.snapshot):
                self.snapshot()
            for monitor in self.monitors:
                monitor.trained(self, losses)
        stopped, self._stopping = self._stopping, False
        return stopped

    def solve(self, resume_file: StrPath | None = None) -> None:
        """Train up to max_iter, or until `patience` runs out."""
        param = self.param
        with putting_off_death(self.stop), notebook_display(self):
            try:
                if resume_file is not None:
                    log.info("Restoring previous solver status from %s", resume_file)
                    self.restore(resume_file)
                with self._recording(
                    bool(param.snapshot or param.snapshot_after_train or self.best)
                ):
                    self._solve()
            finally:
                self.snapshots.release()
                if self.record:
                    self.record.close()

    def _solve(self) -> None:
        param = self.param
        log.info("Solving %s", self.net.name)
        log.info("Learning Rate Policy: %s", param.lr_policy)
        self._last_display = (self.iter, time.perf_counter())
        stopped = self._train_to_the_end()
        if (stopped or param.snapshot_after_train) and not self._is_due(param.snapshot):
            self.snapshot()
        if stopped:
            log.info("Optimization stopped early.")
            return
        if self.best and self.iter < param.max_iter:
            log.info("Stopping early: %d tests in a row were no better.", param.patience)
        else:
            self._finish()
        self._stopping = False
        if self.best and self.best.state.HasField("value"):
            log.info("%s: %s", self.best, self.snapshots.best_file)
        log.info("Optimization Done.")

    def _finish(self) -> None:
        param = self.param
        if self._is_due(param.display):
            self.net.forward()
            self._recent_losses.append(self.net.runner.loss())
            log.info("Iteration %d, loss = %g", self.iter, statistics.fmean(self._recent_losses))
        if self._is_due(param.test_interval) or self.best:
            self._test_all()

    def _train_to_the_end(self) -> bool:
        first = self.iter
        try:
            return self._train_until(self.param.max_iter, may_give_up=True)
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
        self._core.apply_update(update_rates(self.param, self.iter, 1))

    def add_callback(
        self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object]
    ) -> None:
        """Call these in each iteration, before the passes and before the update."""
        self._callbacks.append((on_start, on_gradients_ready))

    def share_weights(self, net: Net) -> None:
        """Make another net use the weights that are being trained, or their moving average."""
        if self.iter == 0:
            self.start_averages()
        weights.share(
            net.runner.core, net.graph, averaging.with_blobs(self.net.graph, self.averages)
        )

    def stop(self) -> None:
        """Make step return soon, or solve snapshot and return. Safe in a signal handler."""
        self._stopping = True

    def test(self, net_index: int = 0) -> Scores:
        """Run a test net for its test_iter batches, and return the mean of each output."""
        return self._test(net_index, lambda: None)

    def _test(self, net_index: int, between: Callable[[], None]) -> Scores:
        net = self.test_nets[net_index]
        log.info("Iteration %d, Testing net (#%d)", self.iter, net_index)
        self.share_weights(net)
        if passes := [*[0] * bool(self.param.validation), *self.param.test_iter][net_index]:
            scores = Tally().add_passes(net.runner, passes, 1, between).means()
        else:
            scores = score_each_record(net.runner, between).means()
        if self.param.test_compute_loss:
            weights = net.blob_loss_weights
            log.info("Test loss: %g", sum(weights[name] * v.sum() for name, v in scores.items()))
        _log_outputs("Test", net, scores)
        for monitor in self._watchers():
            monitor.tested(self, net_index, scores)
        return scores

    def snapshot(self) -> None:
        """Write the weights, and the state that resumes from here."""
        weights_file, state_file = self.snapshots.save(self, self._tests_began)
        self._saved_at = self.iter
        for monitor in self.monitors:
            monitor.saved(self, weights_file, state_file)

    def restore(self, state_file: StrPath) -> None:
        """Go on from a solverstate."""
        self.snapshots.restore(self, state_file)

    def resume(self) -> Path | None:
        """Restore the newest whole snapshot under snapshot_prefix, if any, and return its file."""
        return self.snapshots.restore_newest(self)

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
            scores = [self._test(index, between) for index in range(len(self.test_nets))]
            if self.best and self.best.judge(self.iter, scores[0]):
                self.snapshots.save_best(self)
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
        outputs = {name: self.net.blobs[name].data for name in self.net.outputs}
        _log_outputs("Train", self.net, outputs)
        log.info("Iteration %d, lr = %g", iteration, self.rate_at(iteration))
        for monitor in self._watchers():
            monitor.displayed(self, outputs)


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


class AdamWSolver(Solver):
    _TYPE = "AdamW"


def get_solver(solver_file: SolverSource = None, **fields: Any) -> Solver:
    """A solver of the type that its settings name. It takes what Solver takes."""
    settings = SolverSettings.read(solver_file, **fields)
    return next(c for c in Solver.__subclasses__() if settings.param.type == c._TYPE)(settings)
