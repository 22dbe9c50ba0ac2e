"""Runs ranges of a net's layers, stopping for the layers and callbacks that need Python."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from caffe import _core
from caffe.engine.graph import Graph
from caffe.engine.python_layers import PythonStep

Arrays = dict[str, NDArray[np.float32]]
Callback = Callable[[int], object]


class Runner:
    """Layers are given by their indices. `wanted` are blobs that will be looked at afterwards."""

    def __init__(
        self,
        core: _core.Net,
        graph: Graph,
        steps: dict[int, PythonStep],
        specs: Sequence[_core.LayerSpec],
    ) -> None:
        self.core, self.graph, self.python_steps = core, graph, steps
        self._sizes_vary = any(spec.has_varying_records for spec in specs) or any(
            node.sizes_vary for node in graph.nodes
        )
        self.records = {
            index: spec.records for index, spec in enumerate(specs) if spec.record_count
        }
        # Of each source that has an end.
        self.record_counts = {
            index: count
            for index, spec in enumerate(specs)
            if (count := steps[index].record_count if index in steps else spec.record_count)
        }
        self.passes_in_a_slice = 1
        self.last = len(graph.nodes) - 1
        self.before_forward: list[Callback] = []
        self.after_forward: list[Callback] = []
        self.before_backward: list[Callback] = []
        self.after_backward: list[Callback] = []
        for index, step in steps.items():
            step.join(graph, graph.nodes[index])

    @property
    def needs_python(self) -> bool:
        """Whether C++ cannot run one pass after another on its own."""
        return bool(self.python_steps) or self._sizes_vary or self._has_callbacks

    @property
    def _has_callbacks(self) -> bool:
        return bool(
            self.before_forward or self.after_forward or self.before_backward or self.after_backward
        )

    def _ranges(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """In forward order. A Python layer has one to itself."""
        candidates = range(first, last + 1) if self._has_callbacks else self.python_steps
        stops = [stop for stop in candidates if first <= stop <= last]
        if not self._has_callbacks and not any(self.graph.nodes[stop].bottom for stop in stops):
            # Sources can run first of all, which leaves the plan free to work on the whole range.
            yield from ((stop, stop) for stop in stops)
            if len(stops) <= last - first:
                yield first, last
            return
        for stop in stops:
            if first < stop:
                yield first, stop - 1
            yield stop, stop
            first = stop + 1
        if first <= last:
            yield first, last

    def forward(self, first: int = 0, last: int | None = None, wanted: Sequence[int] = ()) -> None:
        last = self.last if last is None else last
        if not self.needs_python:
            return self.core.forward(first, last, wanted)
        for start, end in self._ranges(first, last):
            for callback in self.before_forward:
                callback(start)
            if start == end and start in self.python_steps:
                self.core.reshape_splits_before(start, end)
                self.python_steps[start].forward()
            else:
                self.core.forward(start, end, wanted)
            for callback in self.after_forward:
                callback(end)

    def backward(
        self,
        first: int | None = None,
        last: int = 0,
        wanted: Sequence[int] = (),
        learns: bool = True,
    ) -> None:
        first = self.last if first is None else first
        for end, start in reversed(list(self._ranges(last, first))):
            for callback in self.before_backward:
                callback(start)
            if start == end and start in self.python_steps:
                self.python_steps[start].backward()
            else:
                self.core.backward(start, end, wanted, learns)
            for callback in self.after_backward:
                callback(end)

    def backward_through_splits(self, first: int, last: int, learns: bool) -> None:
        """Passes a range's gradients on through the inserted Splits before it that it reads."""
        read = {blob for node in self.graph.nodes[last : first + 1] for blob in node.bottom}
        for node in self.graph.nodes[:last]:
            if node.is_inserted and read.intersection(node.top):
                self.core.backward(node.index, node.index, (), learns)

    def loss(self) -> float:
        return sum(
            weight * float(self.graph.blobs[top].data.sum())
            for node in self.graph.nodes
            for top, weight in zip(node.top, node.loss_weights, strict=True)
            if weight
        )
