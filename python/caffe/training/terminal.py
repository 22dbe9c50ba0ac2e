"""What training looks like in a terminal."""

import shlex
import statistics
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from rich import progress

from caffe.engine.scoring import is_accuracy
from caffe.support.bars import new_bar
from caffe.support.logs import only_warnings
from caffe.training.monitor import Monitor, Scores
from caffe.training.solver import Solver


class ProgressDisplay(Monitor):
    """A progress bar, and a line for each test, in place of the log's information lines."""

    def __init__(self, solver_file: Path | None = None) -> None:
        self._solver_file = solver_file
        self._bar = new_bar(
            progress.TaskProgressColumn(),
            "{task.description}",
            progress.TimeRemainingColumn(),
            "left",
        )
        self._console = self._bar.console
        self._status = {"loss": "", "accuracy": "", "speed": ""}
        self._losses: deque[float] = deque(maxlen=100)
        self._marks: deque[tuple[float, int]] = deque(maxlen=30)
        self._solver: Solver | None = None
        self._state_file: Path | None = None

    def __enter__(self) -> Self:
        self._quiet = ExitStack()
        self._quiet.enter_context(only_warnings())
        return self

    def follow(self, solver: Solver, device: str) -> None:
        self._solver, self._start = solver, time.perf_counter()
        first = next(iter(solver.net.blobs.values()))
        self._images = (first.shape or (1,))[0] * solver.param.iter_size * solver.workers.count
        self._console.print(
            f"Training {solver.net.name or self._solver_file or 'the net'} on "
            f"{solver.workers.describe(device)}",
            style="bold",
        )
        self._task = self._bar.add_task("starting", total=solver.param.max_iter)
        self._bar.start()
        solver.monitors.append(self)

    def __exit__(self, failure: object, *_: object) -> None:
        self._quiet.close()
        if self._solver is None:
            return
        self._bar.stop()
        if failure:
            return
        solver = self._solver
        gave_up = solver.best and solver.best.is_exhausted
        finished = solver.iter >= solver.param.max_iter or gave_up
        ending = f"{solver.iter} iterations after {time.perf_counter() - self._start:.1f} s."
        self._console.print(f"{'Finished' if finished else 'Stopped at'} {ending}", style="bold")
        if gave_up:
            self._console.print(f"The last {solver.param.patience} tests were no better.")
        if not self._solver_file:
            return
        if solver.record:
            self._console.print(f"Record: {solver.record.log_file} and {solver.record.table.name}")
        if solver.best and solver.snapshots.best_file.exists():
            self._console.print(f"{solver.best}: {solver.snapshots.best_file}")
        if self._state_file and finished:
            self._console.print(f"Weights: {self._weights_file}")
        elif self._state_file:
            flags = ["--solver", str(self._solver_file), "--snapshot", str(self._state_file)]
            self._console.print(f"To go on: caffe train {shlex.join(flags)}")

    def trained(self, solver: Solver, losses: Sequence[float]) -> None:
        self._losses.extend(losses)
        now = time.perf_counter()
        if self._marks and now - self._marks[-1][0] < 0.1:
            return
        if not self._marks:
            self._bar.reset(self._task, completed=solver.iter)  # a resumed run starts here
        self._marks.append((now, solver.iter))
        then, earlier = self._marks[0]
        if now > then:
            speed = (solver.iter - earlier) * self._images / (now - then)
            self._status["speed"] = f"{speed:,.0f} images/s"
        self._status["loss"] = f"loss {statistics.fmean(self._losses):.4g}"
        description = "  ".join(filter(None, self._status.values()))
        self._bar.update(self._task, completed=solver.iter, description=description, refresh=True)

    def tested(self, solver: Solver, net_index: int, scores: Scores) -> None:
        net, weights = solver.test_nets[net_index], solver.test_nets[net_index].blob_loss_weights
        accuracies = [name for name in scores if is_accuracy(net.graph, name)]
        shown = {
            name: format(values.item(), ".2%" if name in accuracies else ".4g")
            for name, values in scores.items()
            if values.size == 1
        }
        if [weights[name] for name in scores if weights[name]] not in ([], [1]):
            total = sum(weights[name] * values.sum() for name, values in scores.items())
            shown["weighted loss"] = f"{total:.4g}"
        if net_index == 0 and (name := next((n for n in accuracies if n in shown), None)):
            self._status["accuracy"] = f"accuracy {shown[name]}"
        results = "  ".join(f"{name} {value}" for name, value in shown.items())
        iteration = f"{solver.iter:>{len(str(solver.param.max_iter))}}"
        self._console.print(f"iteration {iteration}  {solver.test_names[net_index]} {results}")

    def saved(self, solver: Solver, weights_file: Path, state_file: Path) -> None:
        self._weights_file, self._state_file = weights_file, state_file
