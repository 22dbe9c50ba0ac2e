import numpy as np

from caffe._core import Blob, Error
from caffe.engine.layer import Layer


class Filter(Layer):
    """Passes on the items whose value in the last bottom is not zero."""

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        if len(bottom) != len(top) + 1 or not top:
            raise Error("Filter takes a bottom for each top, and then the selector")
        self._has_run = False

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        *items, selector = bottom
        if any(blob.shape[:1] != (selector.count,) for blob in items):
            raise Error(f"the selector, of shape {selector.shape}, needs one value for each item")
        self._chosen = np.flatnonzero(selector.data) if self._has_run else np.arange(selector.count)
        self._has_run = True
        for source, target in zip(items, top, strict=True):
            target.reshape(len(self._chosen), *source.shape[1:])

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        for source, target in zip(bottom, top, strict=False):
            target.data[...] = source.data[self._chosen]

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        for source, target, wanted in zip(bottom, top, propagate_down, strict=False):
            if wanted:
                source.diff[...] = 0
                source.diff[self._chosen] = target.diff
