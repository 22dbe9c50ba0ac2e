"""Runs a net's passes, stopping for the layers and callbacks that need Python."""

from collections.abc import Callable, Iterator

from caffe import _core
from caffe.engine.python_layers import Host

Callback = Callable[[int], object]


class Passes:
    def __init__(self, core: _core.Net, hosts: dict[int, Host], has_varying_source: bool) -> None:
        self._core, self.hosts, self._has_varying_source = core, hosts, has_varying_source
        self._wiring = core.wiring
        self._last = len(self._wiring) - 1
        self.before_forward: list[Callback] = []
        self.after_forward: list[Callback] = []
        self.before_backward: list[Callback] = []
        self.after_backward: list[Callback] = []

    @property
    def need_python(self) -> bool:
        """Whether C++ cannot run one pass after another on its own."""
        return bool(self.hosts) or self._has_varying_source or self._has_callbacks

    @property
    def _has_callbacks(self) -> bool:
        return bool(
            self.before_forward or self.after_forward or self.before_backward or self.after_backward
        )

    def _runs(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """Ranges of layers in forward order. A Python layer has one to itself."""
        candidates = range(first, last + 1) if self._has_callbacks else self.hosts
        stops = [stop for stop in candidates if first <= stop <= last]
        whole = (first, last) == (0, self._last) and not self._has_callbacks
        if whole and not any(self._wiring[stop].bottom for stop in stops):
            # Sources can run first of all, which leaves the plan free to work on the whole net.
            yield from ((stop, stop) for stop in stops)
            if len(stops) <= last:
                yield first, last
            return
        for stop in stops:
            if first < stop:
                yield first, stop - 1
            yield stop, stop
            first = stop + 1
        if first <= last:
            yield first, last

    def forward(self, first: int, last: int) -> None:
        if first <= last and not self.need_python:
            return self._core.forward(first, last)
        for start, end in self._runs(first, last):
            for callback in self.before_forward:
                callback(start)
            if start == end and start in self.hosts:
                self.hosts[start].forward()
            else:
                self._core.forward(start, end)
            for callback in self.after_forward:
                callback(end)

    def backward(self, first: int, last: int) -> None:
        for end, start in reversed(list(self._runs(last, first))):
            for callback in self.before_backward:
                callback(start)
            if start != end or start not in self.hosts:
                self._core.backward(start, end)
            elif self._wiring[start].needs_backward:
                self.hosts[start].backward(self._wiring[start].propagates)
            for callback in self.after_backward:
                callback(end)
