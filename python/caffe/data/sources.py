"""Opens what a Data layer names: its records and its mean image."""

import math
import os
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe import _core
from caffe._core import ColourOrder, Error
from caffe.data import named
from caffe.errors import at_place
from caffe.io import blobproto_to_array
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import read_binary

NAMED_PREFIX = "dataset:"

# A larger source is read as it is needed.
MOST_RESIDENT_BYTES = 1 << 30

# Nets on one device share one copy of each source.
_open: "weakref.WeakValueDictionary[object, _core.Records]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


def _named_records(source: str) -> _core.Records:
    name, _, split = source.removeprefix(NAMED_PREFIX).partition("/")
    images, labels = named.load(name, split)

    def read(indices: Sequence[int]) -> tuple[NDArray[Any], NDArray[np.float32]]:
        return images[indices], labels[indices].astype(np.float32)

    records = _core.Records(len(images), images.shape[1:], False, ColourOrder.RGB, read)
    records.make_resident()
    return records


def _database_records(source: str) -> _core.Records:
    from caffe.data.databases import LmdbReader

    reader = LmdbReader(Path(source))
    floats = reader.dtype != np.uint8
    records = _core.Records(reader.count, reader.shape, floats, reader.colour, reader.read)
    if reader.count * math.prod(reader.shape) * reader.dtype.itemsize <= MOST_RESIDENT_BYTES:
        records.make_resident()
    return records


def _version(source: str) -> object:
    """Something that changes when a source does."""
    if source.startswith(NAMED_PREFIX):
        return source, os.environ.get("CAFFE_DATA_DIR")
    path = Path(source)
    if not source or not path.exists():
        raise Error(f"source {path.absolute()} does not exist" if source else "source is missing")
    if not (path / "data.mdb").is_file():
        raise Error(f"source {path} is not an LMDB, which is a folder with a data.mdb in it")
    status = (path / "data.mdb").stat()
    return path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns


def attach_source(spec: _core.LayerSpec, layer: Message, backend: _core.Backend) -> None:
    if layer.type != "Data":
        return
    for field in ("scale", "mean_file", "crop_size", "mirror"):
        if layer.data_param.HasField(field):
            raise Error(f"{field} belongs in transform_param, not data_param")
    source = layer.data_param.source
    key = (_version(source), backend if backend.is_gpu else None)
    with _opening:
        records = _open.get(key)
        if records is None:
            opener = _named_records if source.startswith(NAMED_PREFIX) else _database_records
            records = _open[key] = opener(source)
    spec.records = records

    if mean_file := layer.transform_param.mean_file:
        stored = read_binary(mean_file, caffe_pb2.BlobProto())
        with at_place(mean_file):
            mean, shape = blobproto_to_array(stored), tuple(records.shape)
            if mean.shape not in (shape, (1, *shape)):
                raise Error(f"the mean is {mean.shape}, but the images are {shape}")
        spec.mean_image = mean.ravel().tolist()
