"""Finds one field of a binary message without reading the others."""

import os
from pathlib import Path
from typing import IO

from caffe.support.files import StrPath

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def _read_varint(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = (file.read(1) or b"\0")[0]
        number |= (byte & 127) << shift
        if byte < 128:
            break
    return number


def read_field(path: StrPath, number: int) -> bytes | None:
    """None if the file ends first, or is no message: a reader of the whole file says why."""
    if not Path(path).is_file():  # a pipe can be read only once
        return None
    with Path(path).open("rb") as file:
        end = os.fstat(file.fileno()).st_size
        while key := _read_varint(file):
            size = _read_varint(file) if key & 7 in (_VARINT, _SIZED) else _FIXED_BYTES.get(key & 7)
            if key & 7 == _VARINT:
                continue
            if size is None or size > end - file.tell():
                return None
            if key == number << 3 | _SIZED:
                return file.read(size)
            file.seek(size, os.SEEK_CUR)
    return None
