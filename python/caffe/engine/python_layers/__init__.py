"""Layers that run in Python: the user's own, and those that are mostly about files or shapes."""

import importlib
import weakref
from collections.abc import Callable, Sequence

from caffe import _core
from caffe._core import Blob, Error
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


class Host:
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

    def attach(self, spec: _core.LayerSpec, backend: _core.Backend) -> None:
        # Python's collector could not free a cycle that passes through C++.
        host = weakref.proxy(self)
        spec.set_host(
            backend,
            lambda bottom, top, add: host.setup(bottom, top, add),
            lambda: host.layer.reshape(host.bottom, host.top),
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

    def forward(self) -> None:
        with at_place(self.place):
            self.layer.reshape(self.bottom, self.top)
            self.layer.forward(self.bottom, self.top)

    def backward(self, propagates: list[bool]) -> None:
        with at_place(self.place):
            self.layer.backward(self.top, propagates, self.bottom)
