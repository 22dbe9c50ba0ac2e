from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe._core import Blob, Error
from caffe.data.prefetch import Prefetcher
from caffe.engine.layer import Layer
from caffe.support.files import read_lines
from caffe.support.hdf5 import open_hdf5

_WINDOW_BYTES = 16 << 20


@lru_cache(maxsize=8)
def _permutation(count: int, *seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(count)


class HDF5Data(Layer):
    """Streams the rows of the data sets that its tops name, from each file of a list in turn."""

    cursor = (0, 0)  # the net sets, saves and restores this seed and count of passes

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        param = self.layer_param
        own = param.hdf5_data_param
        if bottom or not top or not own.batch_size or param.HasField("transform_param"):
            raise Error(
                "HDF5Data needs tops and a batch_size, and takes no bottom or transform_param"
            )
        self._files = [line for _, line in read_lines(own.source)]
        self._batch, self._shuffle = own.batch_size, own.shuffle
        shapes = [self._shapes(file) for file in self._files]
        self._rows = np.array([shape[0][0] for shape in shapes])
        if not self._rows.sum():
            raise Error(f"the files listed in {own.source} have no rows")
        for file, shape in zip(self._files, shapes, strict=True):
            if [s[1:] for s in shape] != [s[1:] for s in shapes[0]]:
                raise Error(f"the rows of {file} differ in shape from those of {self._files[0]}")
        for blob, shape in zip(top, shapes[0], strict=True):
            blob.reshape(self._batch, *shape[1:])
        self._window_passes = max(_WINDOW_BYTES // max(4 * sum(blob.count for blob in top), 1), 1)
        self._window_passes = min(self._window_passes, int(self._rows.sum()) // self._batch + 1)
        self._windows = Prefetcher(self._read_window)
        self._window: tuple[object, list[NDArray[np.float32]]] = (None, [])

    def _shapes(self, path: str) -> list[Any]:
        with open_hdf5(path) as file:
            shapes = [getattr(file.get(name), "shape", None) for name in self.layer_param.top]
            if not all(shapes):
                raise Error(
                    f"it needs the arrays {list(self.layer_param.top)}, but has {list(file)}"
                )
        if len({shape[0] for shape in shapes if shape}) > 1:
            raise Error(f"{path}: its arrays have different numbers of rows: {shapes}")
        return shapes

    def _runs(
        self, seed: int, position: int, count: int
    ) -> Iterator[tuple[str, NDArray[np.int64]]]:
        """The file and rows of each stretch of the endless sequence."""
        while count:
            epoch, offset = divmod(position, int(self._rows.sum()))
            files = len(self._files)
            order = _permutation(files, seed, epoch) if self._shuffle else np.arange(files)
            ends = np.cumsum(self._rows[order])
            place = int(np.searchsorted(ends, offset, "right"))
            size = int(self._rows[order[place]])
            first = offset - (int(ends[place]) - size)
            rows = np.arange(first, min(first + count, size))
            if self._shuffle:
                rows = _permutation(size, seed, epoch, place + 1)[rows]
            yield self._files[order[place]], rows
            position, count = position + len(rows), count - len(rows)

    def _read_window(self, key: tuple[int, int]) -> list[NDArray[np.float32]]:
        (seed, window), count = key, self._window_passes * self._batch
        parts = []
        for path, rows in self._runs(seed, window * count, count):
            ascending = np.sort(rows)
            dense = ascending[-1] - ascending[0] < 4 * len(rows)  # one slice beats many small reads
            which = slice(ascending[0], ascending[-1] + 1) if dense else ascending
            order = rows - ascending[0] if dense else np.searchsorted(ascending, rows)
            with open_hdf5(path) as file:
                parts.append([file[name][which][order] for name in self.layer_param.top])
        return [
            np.concatenate(arrays, dtype=np.float32, casting="unsafe")
            for arrays in zip(*parts, strict=True)
        ]

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        seed, passes = self.cursor
        window, index = divmod(passes, self._window_passes)
        if self._window[0] != (seed, window):
            self._window = (seed, window), self._windows.get((seed, window), (seed, window + 1))
        for blob, rows in zip(top, self._window[1], strict=True):
            blob.data[...] = rows[index * self._batch : (index + 1) * self._batch]
        self.cursor = (seed, passes + 1)


class HDF5Output(Layer):
    """Appends its two bottoms to the arrays `data` and `label` of a file."""

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        self._path = self.layer_param.hdf5_output_param.file_name
        if len(bottom) != 2 or top or not self._path:
            raise Error("HDF5Output needs two bottoms and a file_name, and has no top")
        self._mode = "w"

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        with open_hdf5(self._path, self._mode) as file:
            for name, blob in zip(("data", "label"), bottom, strict=True):
                item = (blob.channels, blob.height, blob.width)
                if name not in file:
                    file.create_dataset(name, (0, *item), np.float32, maxshape=(None, *item))
                file[name].resize(len(file[name]) + blob.num, 0)
                file[name][-blob.num :] = blob.data.reshape(-1, *item)
        self._mode = "a"
