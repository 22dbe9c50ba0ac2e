"""What training looks like in a terminal."""

import logging
import shlex
import statistics
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Self, cast

from rich import progress
from rich.console import Console

from caffe.support.logs import LogStream, log
from caffe.training.solver import Monitor, Scores, Solver

_STATUS = "loss {loss}  accuracy {accuracy}  {speed} images/s"


def new_bar(*columns: str | progress.ProgressColumn, disable: bool = False) -> progress.Progress:
    """A bar and these columns on standard error. Its console prints users' text as it is."""
    return progress.Progress(
        progress.BarColumn(bar_width=None),
        *columns,
        console=Console(
            file=cast(IO[str], LogStream()),
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
        ),
        auto_refresh=False,  # a drawing thread would take a core from training
        transient=True,
        redirect_stderr=False,  # the console writes to it
        disable=disable,
    )


class ProgressDisplay(Monitor):
    """A progress bar, and a line for each test, in place of the log's information lines."""

    def __init__(self, solver_file: Path) -> None:
        self._solver_file = solver_file
        self._bar = new_bar(
            progress.TaskProgressColumn(),
            "{task.description}",
            progress.TimeRemainingColumn(),
            "left",
        )
        self._console = self._bar.console
        self._status = {"loss": "-", "accuracy": "-", "speed": "-"}
        self._losses: deque[float] = deque(maxlen=100)
        self._marks: deque[tuple[float, int]] = deque(maxlen=30)
        self._solver: Solver | None = None
        self._state_file: Path | None = None

    def __enter__(self) -> Self:
        self._level = log.level
        log.setLevel(max(log.level, logging.WARNING))
        return self

    def follow(self, solver: Solver, device: str) -> None:
        self._solver, self._start = solver, time.perf_counter()
        first = next(iter(solver.net.blobs.values()))
        self._images = (first.shape or (1,))[0] * solver.param.iter_size
        self._console.print(
            f"Training {solver.net.name or self._solver_file} on {device}", style="bold"
        )
        self._task = self._bar.add_task("starting", total=solver.param.max_iter)
        self._bar.start()
        solver.monitors.append(self)

    def __exit__(self, failure: object, *_: object) -> None:
        log.setLevel(self._level)
        if self._solver is None:
            return
        self._bar.stop()
        if failure:
            return
        finished = self._solver.iter >= self._solver.param.max_iter
        ending = f"{self._solver.iter} iterations after {time.perf_counter() - self._start:.1f} s."
        self._console.print(f"{'Finished' if finished else 'Stopped at'} {ending}", style="bold")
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
            self._status["speed"] = f"{(solver.iter - earlier) * self._images / (now - then):,.0f}"
        self._status["loss"] = f"{statistics.fmean(self._losses):.4f}"
        description = _STATUS.format_map(self._status)
        self._bar.update(self._task, completed=solver.iter, description=description, refresh=True)

    def tested(self, solver: Solver, net_index: int, scores: Scores) -> None:
        net = solver.test_nets[net_index]
        accuracies = [
            net.top_names[n][0] for n, x in net.layer_dict.items() if x.type == "Accuracy"
        ]
        shown = {
            name: format(values.item(), ".2%" if name in accuracies else ".4f")
            for name, values in scores.items()
            if values.size == 1
        }
        if net_index == 0 and accuracies:
            self._status["accuracy"] = shown.get(accuracies[0], "-")
        which = f" #{net_index}" if len(solver.test_nets) > 1 else ""
        results = "  ".join(f"{name} {value}" for name, value in shown.items())
        self._console.print(
            f"iteration {solver.iter:>{len(str(solver.param.max_iter))}}  test{which} {results}"
        )

    def saved(self, solver: Solver, weights_file: Path, state_file: Path) -> None:
        self._weights_file, self._state_file = weights_file, state_file
