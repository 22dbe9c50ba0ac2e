"""Reading and writing whole files."""

import codecs
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from caffe._core import Error
from caffe.support.errors import FileError, MissingFileError
from caffe.support.file_kinds import not_a

StrPath: TypeAlias = str | os.PathLike[str]

_CHUNK = 1 << 20

# Protobuf and C++ take only valid Unicode, so there a stray byte is a private-use character.
_TO_PRIVATE = {0xDC00 + byte: 0x10FE00 + byte for byte in range(128, 256)}
_FROM_PRIVATE = {private: escape for escape, private in _TO_PRIVATE.items()}


def as_text(name: StrPath) -> str:
    """A file name, or other text that may hold any bytes, as a message can store it."""
    return str(name).translate(_TO_PRIVATE)


def as_file_name(text: str | bytes) -> str:
    """The inverse of as_text."""
    return os.fsdecode(text).translate(_FROM_PRIVATE)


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
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise Error(f"cannot read {path!r}: {error}") from None


def read_large(path: StrPath) -> memoryview:
    """Like read_bytes, but into huge pages, which take a third of the time to fill."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            return np.fromfile(path, np.uint8).data
    return memoryview(read_bytes(path))


def read_utf8(path: StrPath, most_bytes: int = 256 << 20, any_bytes: bool = False) -> str:
    content = read_bytes(path, most_bytes + 1)
    if len(content) > most_bytes:
        raise Error(f"{path} is over the limit of {most_bytes >> 20} MiB")
    with suppress(UnicodeDecodeError):
        if b"\0" not in content:
            return as_text(
                content.decode("utf-8-sig", "surrogateescape" if any_bytes else "strict")
            )
    raise Error(f"{path} {not_a('UTF-8 text', content) or 'is not UTF-8 text'}")


def read_lines(path: StrPath) -> list[tuple[int, str]]:
    """The numbered lines that are not blank, stripped. Like file names, they may be any bytes."""
    lines = map(os.fsdecode, read_bytes(path).removeprefix(codecs.BOM_UTF8).splitlines())
    return [(number, line.strip()) for number, line in enumerate(lines, start=1) if line.strip()]


@contextmanager
def _renaming_onto(target: Path, old: os.stat_result | None) -> Iterator[IO[bytes]]:
    stem = os.fsdecode(os.fsencode(target.name)[:200])
    unfinished = target.with_name(f".{stem}.{secrets.token_hex(4)}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with unfinished.open("w+b") as file:
            if old:
                with suppress(OSError):  # not every user or file system can
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
                    os.fchown(file.fileno(), old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if old and old.st_nlink > 1:
            with target.open("r+b") as linked, unfinished.open("rb") as file:
                # With the room set aside, a full disk leaves the old content.
                os.posix_fallocate(linked.fileno(), 0, max(unfinished.stat().st_size, 1))
                shutil.copyfileobj(file, linked)
                linked.truncate()
        else:
            unfinished.replace(target)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def replacing(path: StrPath) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all. One that exists keeps its mode and links."""
    try:
        old = Path(path).stat() if Path(path).exists() else None
        if old and not os.access(path, os.W_OK):
            raise FileError(f"cannot write {path}: it is read-only")
        if old and not stat.S_ISREG(old.st_mode):  # such as a pipe, or /dev/null
            with Path(path).open("wb") as stream, tempfile.TemporaryFile() as buffered:
                yield buffered
                buffered.seek(0)
                shutil.copyfileobj(buffered, stream)
        else:
            with _renaming_onto(Path(os.path.realpath(path)), old) as file:
                yield file
    except Error:
        raise
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None


def write_all(contents: Mapping[Path, bytes], overwrite: bool = False) -> None:
    """Write files, but none if one would replace other content unasked."""
    for path, content in () if overwrite else contents.items():
        if path.is_file() and read_bytes(path) != content:
            raise Error(f"{path} exists and differs. Choose another name, or add --force")
    for path, content in contents.items():
        with replacing(path) as file:
            file.write(content)


def write_new(path: StrPath, content: bytes, overwrite: bool = False) -> None:
    write_all({Path(path): content}, overwrite)


def folder_for_earlier(beside: Path) -> Path:
    """A new name for a folder to which another run's files can be moved out of the way."""
    return beside.parent / f"before-{datetime.now():%Y%m%d-%H%M%S-%f}"
