"""Finds fields of a binary message without copying the others, as a parser would."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffe.proto import wire
from caffe.support.files import StrPath

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MOST_FIELDS = 1_000_000  # in one message. Past that, a parser is faster

# The numbers of NetParameter's two kinds of layer, each with that of its blobs.
_BLOBS_OF_LAYERS = {2: 6, 100: 7}
_V1_LAYER, _V0_LAYER_IN_IT, _BLOB_DATA, _BLOB_ARRAYS = 2, 1, 5, (5, 6, 8, 9)

Lifted = list[NDArray[np.float32] | None]


class _UnusualError(Exception):
    pass


def _varint_at(content: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for shift, byte in enumerate(content[at : at + 10]):
        number |= (byte & 127) << 7 * shift
        if byte < 128:
            return number, at + shift + 1
    raise _UnusualError


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview | None]]:
    """Each field's number, all its bytes, and its content if that has a stated size."""
    start = 0
    for _ in range(_MOST_FIELDS):
        if start == len(message):
            return
        key, at = _varint_at(message, start)
        number, kind = divmod(key, 8)
        size = _FIXED_BYTES.get(kind, len(message))
        if kind in (_VARINT, _SIZED):
            size, at = _varint_at(message, at)
        if not number or (end := at + size * (kind != _VARINT)) > len(message):
            break
        yield number, message[start:end], message[at:end] if kind == _SIZED else None
        start = end
    raise _UnusualError


def read_field(path: StrPath, number: int) -> bytes | None:
    """None if the file ends first, or is no message: a reader of the whole file says why."""
    if not Path(path).is_file() or not Path(path).stat().st_size:  # a pipe can be read only once
        return None
    with suppress(_UnusualError):
        for found, _, content in _fields(np.memmap(path, mode="r").data):
            if found == number and content is not None:
                return bytes(content)
    return None


def _without_data(blob: memoryview, arrays: Lifted) -> wire.Pieces:
    pieces: wire.Pieces = []
    data = None
    for number, whole, content in _fields(blob):
        if number in _BLOB_ARRAYS and content is None:  # its numbers are not packed
            raise _UnusualError
        if number != _BLOB_DATA or content is None:
            pieces.append(whole)
        elif data is not None or len(content) % 4:
            raise _UnusualError
        else:
            data = np.frombuffer(content, "<f4")
    arrays.append(data)
    return pieces


def _without_arrays(layer: memoryview, kind: int, arrays: Lifted) -> wire.Pieces:
    pieces: wire.Pieces = []
    for number, whole, content in _fields(layer):
        if (kind, number) == (_V1_LAYER, _V0_LAYER_IN_IT):
            raise _UnusualError
        if number == _BLOBS_OF_LAYERS[kind] and content is not None:
            pieces += wire.numbered(number, _without_data(content, arrays))
        else:
            pieces.append(whole)
    return pieces


def lift_arrays(model: memoryview) -> tuple[bytes, Lifted]:
    """A caffemodel without its blobs' data, and a view of that for each blob, V1 layers first.

    A file that is damaged, or written in an unusual way, is left whole.
    """
    pieces: wire.Pieces = []
    arrays: dict[int, Lifted] = {kind: [] for kind in _BLOBS_OF_LAYERS}
    try:
        for number, whole, content in _fields(model):
            if number in arrays and content is not None:
                pieces += wire.numbered(number, _without_arrays(content, number, arrays[number]))
            else:
                pieces.append(whole)
    except _UnusualError:
        return bytes(model), []
    return b"".join(pieces), [array for own in arrays.values() for array in own]
