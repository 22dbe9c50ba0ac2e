"""Writes messages whose blobs are large straight from their arrays, with no copy of the whole."""

import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe._core import Error
from caffe.proto import Message, caffe_pb2

# A message is their concatenation.
Pieces = list[bytes | memoryview]

MOST_BYTES = (1 << 31) - 1  # no protobuf reader takes more

_SEAL = struct.Struct("<QI")  # the size and CRC-32 of what follows it
_SEAL_START = b"\xc2\x3e" + bytes([_SEAL.size])  # field 1000, which readers skip


def _varint(number: int) -> bytes:
    return bytes([number & 127 | 128]) + _varint(number >> 7) if number > 127 else bytes([number])


def size_of(pieces: Pieces) -> int:
    return sum(map(len, pieces))


def field(kind: Message, name: str, content: Pieces) -> Pieces:
    """A field that holds a message or packed numbers."""
    return numbered(kind.DESCRIPTOR.fields_by_name[name].number, content)


def numbered(number: int, content: Pieces) -> Pieces:
    return [_varint(number << 3 | 2) + _varint(size_of(content)), *content]


def blob(data: NDArray[Any], diff: NDArray[Any] | None = None) -> Pieces:
    pieces: Pieces = []
    for name, values in (("data", data), ("diff", diff)):
        if values is not None and values.size:
            raw = np.ascontiguousarray(values, "<f4").reshape(-1).view(np.uint8)
            pieces += field(caffe_pb2.BlobProto, name, [raw.data])
    return [*pieces, caffe_pb2.BlobProto(shape={"dim": data.shape}).SerializeToString()]


def extended(message: Message, name: str, items: Iterable[Pieces]) -> Pieces:
    """A message with more items in one of its repeated fields."""
    added = (piece for item in items for piece in field(message, name, item))
    return [message.SerializeToString(), *added]


def require_fit(size: int, what: str, remedy: str) -> None:
    if size + len(_SEAL_START) + _SEAL.size > MOST_BYTES:
        raise Error(
            f"{what} would take {size / 2**30:.2f} GiB, but a binary proto of 2 GiB or more cannot "
            f"be read again. {remedy}"
        )


def _checksum(pieces: Sequence[bytes | memoryview]) -> int:
    total = 0
    for piece in pieces:
        total = zlib.crc32(piece, total)
    return total


def sealed(pieces: Pieces) -> Pieces:
    """The seal comes first. A program that edits the message moves it last, where it is ignored."""
    return [_SEAL_START + _SEAL.pack(size_of(pieces), _checksum(pieces)), *pieces]


def check_seal(content: bytes | memoryview, may_be_cut: bool) -> None:
    start = len(_SEAL_START) + _SEAL.size
    if content[: len(_SEAL_START)] != _SEAL_START or len(content) < start:
        return
    size, checksum = _SEAL.unpack_from(content, len(_SEAL_START))
    if len(content) - start < size:
        if not may_be_cut:
            raise Error(f"it is cut short, at {len(content):,} of {start + size:,} bytes")
    elif _checksum([memoryview(content)[start : start + size]]) != checksum:
        raise Error("it is damaged: its content does not match its checksum")
