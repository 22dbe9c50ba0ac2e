"""Reads a data set's official files, as published or unpacked."""

import gzip
import hashlib
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffe._core import Error
from caffe.data.catalogue import DataSet
from caffe.support.files import read_bytes

Split = tuple[NDArray[np.uint8], NDArray[np.uint8]]


def _official_name(path: Path) -> str:
    # MNIST's gzip headers spell the names with a dot, and some unpackers use those.
    return path.name.removesuffix(".gz").replace(".idx", "-idx")


def _candidates(data_set: DataSet, folder: Path) -> Iterator[tuple[str, Path, bytes]]:
    """The official name, path and content of each file here or up to two folders down."""
    for path in (p for pattern in ("*", "*/*", "*/*/*") for p in sorted(folder.glob(pattern))):
        if path.is_file() and _official_name(path) in data_set.files:
            content = read_bytes(path)
            try:
                content = gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content
            except (OSError, EOFError, zlib.error):
                raise Error(f"{path} is damaged or cut short") from None
            yield _official_name(path), path, content
        elif path.name in data_set.downloads and path.name.endswith(".tar.gz"):
            if hashlib.sha256(read_bytes(path)).hexdigest() != data_set.downloads[path.name]:
                raise Error(f"{path} is damaged: its checksum is not the official one")
            with tarfile.open(path) as archive:
                for member in archive:
                    if (file := archive.extractfile(member)) is not None:
                        yield Path(member.name).name, path, file.read()


def _verified(data_set: DataSet, folder: Path) -> dict[str, bytes]:
    if not folder.is_dir():
        raise Error(f"{folder} is not a folder")
    found: dict[str, bytes] = {}
    wrong: dict[str, Path] = {}
    for name, path, content in _candidates(data_set, folder):
        if hashlib.sha256(content).hexdigest() == data_set.files.get(name):
            found[name] = content
        else:
            wrong[name] = path
        if len(found) == len(data_set.files):
            return found
    name = next(name for name in data_set.files if name not in found)
    if name in wrong:
        raise Error(f"{wrong[name]} is damaged or not from {data_set.name}: its checksum differs")
    raise Error(
        f"{folder} has no {name}, which {data_set.name} needs. It is published at {data_set.url}"
    )


def read(data_set: DataSet, folder: Path) -> dict[str, Split]:
    files = _verified(data_set, folder)
    if "test_batch.bin" in files:
        test = files.pop("test_batch.bin")
        train = b"".join(files[name] for name in sorted(files))
        return {"train": _cifar(train), "test": _cifar(test)}
    return {
        split: (
            np.frombuffer(files[f"{stem}-images-idx3-ubyte"], np.uint8, offset=16).reshape(
                -1, *data_set.shape
            ),
            np.frombuffer(files[f"{stem}-labels-idx1-ubyte"], np.uint8, offset=8),
        )
        for split, stem in (("train", "train"), ("test", "t10k"))
    }


def _cifar(content: bytes) -> Split:
    records = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]
