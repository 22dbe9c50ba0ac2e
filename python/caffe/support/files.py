"""Reading and writing whole files."""

import codecs
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeAlias

from caffe._core import Error

StrPath: TypeAlias = str | os.PathLike[str]

_CHUNK = 1 << 20


def cache_folder(variable: str, name: str) -> Path:
    """The folder that an environment variable names, or else one in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "qcaffe", name)
    return Path(os.environ.get(variable) or cache).expanduser()


def read_bytes(path: StrPath, size: int = -1) -> bytes:
    try:
        with Path(path).open("rb") as file:
            if size <= _CHUNK:
                return file.read(size)
            # One read would set aside the whole size, however short the file.
            return b"".join(islice(iter(partial(file.read, _CHUNK), b""), size // _CHUNK + 1))[
                :size
            ]
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise Error(f"cannot read {path!r}: {error}") from None


def read_utf8(path: StrPath, most_bytes: int = 256 << 20) -> str:
    try:
        content = read_bytes(path, most_bytes + 1)
        if len(content) > most_bytes:
            raise Error(f"{path} is over the limit of {most_bytes >> 20} MiB")
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text") from None


def read_lines(path: StrPath) -> list[tuple[int, str]]:
    """The numbered lines that are not blank, stripped. Like file names, they may be any bytes."""
    lines = map(os.fsdecode, read_bytes(path).removeprefix(codecs.BOM_UTF8).splitlines())
    return [(number, line.strip()) for number, line in enumerate(lines, start=1) if line.strip()]


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    target = Path(path)
    unfinished = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with unfinished.open("w+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(target)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def write_all(contents: Mapping[Path, bytes], overwrite: bool = False) -> None:
    """Write files, but none if one would replace other content unasked."""
    for path, content in () if overwrite else contents.items():
        if path.exists() and read_bytes(path) != content:
            raise Error(f"{path} exists and differs. Choose another name, or add --force")
    for path, content in contents.items():
        with replacing(path) as file:
            file.write(content)


def write_new(path: StrPath, content: bytes, overwrite: bool = False) -> None:
    write_all({Path(path): content}, overwrite)
