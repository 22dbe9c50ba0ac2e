"""pycaffe's solver: the schedule of tests, log lines and snapshots around the C++ iterations."""

import contextlib
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from caffe import _core
from caffe._core import DivergedError as DivergedError
from caffe.engine import diagnosis, positions, trained, weights
from caffe.engine.net import Net
from caffe.engine.seeds import next_seed
from caffe.support.files import StrPath
from caffe.support.logs import describe_output, log
from caffe.support.signals import putting_off_death
from caffe.training import averaging, workers
from caffe.training.best import Best
from caffe.training.fine_tuning import fine_tune
from caffe.training.iterations import Iterations
from caffe.training.monitor import Monitor, Scores
from caffe.training.notebook import notebook_display
from caffe.training.rates import rates
from caffe.training.record import Record, events_writer
from caffe.training.settings import SolverSettings, SolverSource
from caffe.training.snapshots import Snapshots
from caffe.training.testing import StoppedError, score
from caffe.training.validation import check_sources
from caffe.training.workers import comparison
from caffe.training.workers.losses import with_sums_weighted


class Solver:
    """Trains a net, on the device that is selected.

    The source is a solver file, a SolverParameter, or a net as a NetSpec or NetParameter.
    Keywords set solver fields, as in SGDSolver(spec, base_lr=0.01, momentum=0.9).
    Under torchrun, the solvers of all the workers train one net together.
    """

    _TYPE: ClassVar[str | None] = None

    def __init__(self, solver_file: SolverSource | SolverSettings = None, **fields: Any) -> None:
        self.workers = workers.join()
        with self.workers.together():
            if not isinstance(solver_file, SolverSettings):
                solver_file = SolverSettings.read(solver_file, self._TYPE, **fields)
            self._set_up(solver_file)
        log.info("Solver scaffolding done.")

    def _set_up(self, settings: SolverSettings) -> None:
        self.param = param = settings.param
        self._create_nets(settings)
        self.monitors: list[Monitor] = []
        self._iterations = self._create_iterations()
        self._core = self._iterations.core
        self.averages = self._core.averages()
        for net in self.test_nets:
            self.share_weights(net)
            net.advice.warns_of_weights = False  # it rightly has no statistics yet
        self._fine_tune(settings.weight_files())
        judges = param.HasField("keep_best") or param.patience
        self.best = Best(param, self.test_nets[0]) if judges else None
        if param.tensorboard and self.workers.is_leader:
            events_writer()
        self.snapshots = Snapshots(settings.snapshot_prefix(), param.snapshot_format == param.HDF5)
        self.record: Record | None = None
        self._stopping = False
        self._is_in_step = self.workers.count == 1
        self._saved_at: int | None = None
        self._tests_began: list[positions.Position] | None = None  # while they are running
        self._recent_losses: deque[float] = deque(maxlen=param.average_loss)
        self._last_display = (0, time.perf_counter())

    def _create_nets(self, settings: SolverSettings) -> None:
        param, (training, tests) = self.param, settings.nets()
        if self.workers.count > 1:
            comparison.require_same_settings(self.workers, param)
            training = with_sums_weighted(*training, self.workers.count), training[1]
        own_seed = param.random_seed if param.random_seed >= 0 else next_seed()
        self.seed = self.workers.broadcast("create a solver", own_seed)
        seeds = random.Random(self.seed)
        self.net = Net.from_description(*training, seeds.getrandbits(64), passes=param.iter_size)
        self.test_nets = [Net.from_description(*n, seeds.getrandbits(64)) for n in tests]
        check_sources(self.net, self.test_nets)
        names = [f"test {index}" if index else "test" for index in range(len(param.test_iter))]
        self.test_names = ["validation"] * bool(param.validation) + names
        self.net.trained = trained.describe((*self.test_nets, self.net)[0])
        for net in self.test_nets:
            net.trained = self.net.trained

    def _create_iterations(self) -> Iterations:
        if self.workers.count == 1:
            return Iterations(self.net, self.param)
        from caffe.training.workers.group import Group
        from caffe.training.workers.iterations import SharedIterations

        assert isinstance(self.workers, Group)
        comparison.require_same_nets(self.workers, [self.net, *self.test_nets])
        return SharedIterations(self.net, self.param, self.workers)

    def _get_in_step(self) -> None:
        """At first use, when a script has given its arrays and changed what weights it likes."""
        if not self._is_in_step:
            comparison.require_same_data(self.workers, [self.net, *self.test_nets])
            self.workers.broadcast_blobs("share weights", self.learnables)
            self._is_in_step = True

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
        with self.workers.together():
            self._fine_tune([weights_file])

    def _fine_tune(self, files: Sequence[StrPath]) -> None:
        for file in files if self.workers.is_leader else ():
            fine_tune(self.net, file, getattr(self.net.trained, "class_name", ()))
        if self.workers.any("fine-tune", bool(files)):
            self.workers.broadcast_blobs("fine-tune", self.learnables)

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
        with self.workers.together(), self._recording(bool(self.param.snapshot or self.best)):
            self._train_until(self.iter + iterations)

    def _recording(self, writes_files: bool) -> contextlib.AbstractContextManager[None]:
        if writes_files and self.workers.is_leader:
            self.snapshots.claim(self)
        if writes_files or self.param.tensorboard:
            self.start_record()
        return self.record.logging() if self.record else contextlib.nullcontext()

    def start_record(self) -> None:
        """Keep a log and a table of metrics under snapshot_prefix, as a run with snapshots does."""
        if self.record is None and self.workers.is_leader:
            self.snapshots.claim(self)
            self.record = Record(self)

    def _watchers(self) -> list[Monitor]:
        return [self.record, *self.monitors] if self.record else self.monitors

    def _should_stop(self) -> bool:
        return self.workers.any("go on", self._stopping)

    def _train_until(self, end: int, may_give_up: bool = False) -> bool:
        """Returns whether it was asked to stop."""
        param = self.param
        self._recent_losses.clear()
        self._get_in_step()
        self.net.advice.before_training()
        while self.iter < end and not self._should_stop():
            if self._is_due(param.test_interval) and (self.iter > 0 or param.test_initialization):
                self._test_all()
                if self._should_stop():  # so that it keeps the weights that were tested
                    break
            if may_give_up and self.best and self.best.is_exhausted:
                break
            displays = self._is_due(param.display)
            losses = self._iterations.run(1 if displays else min(self._quiet_stretches(end)))
            self._recent_losses.extend(losses)
            if displays:
                self._display(self.iter - 1)
            if self.record:  # before the snapshot, from which a resumed record goes on
                self.record.trained(self, losses)
            if self._is_due(param.snapshot):
                self.snapshot()
            for monitor in self.monitors:
                monitor.trained(self, losses)
        stopped, self._stopping = self._should_stop(), False
        return stopped

    def solve(self, resume_file: StrPath | None = None) -> None:
        """Train up to max_iter, or until `patience` runs out."""
        param = self.param
        with putting_off_death(self.stop), notebook_display(self):
            try:
                if resume_file is not None:
                    log.info("Restoring previous solver status from %s", resume_file)
                    self.restore(resume_file)
                writes_files = bool(param.snapshot or param.snapshot_after_train or self.best)
                with self.workers.together(), self._recording(writes_files):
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
            self._recent_losses.append(self._iterations.last_loss())
            log.info("Iteration %d, loss = %g", self.iter, statistics.fmean(self._recent_losses))
        if self._is_due(param.test_interval) or self.best:
            self._test_all()

    def _train_to_the_end(self) -> bool:
        first = self.iter
        try:
            with self.workers.together():
                return self._train_until(self.param.max_iter, may_give_up=True)
        except BaseException as error:
            # Bad data, a fault in a Python layer or Ctrl-C leaves the weights sound.
            is_sound = not isinstance(error, DivergedError) or diagnosis.BAD_DATA in str(error)
            is_sound &= not self.workers.is_broken
            wanted = self.param.snapshot or self.param.snapshot_after_train
            if is_sound and wanted and self.iter not in (first, self._saved_at):
                with contextlib.suppress(Exception):
                    self.snapshot()
            raise

    def apply_update(self) -> None:
        """Update the weights from the gradients that they hold, and count an iteration."""
        with self.workers.together():
            self._get_in_step()
            self._iterations.apply_update()

    def add_callback(
        self, on_start: Callable[[], object], on_gradients_ready: Callable[[], object]
    ) -> None:
        """Call these in each iteration, before the passes and before the update."""
        self._iterations.callbacks.append((on_start, on_gradients_ready))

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
        with self.workers.together():
            self._get_in_step()
            return self._test(net_index, lambda: None)

    def _test(self, net_index: int, between: Callable[[], None]) -> Scores:
        net = self.test_nets[net_index]
        log.info("Iteration %d, Testing net (#%d)", self.iter, net_index)
        if self.workers.count > 1:
            comparison.keep_same_weights(self.workers, self.learnables)
        self.share_weights(net)
        passes = [*[0] * bool(self.param.validation), *self.param.test_iter][net_index]
        scores = score(net.runner, passes, between, self.workers)
        if self.param.test_compute_loss:
            weights = net.blob_loss_weights
            log.info("Test loss: %g", sum(weights[name] * v.sum() for name, v in scores.items()))
        _log_outputs("Test", net, scores)
        for monitor in self._watchers():
            monitor.tested(self, net_index, scores)
        return scores

    def snapshot(self) -> None:
        """Write the weights, and the state that resumes from here."""
        others = []
        if self.workers.count > 1 and positions.own_to_each_worker(self.net.runner):
            others = self.workers.gather("snapshot", positions.states(self.net.runner))[1:]
        if self.workers.is_leader:
            files = self.snapshots.save(self, self._tests_began, others)
        self._saved_at = self.iter
        for monitor in self.monitors if self.workers.is_leader else ():
            monitor.saved(self, *files)

    def restore(self, state_file: StrPath) -> None:
        """Go on from a solverstate."""
        with self.workers.together():
            if self.workers.is_leader:
                self.snapshots.restore(self, state_file)
            self.snapshots.hand_on(self, 0)

    def resume(self) -> Path | None:
        """Restore the newest whole snapshot under snapshot_prefix, if any, and return its file."""
        with self.workers.together():
            holder = self.snapshots.holder_of_newest(self.workers)
            file = self.snapshots.restore_newest(self) if self.workers.rank == holder else None
            if file := self.workers.broadcast("resume", file, holder):
                self.snapshots.hand_on(self, holder)
            return file

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iter % interval == 0

    def _quiet_stretches(self, end: int) -> Iterator[int]:
        """The iterations until each thing that needs Python."""
        yield end - self.iter
        for interval in (self.param.test_interval, self.param.display, self.param.snapshot):
            if interval:
                yield interval - self.iter % interval

    def _test_all(self) -> None:
        """Tests that are stopped or snapshotted half-way are run whole on resuming."""

        def between() -> None:
            for monitor in self.monitors:
                monitor.testing(self)
            if self._stopping:
                raise StoppedError

        self._tests_began = began = [positions.of(net.runner) for net in self.test_nets]
        try:
            scores = [self._test(index, between) for index in range(len(self.test_nets))]
            if self.best and self.best.judge(self.iter, scores[0]) and self.workers.is_leader:
                self.snapshots.save_best(self)
        except StoppedError:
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
        outputs = self._iterations.outputs()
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
    with workers.join().together():
        settings = SolverSettings.read(solver_file, **fields)
    return next(c for c in Solver.__subclasses__() if settings.param.type == c._TYPE)(settings)
