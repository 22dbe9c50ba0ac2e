"""LMDBs of Datum records, as Caffe's tools write them."""

import re
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lmdb
import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from caffe._core import ColourOrder, Error
from caffe.errors import at_place
from caffe.io import array_to_datum, datum_to_array
from caffe.proto import caffe_pb2


class LmdbReader:
    """Reads records by their position in key order."""

    # A process may have each database open only once.
    _environments: "weakref.WeakValueDictionary[Path, Any]" = weakref.WeakValueDictionary()
    _opening = threading.Lock()

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._environment = self._open(path.resolve())
            with self._environment.begin() as transaction:
                self._keys: list[bytes] = list(transaction.cursor().iternext(values=False))
        except lmdb.Error as error:
            raise Error(f"cannot read the LMDB {path}: {error}") from None
        if not self._keys:
            raise Error(f"the LMDB {path} has no records")
        self.count = len(self._keys)
        with self._environment.begin() as transaction:
            first, _ = self._record(transaction, 0)
        self.shape, self.dtype = first.shape, first.dtype

    @classmethod
    def _open(cls, path: Path) -> Any:
        with cls._opening:
            environment = cls._environments.get(path)
            if environment is None:
                environment = lmdb.open(str(path), readonly=True, lock=False)
                cls._environments[path] = environment
        # Reading past the end of a mapped file would kill the process.
        needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
        if (path / "data.mdb").stat().st_size < needed:
            raise Error(f"the LMDB {path} is cut short")
        return environment

    @property
    def colour(self) -> ColourOrder:
        """Raw records do not say, but the keys show which tool wrote them."""
        if re.match(rb"\d{8}_.*\.\w+$", self._keys[0]):
            return ColourOrder.BGR  # convert_imageset
        if re.fullmatch(rb"\d{5}", self._keys[0]) and self.shape == (3, 32, 32):
            return ColourOrder.RGB  # CIFAR-10
        return ColourOrder.UNKNOWN

    def _record(self, transaction: Any, index: int) -> tuple[NDArray[Any], int]:
        try:
            datum = caffe_pb2.Datum.FromString(transaction.get(self._keys[index]))
            if datum.encoded:
                raise Error("encoded images are not supported")
            if not datum.data and not datum.float_data:
                raise Error("it holds no image")
            return datum_to_array(datum), datum.label
        except (Error, DecodeError, lmdb.Error) as error:
            raise Error(f"{self._place(index)}: {error}") from None

    def _place(self, index: int) -> str:
        return f'{self._path}, record "{self._keys[index].decode(errors="replace")}"'

    def read(self, indices: Sequence[int]) -> tuple[NDArray[Any], NDArray[np.float32]]:
        images = np.empty((len(indices), *self.shape), self.dtype)
        labels = np.empty(len(indices), np.float32)
        with self._environment.begin() as transaction:
            for slot, index in enumerate(indices):
                image, labels[slot] = self._record(transaction, index)
                if (image.shape, image.dtype) != (self.shape, self.dtype):
                    raise Error(
                        f"{self._place(index)} is {image.shape} of {image.dtype}, but the first "
                        f"record is {self.shape} of {self.dtype}"
                    )
                images[slot] = image
        return images, labels


def write_lmdb(path: Path, images: NDArray[Any], labels: NDArray[Any]) -> None:
    """Write a new database, with the keys that Caffe's MNIST and CIFAR-10 converters use."""
    digits = max(5 if images.shape[1] == 3 else 8, len(str(len(images))))
    size = 2 * images.nbytes + 8192 * len(images) + (1 << 20)
    with at_place(f"cannot write {path}"):
        try:
            with lmdb.open(str(path), map_size=size) as database, database.begin(write=True) as txn:
                for index, (image, label) in enumerate(zip(images, labels, strict=True)):
                    record = array_to_datum(image, int(label)).SerializeToString()
                    txn.put(b"%0*d" % (digits, index), record, append=True)
        except lmdb.Error as error:
            raise Error(str(error)) from None
