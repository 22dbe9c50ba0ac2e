"""Layers that run in Python: the user's own, and those that are mostly about files or shapes."""

import importlib
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from caffe import _core
from caffe._core import Blob, Error
from caffe.engine.graph import Graph, Node
from caffe.engine.layer import BlobVec, Layer
from caffe.proto import Message
from caffe.support.errors import at_place

_BUILT_IN = {
    "Filter": "caffe.engine.python_layers.filter",
    "HDF5Data": "caffe.engine.python_layers.hdf5",
    "HDF5Output": "caffe.engine.python_layers.hdf5",
    "MemoryData": "caffe.engine.python_layers.memory_data",
}
TYPES = {"Python", *_BUILT_IN}


def _find_class(param: Message) -> type[Layer]:
    module, name = param.python_param.module, param.python_param.layer
    if param.type in _BUILT_IN:
        module, name = _BUILT_IN[param.type], param.type
    if not module or not name:
        raise Error("python_param needs a module and a layer")
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise Error(f"cannot import {module}: {error}. Is its folder on PYTHONPATH?") from None
    if not (isinstance(found, type) and issubclass(found, Layer)):
        raise Error(f"{module} has no subclass of caffe.Layer named {name}")
    return found


class PythonStep:
    """A Python layer in a net, with its blobs."""

    def __init__(self, param: Message, place: str, phase: int) -> None:
        self.place = place
        self.bottom: list[Blob] = []
        self.top: list[Blob] = []
        self.layer = layer = _find_class(param)(param)
        # A subclass need not call the base class's __init__.
        layer.layer_param, layer.type, layer.blobs = param, param.type, BlobVec()
        layer.param_str = param.python_param.param_str
        layer.phase = param.phase if param.HasField("phase") else phase

    @property
    def record_count(self) -> int:
        return int(vars(self.layer)["count"]) if self.layer.type == "HDF5Data" else 0

    def attach(self, spec: _core.LayerSpec, backend: _core.Backend) -> None:
        # Python's collector could not free a cycle that passes through C++.
        step = weakref.proxy(self)
        spec.set_host(
            backend,
            lambda bottom, top, add: step.setup(bottom, top, add),
            lambda: step.layer.reshape(step.bottom, step.top),
        )

    def setup(
        self, bottom: list[Blob], top: list[Blob], add: Callable[[Sequence[int]], Blob]
    ) -> None:
        self.bottom, self.top = bottom, top
        self.layer.blobs._add = add
        try:
            self.layer.setup(bottom, top)
        finally:
            self.layer.blobs._add = None

    def join(self, graph: Graph, node: Node) -> None:
        """Its backward pass needs copies of the blobs that it or a later layer overwrites."""
        self._node = node
        rewritten = {top for later in graph.nodes[node.index + 1 :] for top in later.top}
        self._copies_bottom = [node.needs_backward and blob in node.top for blob in node.bottom]
        self._copies_top = [node.needs_backward and blob in rewritten for blob in node.top]
        self._seen_bottom, self._seen_top = self.bottom, self.top
        self._forward_shapes: list[tuple[int, ...]] = []

    def forward(self) -> None:
        with at_place(self.place):
            self._seen_bottom = list(map(_as_it_is_now, self.bottom, self._copies_bottom))
            self.layer.reshape(self.bottom, self.top)
            try:
                self.layer.forward(self.bottom, self.top)
            except (ValueError, IndexError):  # NumPy's word for an array that does not fit
                self._require_shapes()
                raise
            self._require_shapes()
            self._seen_top = list(map(_as_it_is_now, self.top, self._copies_top))
            self._forward_shapes = [blob.shape for blob in self.bottom + self.top]

    def _require_shapes(self) -> None:
        for blob, name in zip(self.top, self.layer.layer_param.top, strict=True):
            if not blob.is_shaped:
                raise Error(f'its top "{name}" has no shape. Give it one in reshape')

    def _require_forward_shapes(self) -> None:
        names = [*self.layer.layer_param.bottom, *self.layer.layer_param.top]
        blobs = self.bottom + self.top
        for name, blob, shape in zip(names, blobs, self._forward_shapes, strict=False):
            if blob.shape != shape:
                raise Error(
                    f'{self.place}: blob "{name}" has become {blob.shape} since this layer ran '
                    "forward. Run it forward again, or leave it out with start="
                )

    def backward(self) -> None:
        node = self._node
        if not node.needs_backward:
            return
        self._require_forward_shapes()
        copies = [
            (seen, blob)
            for seen, blob in zip(
                self._seen_top + self._seen_bottom, self.top + self.bottom, strict=True
            )
            if seen is not blob and seen.shape == blob.shape
        ]
        given = [blob.diff.copy() for _, blob in copies]
        for (seen, _), values in zip(copies, given, strict=True):
            seen.diff[...] = values
        with at_place(self.place):
            self._require_backward()
            self.layer.backward(self._seen_top, node.propagates, self._seen_bottom)
        # In place, Caffe gives a layer one diff, so it may have written the top's or the bottom's.
        for (seen, blob), before in zip(copies, given, strict=True):
            if not np.array_equal(seen.diff, before):
                blob.diff[...] = seen.diff

    def _require_backward(self) -> None:
        is_missing = getattr(self.layer.backward, "__func__", None) is Layer.backward
        is_needed = any(self._node.propagates) or any(self._node.learns)
        if is_missing and is_needed and any(blob.diff.any() for blob in self.top):
            raise Error(
                f"{type(self.layer).__name__} has no backward method, but a gradient has to pass "
                "through it. Write one, or stop the gradient with propagate_down: false"
            )


def _as_it_is_now(blob: Blob, copies: bool) -> Blob:
    if not copies:
        return blob
    (copy := _core.blob_like(blob)).data[...] = blob.data
    return copy
