from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe._core import Blob, Error
from caffe.engine.layer import Layer


class MemoryData(Layer):
    """Goes through the arrays given to Net.set_input_arrays, without copying them first."""

    part, parts = 0, 1  # of each batch of all the workers

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        own = self.layer_param.memory_data_param
        self._shape = (own.batch_size, own.channels, own.height, own.width)
        if bottom or len(top) != 2 or 0 in self._shape:
            raise Error("MemoryData needs two tops, and a batch_size, channels, height and width")
        top[0].reshape(*self._shape)
        top[1].reshape(own.batch_size, 1, 1, 1)
        self._arrays: list[NDArray[Any]] = []
        self._next = self.count = 0

    @property
    def _whole_batch(self) -> int:
        return int(self._shape[0] * self.parts)

    def skip(self, passes: int) -> None:
        self._next += passes * self._whole_batch

    def bytes_of_record(self, index: int) -> bytes:
        return b"".join(array[index].tobytes() for array in self._arrays)

    def save_state(self) -> bytes:
        return self._next.to_bytes(8, "little")

    def restore_state(self, state: bytes) -> None:
        self._next = int.from_bytes(state, "little") // self._whole_batch * self._whole_batch

    def set_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        data, labels = np.asarray(data), np.asarray(labels)
        if data.shape[1:] != self._shape[1:] or labels.size != len(data):
            raise Error(
                f"arrays of {data.shape} and {labels.shape} do not fit items of {self._shape[1:]}"
            )
        if len(data) % self._whole_batch or not len(data):
            raise Error(
                f"{len(data)} items are no multiple of the batch size, {self._shape[0]}"
                + f", times {self.parts} workers" * (self.parts > 1)
            )
        # A restored place waits for the first arrays.
        self._next = 0 if self._arrays else self._next
        self._arrays, self.count = [data, labels.reshape(-1, 1, 1, 1)], len(data)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        if not self._arrays:
            raise Error("call set_input_arrays before running the net")
        self._next %= self.count
        first = self._next + self.part * self._shape[0]
        for blob, array in zip(top, self._arrays, strict=True):
            blob.data[...] = array[first : first + self._shape[0]]
        self.skip(1)
