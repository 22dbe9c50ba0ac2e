"""The records of a database, an image list, class folders or arrays, one at a time."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from caffe._core import ColourOrder, Error
from caffe.data import arrays, images
from caffe.data.databases import open_database
from caffe.data.folders import Listing
from caffe.proto import Message, caffe_pb2
from caffe.proto.arrays import array_to_datum, datum_to_array
from caffe.support.errors import at_place
from caffe.support.files import as_file_name, read_bytes

# The first array, and the label or else the values of all other arrays in a row.
Record = tuple[NDArray[Any], Any]


class Reader(ABC):
    count: int
    colour: ColourOrder
    decodes = False
    may_be_deep = False  # whether a later image may have more bits than the first
    may_be_sorted = False  # by class, so that training should shuffle it
    resizes_as_caffe = False
    white = 255.0
    other_shapes: Sequence[Sequence[int]] = ((),)
    classes: Sequence[str] = ()

    @abstractmethod
    def read(self, index: int) -> Record: ...

    @abstractmethod
    def describe(self, index: int) -> str: ...

    @abstractmethod
    def keep(self, rows: NDArray[np.intp]) -> None:
        """Forget the other records."""

    def labels(self) -> NDArray[Any] | None:
        """Those of all records, if they are known without reading them."""
        return None


def _any_may_be_deep(files: Sequence[tuple[str, int]]) -> bool:
    return not all(name.lower().endswith((".jpg", ".jpeg")) for name, _ in files)


class DatabaseReader(Reader):
    def __init__(self, source: str, colour: bool | None = None) -> None:
        self._database, self._colour = open_database(source), colour
        self._source, self.count = source, self._database.count
        self._rows: Sequence[int] = range(self.count)
        first = self._datum(0)
        self.decodes = first.encoded
        self.may_be_deep = bool(first.encoded and not first.data.startswith(images.JPEG_START))
        # Raw records do not give their colour order, but the keys show which tool wrote them.
        key, shape = self._database.key(0), (first.channels, first.height, first.width)
        self.colour = ColourOrder.UNKNOWN
        if first.encoded or re.match(rb"\d{8}_.*\.\w+$", key):
            self.colour, self.resizes_as_caffe = ColourOrder.BGR, True  # convert_imageset
        elif re.fullmatch(rb"\d{5}", key) and shape == (3, 32, 32):
            self.colour = ColourOrder.RGB  # CIFAR-10

    def describe(self, index: int) -> str:
        key = self._database.key(self._rows[index])
        return f'{self._source}, record "{key.decode(errors="replace")}"'

    def keep(self, rows: NDArray[np.intp]) -> None:
        self._rows, self.count = rows.tolist(), len(rows)

    def _datum(self, index: int) -> Message:
        try:
            return caffe_pb2.Datum.FromString(self._database.values([self._rows[index]])[0])
        except DecodeError:
            raise Error(f"{self.describe(index)} is not a Datum") from None

    def read(self, index: int) -> Record:
        datum = self._datum(index)
        try:
            image = (
                images.decode(datum.data, self._colour) if datum.encoded else datum_to_array(datum)
            )
            if not image.size:
                raise Error("it holds no image")
        except Error as error:
            raise Error(f"{self.describe(index)}: {error}") from None
        return image, datum.label

    def read_alike(
        self, indices: Sequence[int], shape: tuple[int, ...]
    ) -> tuple[NDArray[Any], list[int]] | None:
        """Raw bytes of one shape, without parsing each record. None unless they all are that."""
        size, values = math.prod(shape), self._database.values([self._rows[i] for i in indices])
        header = array_to_datum(np.zeros(shape, np.uint8)).SerializeToString()[:-size]
        start, end = len(header), len(header) + size
        if not all(len(value) >= end and value.startswith(header) for value in values):
            return None
        endings = [value[end:] for value in values]
        try:
            rests = {ending: caffe_pb2.Datum.FromString(ending) for ending in set(endings)}
        except DecodeError:
            return None
        if any(
            rest.encoded or rest.data or rest.channels or rest.height or rest.width
            for rest in rests.values()
        ):
            return None
        labels = {ending: rest.label for ending, rest in rests.items()}
        pixels = np.frombuffer(b"".join([value[start:end] for value in values]), np.uint8)
        return pixels.reshape(-1, *shape), [labels[ending] for ending in endings]


class ImageListReader(Reader):
    colour, decodes = ColourOrder.BGR, True

    def __init__(self, param: Message) -> None:
        if bool(param.new_height) != bool(param.new_width):
            raise Error("give both new_height and new_width, or neither")
        self._param, self._entries = param, images.read_image_list(as_file_name(param.source))
        self.count, self.may_be_deep = len(self._entries), _any_may_be_deep(self._entries)
        self.resizes_as_caffe = bool(param.new_height)

    def describe(self, index: int) -> str:
        return images.locate(as_file_name(self._param.root_folder), self._entries[index][0])

    def keep(self, rows: NDArray[np.intp]) -> None:
        self._entries, self.count = [self._entries[row] for row in rows], len(rows)

    def labels(self) -> NDArray[Any]:
        return np.array([label for _, label in self._entries])

    def read(self, index: int) -> Record:
        path, size = self.describe(index), (self._param.new_height, self._param.new_width)
        content = read_bytes(path)
        with at_place(path):
            return images.decode(content, self._param.is_color, size), self._entries[index][1]


class FolderReader(Reader):
    colour, decodes, may_be_sorted = ColourOrder.RGB, True, True

    def __init__(self, listing: Listing, grey: bool = False) -> None:
        self._listing, self._grey, self.count = listing, grey, len(listing.files)
        self.may_be_deep, self.classes = _any_may_be_deep(listing.files), listing.classes

    def keep(self, rows: NDArray[np.intp]) -> None:
        files = [self._listing.files[row] for row in rows]
        self._listing, self.count = replace(self._listing, files=files), len(files)

    def labels(self) -> NDArray[Any]:
        return np.array([label for _, label in self._listing.files])

    def describe(self, index: int) -> str:
        return f"{self._listing.root}/{self._listing.files[index][0]}"

    def read(self, index: int) -> Record:
        content = read_bytes(path := self.describe(index))
        with at_place(path):
            image = images.decode(content, False) if self._grey else images.decode_photo(content)
        return image, self._listing.files[index][1]


class ArrayReader(Reader):
    def __init__(self, name: str, stored: arrays.ArraySet, colour: ColourOrder = ColourOrder.RGB):
        self._name, self.stored, self.colour = name, stored, colour
        first, *others = stored.arrays
        self.count, self.classes, self.white = len(first), stored.classes, arrays.white_of(first)
        self.other_shapes = [array.shape[1:] for array in others]

    def describe(self, index: int) -> str:
        return f"item {index} of {self._name}"

    def keep(self, rows: NDArray[np.intp]) -> None:
        self.stored = replace(self.stored, arrays=[array[rows] for array in self.stored.arrays])
        self.count = len(rows)

    def labels(self) -> NDArray[Any] | None:
        return self.stored.labels

    def read(self, index: int) -> Record:
        first, others = self.read_run(slice(index, index + 1))
        return first[0], others[0]

    def read_run(self, rows: slice) -> tuple[NDArray[Any], NDArray[np.float32]]:
        first, *others = (array[rows] for array in self.stored.arrays)
        columns = [array.reshape(len(first), -1) for array in others] or [np.empty((len(first), 0))]
        return np.ascontiguousarray(first), np.concatenate(columns, 1, dtype=np.float32)
