"""Reading and writing whole files."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from caffe._core import Error

StrPath: TypeAlias = str | os.PathLike[str]


def cache_folder(variable: str, name: str) -> Path:
    """The folder that an environment variable names, or else one in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "qcaffe", name)
    return Path(os.environ.get(variable) or cache).expanduser()


def read_bytes(path: StrPath) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
