"""Runs a solver's iterations: in C++, or pass by pass where Python has a part in them."""

import math
import time
from collections.abc import Callable

from caffe import _core
from caffe._core import DivergedError
from caffe.engine import diagnosis
from caffe.engine.net import Net
from caffe.engine.runner import Arrays
from caffe.engine.scoring import SLICE_SECONDS
from caffe.proto import Message
from caffe.proto.params import to_params
from caffe.training.rates import update_rates
from caffe.training.workers.errors import is_shared


class Iterations:
    _SLICE_SECONDS = SLICE_SECONDS

    def __init__(self, net: Net, param: Message) -> None:
        self._net, self._param = net, param
        self.core = _core.Solver(net.runner.core, to_params(param))
        # Called before the passes, and before the update.
        self.callbacks: list[tuple[Callable[[], object], Callable[[], object]]] = []
        self._slice = 1

    def run(self, most: int) -> list[float]:
        """As many as fit in a slice of time. Returns the loss of each."""
        in_python = bool(self.callbacks) or self._net.runner.needs_python
        count, in_python = self._agree(min(most, self._slice), in_python)
        start = time.perf_counter()
        losses = self._run(count, in_python)
        affordable = int(count * self._SLICE_SECONDS / (time.perf_counter() - start))
        self._slice = min(max(affordable, 1), _core.Solver.MOST_ITERATIONS_PER_RUN)
        return losses

    def _agree(self, count: int, in_python: bool) -> tuple[int, bool]:
        return count, in_python

    def _run(self, count: int, in_python: bool) -> list[float]:
        try:
            if in_python:
                return [loss for _ in range(count) for loss in self._iterate_in_python()]
            return self._run_natively(count)
        except DivergedError as error:
            if is_shared(error):  # another worker's
                raise
            passes = 1 if in_python else self._param.iter_size
            cause = diagnosis.first_not_finite(self._net.runner, passes)
            raise DivergedError(
                f"training diverged: {error} at iteration {self.core.iteration}. {cause}"
            ) from None

    def _run_natively(self, count: int) -> list[float]:
        return self.core.run(update_rates(self._param, self.core.iteration, count))

    def _iterate_in_python(self) -> list[float]:
        loss = self._gradients()
        self._before_update()
        self._update()
        return [loss]

    def _gradients(self) -> float:
        """Returns the loss."""
        runner, passes, loss = self._net.runner, self._param.iter_size, 0.0
        self._net.clear_param_diffs()
        for on_start, _ in self.callbacks:
            on_start()
        for _ in range(passes):
            runner.forward()
            loss += runner.loss() / passes
            if not math.isfinite(loss):
                runner.core.rewind(1)
                raise DivergedError(f"the loss is {loss}")
            runner.backward()
        return loss

    def _before_update(self) -> None:
        for _, on_gradients_ready in self.callbacks:
            on_gradients_ready()

    def _update(self) -> None:
        self.core.apply_update(update_rates(self._param, self.core.iteration, 1))

    def apply_update(self) -> None:
        """From gradients that the user has made."""
        self._update()

    def last_loss(self) -> float:
        """Of one more forward pass."""
        self._net.forward()
        return self._net.runner.loss()

    def outputs(self) -> Arrays:
        return {name: self._net.blobs[name].data for name in self._net.outputs}
