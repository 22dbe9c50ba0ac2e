"""Opens HDF5 files, with errors that name them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from caffe._core import Error
from caffe.support.errors import at_place
from caffe.support.files import StrPath, read_bytes, replacing


def is_hdf5(path: StrPath) -> bool:
    return read_bytes(path, 4) == b"\x89HDF"


@contextmanager
def open_hdf5(path: StrPath, mode: str = "r") -> Iterator[Any]:
    import h5py

    with at_place(path):
        try:
            with h5py.File(path, mode) as file:
                yield file
        except FileNotFoundError:
            raise Error("no such file") from None
        except Error:
            raise
        except (
            OSError,
            KeyError,
            ValueError,
            TypeError,
            RuntimeError,
            MemoryError,
            DecodeError,
        ) as error:
            raise Error(f"it is damaged, or not laid out as expected: {error}") from None


class _LateFailingStream(io.FileIO):
    """HDF5 crashes when it closes a file in which a write has failed, so it is not told."""

    failure: OSError | None = None

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor, "r+", closefd=False)

    def write(self, content: Any, /) -> int:
        rest = memoryview(content)
        with self._noting_failure():
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        return len(content)

    def truncate(self, size: int | None = None, /) -> int:
        with self._noting_failure():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error


@contextmanager
def create_hdf5(path: StrPath) -> Iterator[Any]:
    """A file that appears whole or not at all."""
    import h5py

    with replacing(path) as stream:
        guarded = _LateFailingStream(stream.fileno())
        try:
            with h5py.File(guarded, "w") as file:
                yield file
        finally:
            if guarded.failure:
                raise guarded.failure


def add_array(group: Any, name: str, values: NDArray[np.float32]) -> None:
    """With a checksum, which any HDF5 reader tests."""
    group.create_dataset(name, data=values, fletcher32=values.ndim > 0 and values.size > 0)
