"""Turns what a user gives a model, such as a folder or a list of images, into batches."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from caffe import _core
from caffe._core import Error
from caffe.data import arrays, folders
from caffe.data.arrays import Array
from caffe.data.prefetch import Prefetcher
from caffe.models.preprocessing import Preprocessing
from caffe.support.errors import at_place

# Decoding stops for each batch that the net runs, so it takes at least this many files at once.
_FILES_AT_ONCE = 64


@dataclass
class Items:
    """Each is a record, or the path of a picture that has not been read yet."""

    names: list[str]
    records: Sequence[Array | str] | Array
    sizes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of the files that were read

    def read(self, index: int, preprocessing: Preprocessing) -> Array:
        if isinstance(record := self.records[index], str):
            record, self.sizes[index] = preprocessing.from_file(record)
        return record

    def __len__(self) -> int:
        return len(self.records)

    def name(self, index: int) -> str:
        return self.names[index] if self.names else str(index)


def _from_path(path: str, preprocessing: Preprocessing) -> Items:
    if Path(path).is_dir():
        if not (files := folders.images_in(Path(path))):
            raise Error(f"{path} has no images in it")
        return Items(files, files)
    if not path.lower().endswith(".npy"):
        return Items([path], [path])
    stored = arrays.read_npy(path)
    with at_place(path):
        records = preprocessing.from_array(stored)
    return Items([f"{path}[{index}]" for index in range(len(records))], records)


def items_of(given: Any, preprocessing: Preprocessing) -> Items:
    if isinstance(given, Items):
        return given
    if isinstance(given, str | os.PathLike):
        return _from_path(os.fspath(given), preprocessing)
    if isinstance(given, Iterator) or getattr(getattr(given, "dtype", 0), "kind", "") in ("U", "O"):
        given = list(given)
    is_list = isinstance(given, list | tuple) and all(
        isinstance(x, str | os.PathLike) or hasattr(x, "getbands") or getattr(x, "ndim", 0) > 1
        for x in given
    )
    if not is_list:
        with at_place(f'the input "{preprocessing.stated.input}"'):
            return Items([], preprocessing.from_array(given))
    parts = [items_of(part, preprocessing) for part in given]
    names = [name for part in parts for name in part.names]
    records = [record for part in parts for record in part.records]
    return Items(names if len(names) == len(records) else [], records)


def batches(
    inputs: Sequence[tuple[Items, Preprocessing]],
    size: int,
    reads_ahead: bool,
    on_error: Callable[[Error], None] | None,
) -> Iterator[tuple[Sequence[int], list[Array]]]:
    """The indices of up to `size` items of one shape, and an array of them for each input."""
    count = len(inputs[0][0])
    if any(len(items) != count for items, _ in inputs):
        lengths = ", ".join(f"{x.stated.input} has {len(items)}" for items, x in inputs)
        raise Error(f"the inputs need the same number of items, but {lengths}")
    if len(whole := [x.records for x, _ in inputs if isinstance(x.records, np.ndarray)]) == len(
        inputs
    ):
        for first in range(0, count, size):
            yield range(first, count)[:size], [array[first : first + size] for array in whole]
        return

    def load(index: int) -> list[Array] | Error:
        try:
            return [items.read(index, own) for items, own in inputs]
        except Error as error:
            return error

    for items, own in inputs:
        if isinstance(items.records, list) and str in map(type, items.records):
            own.require_pictures()
    with ThreadPoolExecutor(_core.cpu_threads()) as pool:
        ahead = Prefetcher[range, list[list[Array] | Error]](lambda x: list(pool.map(load, x)))
        step = -(-_FILES_AT_ONCE // size) * size
        for first in range(0, count, step):
            indices, upcoming = (range(n, count)[:step] for n in (first, first + step))
            loaded = {}
            results = ahead.get(indices, upcoming if reads_ahead else None)
            for index, result in zip(indices, results, strict=True):
                if not isinstance(result, Error):
                    loaded[index] = result
                elif on_error:
                    on_error(result)
                else:
                    raise result
            yield from _of_one_shape(loaded, size)


def _of_one_shape(
    loaded: dict[int, list[Array]], size: int
) -> Iterator[tuple[Sequence[int], list[Array]]]:
    for _, group in groupby(loaded, key=lambda index: [x.shape for x in loaded[index]]):
        alike = list(group)
        for indices in (alike[first : first + size] for first in range(0, len(alike), size)):
            yield indices, list(map(np.stack, zip(*(loaded[i] for i in indices), strict=True)))
