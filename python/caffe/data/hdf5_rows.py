"""The endless sequence of the rows of some HDF5 files."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe._core import Error
from caffe.support.files import read_lines
from caffe.support.hdf5 import open_hdf5

_MOST_UNPACKED_BYTES = 1 << 30  # in memory; more go to a temporary file


@lru_cache(maxsize=8)
def _permutation(count: int, *seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(count)


def _unpacked(stored: Any) -> NDArray[Any]:
    if stored.nbytes <= _MOST_UNPACKED_BYTES:
        return np.asarray(stored)
    with tempfile.TemporaryFile() as file:
        step = stored.chunks[0]
        file.writelines(stored[first : first + step].data for first in range(0, len(stored), step))
        file.flush()
        return np.memmap(file, stored.dtype, "r", shape=stored.shape)


class Hdf5Rows:
    """Of the arrays with these names, from each file of a list in turn."""

    def __init__(self, listing: str, names: Sequence[str], shuffle: bool) -> None:
        self._files = [line for _, line in read_lines(listing)]
        self._names, self._shuffle = list(names), shuffle
        shapes = [self._shapes(file) for file in self._files]
        self._rows = np.array([shape[0][0] for shape in shapes])
        self.count = int(self._rows.sum())
        if not self.count:
            raise Error(f"the files listed in {listing} have no rows")
        self.shapes = [shape[1:] for shape in shapes[0]]
        for file, own in zip(self._files, shapes, strict=True):
            if [shape[1:] for shape in own] != self.shapes:
                raise Error(f"the rows of {file} differ in shape from those of {self._files[0]}")
        self._open: tuple[str, dict[str, NDArray[Any]]] = ("", {})

    def _shapes(self, path: str) -> list[Any]:
        with open_hdf5(path) as file:
            shapes = [getattr(file.get(name), "shape", None) for name in self._names]
            if not all(shapes):
                raise Error(f"it needs the arrays {list(self._names)}, but has {list(file)}")
        if len({shape[0] for shape in shapes if shape}) > 1:
            raise Error(f"{path}: its arrays have different numbers of rows: {shapes}")
        return shapes

    def _runs(
        self, seed: int, position: int, count: int
    ) -> Iterator[tuple[str, NDArray[np.int64]]]:
        """The file and rows of each stretch of the endless sequence."""
        while count:
            epoch, offset = divmod(position, self.count)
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

    def _take(self, path: str, name: str, stored: Any, rows: NDArray[np.int64]) -> Any:
        # Scattered rows would each cost a whole chunk, so such a file is unpacked once.
        if self._shuffle and stored.chunks:
            if self._open[0] != path:
                self._open = path, {}
            if name not in self._open[1]:
                self._open[1][name] = _unpacked(stored)
            return self._open[1][name][rows]
        ascending = np.unique(rows)
        if ascending[-1] - ascending[0] < 2 * len(rows):  # one slice beats many small reads
            return stored[ascending[0] : ascending[-1] + 1][rows - ascending[0]]
        return stored[ascending][np.searchsorted(ascending, rows)]

    def read(self, seed: int, starts: int | range, count: int) -> list[NDArray[np.float32]]:
        """So many rows from a position on, or from each of several."""
        if isinstance(starts, int):
            starts = range(starts, starts + 1)
        elif starts.step == count:
            starts, count = starts[:1], count * len(starts)
        runs = (run for start in starts for run in self._runs(seed, start, count))
        parts = []
        for path, own in groupby(runs, lambda run: run[0]):
            rows = np.concatenate([rows for _, rows in own])
            with open_hdf5(path) as file:
                parts.append([self._take(path, name, file[name], rows) for name in self._names])
        return [
            np.concatenate(arrays, dtype=np.float32, casting="unsafe")
            for arrays in zip(*parts, strict=True)
        ]
