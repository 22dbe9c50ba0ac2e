"""A worker's iterations: on its part of each batch, with the gradients of all."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from caffe._core import Error
from caffe.engine import positions
from caffe.engine.advice import uses_batch_statistics
from caffe.engine.graph import Graph
from caffe.engine.net import Net
from caffe.engine.runner import Arrays, Runner
from caffe.proto import Message
from caffe.support.logs import log
from caffe.training.iterations import Iterations
from caffe.training.workers.group import Group
from caffe.training.workers.losses import Kind, kinds
from caffe.training.workers.sums import Sums


def running_statistics(graph: Graph) -> list[int]:
    return sorted(
        {
            number
            for node in graph.nodes
            if uses_batch_statistics(node, graph)
            for number, learns in zip(node.learnables, node.learns, strict=True)
            if not learns
        }
    )


def _require_whole_pairs(graph: Graph) -> None:
    for node in graph.nodes:
        own = node.param.transform_param
        if (own.mixup_alpha or own.cutmix_alpha) and graph.blobs[node.top[0]].shape[0] % 2:
            raise Error(
                f"{node.place}: mixup and cutmix pair each record with its neighbour, so several "
                "workers need an even batch_size"
            )


def _only_feeds_in_python(runner: Runner) -> bool:
    nodes = runner.graph.nodes
    return not (runner.records or any(node.sizes_vary for node in nodes)) and not any(
        nodes[index].bottom or nodes[index].needs_backward for index in runner.python_steps
    )


class SharedIterations(Iterations):
    _SLICE_SECONDS = 0.5  # the device idles while the workers agree on the next

    def __init__(self, net: Net, param: Message, workers: Group) -> None:
        super().__init__(net, param)
        _require_whole_pairs(net.graph)
        self._workers, self._sums = workers, (sums := Sums(net, workers))
        self._anyone_has_callbacks = self._has_compared_batches = False
        self._is_only_fed = param.iter_size == 1 and _only_feeds_in_python(net.runner)
        self._kinds = kinds(node.param for node in net.graph.nodes)
        for name, kind in self._kinds.items():  # as the user has given them
            net.blob_loss_weights[name] /= workers.count if kind >= Kind.SUM else 1
        positions.take_part(net.runner, workers.rank, workers.count)
        self.core.join(
            workers.count, running_statistics(net.graph), sums.start, sums.finish, sums.average
        )

    def _agree(self, count: int, in_python: bool) -> tuple[int, bool]:
        """Reading comes first, since a failure there could not be told in the middle of a run."""
        ready = count if in_python else min(count, self.core.read_ahead())
        runner = self._net.runner
        around_layers = (
            runner.before_forward
            + runner.after_forward
            + runner.before_backward
            + runner.after_backward
        )
        place = positions.in_data(runner)
        counts, needs_python, has_callbacks, places = self._workers.numbers(
            f"train from iteration {self.core.iteration}",
            *(
                ready,
                in_python,
                bool(self.callbacks or around_layers),
                zlib.crc32(repr(place).encode()),
            ),
        )
        if np.ptp(places):  # a script has run the net in one of them
            positions.move(runner, self._workers.broadcast("share positions", place))
            return self._agree(count, in_python)
        self._anyone_has_callbacks = bool(has_callbacks.any())
        return int(counts.min()), bool(needs_python.any())

    def _run(self, count: int, in_python: bool) -> list[float]:
        runner, first = self._net.runner, self.core.iteration
        began = positions.in_data(runner) if in_python else None
        try:
            with self._workers.together():
                return super()._run(count, in_python)
        except BaseException:
            if began:  # the workers have got to different layers
                positions.move(runner, began)
                positions.skip(runner, (self.core.iteration - first) * self._param.iter_size)
            raise

    def _run_natively(self, count: int) -> list[float]:
        with self._sums.exchanging(count):
            return super()._run_natively(count)

    def _iterate_in_python(self) -> list[float]:
        """If Python only feeds the net, the sums can still overlap the backward pass."""
        if self._anyone_has_callbacks or not self._is_only_fed:
            return super()._iterate_in_python()
        for index in self._net.runner.python_steps:
            self._net.runner.forward(index, index)
        self._compare_batches()
        self._workers.numbers("run an iteration")
        return self._run_natively(1)

    @contextmanager
    def _passes(self) -> Iterator[None]:
        self._sums.in_python = True
        try:
            yield
        finally:
            self._sums.in_python = False

    def _gradients(self) -> float:
        with self._passes():
            loss = super()._gradients()
        self._compare_batches()
        return self._exchange(loss)

    def _compare_batches(self) -> None:
        if self._has_compared_batches:
            return
        self._has_compared_batches, graph = True, self._net.graph
        starts = [node for node in graph.nodes if not node.bottom and not node.blobs]
        if not any(node.type == "Python" for node in starts):
            return
        own = b"".join(graph.blobs[top].read().tobytes() for node in starts for top in node.top)
        if not np.ptp(self._workers.numbers("compare batches", zlib.crc32(own))):
            log.warning(
                "All workers have the same batch, so they learn no more than one. A Python layer "
                "takes its part by caffe.solver_rank() and caffe.solver_count()"
            )

    def _exchange(self, loss: float) -> float:
        loss = self._workers.mean("sum gradients", loss)
        with self._sums.exchanging(1):
            self.core.exchange()
        return loss

    def _before_update(self) -> None:
        super()._before_update()
        if self._anyone_has_callbacks:
            self._workers.numbers("update")

    def apply_update(self) -> None:
        self._exchange(0)
        super().apply_update()

    def last_loss(self) -> float:
        with self._passes():
            loss = super().last_loss()
        return self._exchange(loss)  # the pass has changed the statistics

    def outputs(self) -> Arrays:
        """Those with a value for each item stay this worker's."""
        own = super().outputs()
        reduced = {
            name: np.array(values) * (self._workers.count if kind == Kind.SUM else 1)
            for name, values in own.items()
            if (kind := self._kinds.get(name, Kind.MEAN)) != Kind.ITEMS
        }
        everyone = self._workers.gather("log the outputs", reduced)
        return own | {name: np.asarray(np.mean([x[name] for x in everyone], 0)) for name in reduced}
