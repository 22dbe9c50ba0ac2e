import math
import os
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffe._core import Blob, Error
from caffe.data.hdf5_rows import Hdf5Rows
from caffe.data.prefetch import Prefetcher
from caffe.engine.launch import launch
from caffe.engine.layer import Layer
from caffe.support.errors import FileError
from caffe.support.files import as_file_name, folder_for_earlier
from caffe.support.hdf5 import create_hdf5, open_hdf5
from caffe.support.logs import log

_WINDOW_BYTES = 16 << 20
_CHUNK_BYTES = 16 << 10

_Window = tuple[int, range]  # a seed, and where each batch starts


class HDF5Data(Layer):
    """Streams the rows of the data sets that its tops name."""

    cursor = (0, 0)  # the net sets, saves and restores this seed and count of passes
    part, parts = 0, 1  # of each batch of all the workers

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        own = self.layer_param.hdf5_data_param
        if bottom or not top or not own.batch_size:
            raise Error("HDF5Data needs tops and a batch_size, and takes no bottom")
        self._rows = rows = Hdf5Rows(as_file_name(own.source), self.layer_param.top, own.shuffle)
        self._batch, self.count = own.batch_size, rows.count
        self._shapes = [(self._batch, *shape) for shape in rows.shapes]
        self.reshape(bottom, top)
        fitting = max(_WINDOW_BYTES // max(4 * sum(blob.count for blob in top), 1), 1)
        self._window_passes = min(fitting, rows.count // self._batch + 1)
        self._windows = Prefetcher[_Window, list[NDArray[np.float32]]](
            lambda key: rows.read(*key, own.batch_size)
        )
        self._window: tuple[object, list[NDArray[np.float32]]] = (None, [])

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        for blob, shape in zip(top, self._shapes, strict=True):
            blob.reshape(*shape)

    def bytes_of_record(self, index: int) -> bytes:
        return b"".join(array.tobytes() for array in self._rows.read(0, index, 1))

    def _starts(self, window: int) -> range:
        whole = self._batch * self.parts
        first = window * self._window_passes * whole + self.part * self._batch
        return range(first, first + self._window_passes * whole, whole)

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        seed, passes = self.cursor
        window, index = divmod(passes, self._window_passes)
        if self._window[0] != (seed, window):
            now, upcoming = ((seed, self._starts(window + ahead)) for ahead in (0, 1))
            self._window = (seed, window), self._windows.get(now, upcoming)
        for blob, rows in zip(top, self._window[1], strict=True):
            blob.data[...] = rows[index * self._batch : (index + 1) * self._batch]
        self.cursor = (seed, passes + 1)


class HDF5Output(Layer):
    """Appends its two bottoms to the arrays `data` and `label` of a file."""

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        name = self.layer_param.hdf5_output_param.file_name
        if len(bottom) != 2 or top or not name:
            raise Error("HDF5Output needs two bottoms and a file_name, and has no top")
        self._path, self._has_started = Path(as_file_name(name)), False
        if rank := launch().rank:  # workers cannot write one file
            self._path = self._path.with_stem(f"{self._path.stem}-{rank}")

    def _start(self, batch: dict[str, NDArray[np.float32]]) -> None:
        if self._path.is_file() and self._path.stat().st_size:
            (earlier := folder_for_earlier(self._path)).mkdir()
            shutil.move(self._path.resolve(), earlier / self._path.name)
            log.warning("Moved another run's %s to %s", self._path.name, earlier)
        with create_hdf5(self._path) as file:
            for name, values in batch.items():
                item = values.shape[1:]
                chunk = (max(_CHUNK_BYTES // (4 * math.prod(item)), 1), *item)
                file.create_dataset(name, (0, *item), "f4", maxshape=(None, *item), chunks=chunk)

    def _set_room_aside(self, size: int) -> None:
        """HDF5 ruins a file in which a write fails. It gives back the room that it has not used."""
        try:
            with self._path.open("r+b") as file:
                end = file.seek(0, os.SEEK_END)
                os.posix_fallocate(file.fileno(), end, size + size // 32 + 4 * _CHUNK_BYTES)
        except OSError as error:
            raise FileError(f"cannot write {self._path}: {error.strerror}") from None

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        batch = {
            name: blob.read().reshape(blob.num, blob.channels, blob.height, blob.width)
            for name, blob in zip(("data", "label"), bottom, strict=True)
        }
        if not self._has_started:
            self._start(batch)
            self._has_started = True
        self._set_room_aside(sum(values.nbytes for values in batch.values()))
        with open_hdf5(self._path, "r+") as file:
            for name, values in batch.items():
                file[name].resize((end := len(file[name])) + len(values), 0)
                file[name][end:] = values
