"""Opens HDF5 files, with errors that name them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from google.protobuf.message import DecodeError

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


@contextmanager
def create_hdf5(path: StrPath) -> Iterator[Any]:
    """A file that appears whole or not at all."""
    import h5py

    with replacing(path) as stream, h5py.File(stream, "w") as file:
        yield file
