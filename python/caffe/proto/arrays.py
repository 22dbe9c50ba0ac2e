"""Arrays to and from Caffe's messages."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe.proto import Message, caffe_pb2, wire
from caffe.support.errors import ArgumentError

_OLD_AXES = ("num", "channels", "height", "width")
_RAW_TYPES = {"DOUBLE": "<f8", "FLOAT": "<f4", "FLOAT16": "<f2"}


def has_old_shape(blob: Message) -> bool:
    """Whether a BlobProto gives its shape as exactly four numbers."""
    return any(blob.HasField(axis) for axis in _OLD_AXES)


def _shaped(values: NDArray[Any], shape: list[int], what: str) -> NDArray[Any]:
    if min(shape, default=0) < 0 or math.prod(shape) != values.size:
        raise ArgumentError(f"a {what} of shape {tuple(shape)} holds {values.size} values")
    return values.reshape(shape)


def _raw_values(blob: Message, side: str) -> NDArray[Any]:
    """NVCaffe's way to store a blob, and that of OpenCV's half-precision files."""
    raw, kind = getattr(blob, f"raw_{side}"), blob.Type.Name(getattr(blob, f"raw_{side}_type"))
    if kind not in _RAW_TYPES:
        raise ArgumentError(f"a blob's raw_{side} is {kind}, and not {', '.join(_RAW_TYPES)}")
    if len(raw) % np.dtype(_RAW_TYPES[kind]).itemsize:
        raise ArgumentError(f"a blob's raw_{side} has {len(raw)} bytes, which cuts a {kind} short")
    return np.frombuffer(raw, _RAW_TYPES[kind])


def blobproto_to_array(blob: Message, return_diff: bool = False) -> NDArray[np.float32]:
    side = "diff" if return_diff else "data"
    values = getattr(blob, f"double_{side}") or getattr(blob, side)
    if not values and blob.HasField(f"raw_{side}"):
        values = _raw_values(blob, side)
    return in_shape_of(blob, np.array(values, np.float32))


def in_shape_of(blob: Message, values: NDArray[np.float32]) -> NDArray[np.float32]:
    shape = [getattr(blob, a) for a in _OLD_AXES] if has_old_shape(blob) else list(blob.shape.dim)
    return _shaped(values, shape, "blob")


def array_to_blobproto(arr: ArrayLike, diff: ArrayLike | None = None) -> Message:
    # From a list of floats it would take 50 times as long.
    pieces = wire.blob(np.asarray(arr), None if diff is None else np.asarray(diff))
    return caffe_pb2.BlobProto.FromString(b"".join(pieces))


def datum_to_array(datum: Message) -> NDArray[Any]:
    """The (channels, height, width) array of a Datum: bytes if it has any, or else floats."""
    raw = datum.data
    values = np.frombuffer(raw, np.uint8).copy() if raw else np.array(datum.float_data, np.float32)
    return _shaped(values, [datum.channels, datum.height, datum.width], "record")


def _whole(label: ArrayLike) -> int:
    if (number := np.asarray(label).item()) != int(number):
        raise ValueError(f"a Datum's label is a whole number, not {number}")
    return int(number)


def array_to_datum(arr: NDArray[Any], label: ArrayLike | None = None) -> Message:
    if arr.ndim != 3:
        raise ValueError(f"a Datum is (channels, height, width), not {arr.shape}")
    datum = caffe_pb2.Datum(channels=arr.shape[0], height=arr.shape[1], width=arr.shape[2])
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        datum.float_data.extend(arr.ravel().tolist())
    if label is not None:
        datum.label = _whole(label)
    return datum


def arraylist_to_blobprotovector_str(arraylist: Iterable[ArrayLike]) -> bytes:
    vector = caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist))
    return bytes(vector.SerializeToString())


def blobprotovector_str_to_arraylist(content: bytes) -> list[NDArray[np.float32]]:
    return list(map(blobproto_to_array, caffe_pb2.BlobProtoVector.FromString(content).blobs))
