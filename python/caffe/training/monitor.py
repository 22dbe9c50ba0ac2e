"""What a solver tells those who follow its training."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from caffe.engine.runner import Arrays

if TYPE_CHECKING:
    from caffe.training.solver import Solver

Scores = Arrays

MOST_ELEMENTS = 1000  # of an output that is recorded


class Monitor:
    """Subclass this and append it to `solver.monitors` to follow training."""

    def trained(self, solver: "Solver", losses: Sequence[float]) -> None:
        """Called after every few iterations, with the loss of each."""

    def displayed(self, solver: "Solver", outputs: Scores) -> None:
        """Called every `display` iterations, with the outputs of the training net."""

    def testing(self, solver: "Solver") -> None:
        """Called after every few batches of a test."""

    def tested(self, solver: "Solver", net_index: int, scores: Scores) -> None:
        """Called with the mean of each output of a test net."""

    def saved(self, solver: "Solver", weights_file: Path, state_file: Path) -> None:
        """Called after a snapshot."""


class Metrics(Monitor, ABC):
    """Turns a run into points on curves. The loss is a mean since its last point."""

    def __init__(self) -> None:
        self._losses: list[float] = []

    @abstractmethod
    def add(self, net: str, iteration: int, values: dict[str, float]) -> None: ...

    def trained(self, solver: "Solver", losses: Sequence[float]) -> None:
        param = solver.param
        every = min(param.display or 100, max(param.max_iter // 20, 1) if param.max_iter else 100)
        for done, loss in enumerate(losses, solver.iter - len(losses) + 1):
            self._losses.append(loss)
            if done % every == 0 or done == param.max_iter:
                mean, self._losses = statistics.fmean(self._losses), []
                self.add("solver", done, {"loss": mean, "lr": solver.rate_at(done - 1)})

    def displayed(self, solver: "Solver", outputs: Scores) -> None:
        self.add("train", solver.iter, _elements(outputs))

    def tested(self, solver: "Solver", net_index: int, scores: Scores) -> None:
        self.add(solver.test_names[net_index], solver.iter, _elements(scores))


def _elements(outputs: Scores) -> dict[str, float]:
    return {
        name if values.size == 1 else f"{name}[{index}]": value
        for name, values in outputs.items()
        if values.size <= MOST_ELEMENTS
        for index, value in enumerate(values.ravel().tolist())
    }
