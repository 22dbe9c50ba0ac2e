"""Compiled GPU kernels on disk. Past a limit, those that were used longest ago are deleted."""

import contextlib
import hashlib
import os
import re
import tempfile
from functools import cache
from pathlib import Path

from caffe._core import Error
from caffe.support.files import cache_folder, replacing

MOST_BYTES = 1 << 30

_ENTRY_NAME = re.compile("[0-9a-f]{64}")


def folder() -> Path:
    return cache_folder("CAFFE_KERNEL_DIR", "kernels")


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="qcaffe-")


def folder_for(entry: str) -> Path:
    """For code that has to be in files. Without a cache, they last as long as the process."""
    with contextlib.suppress(OSError):
        (path := folder().absolute() / entry).mkdir(parents=True, exist_ok=True)
        if os.access(path, os.W_OK):
            return path
    return Path(_temporary_folder().name, entry)


class KernelCache:
    """Entries are named by a SHA-256. One that cannot be read or written costs only time."""

    def __init__(self) -> None:
        self._folder = folder()
        self._unswept = MOST_BYTES

    def get(self, key: str) -> bytes | None:
        try:
            stored = (self._folder / key).read_bytes()
        except OSError:
            return None
        if stored[:32] != hashlib.sha256(stored[32:]).digest():
            return None
        with contextlib.suppress(OSError):
            os.utime(self._folder / key)
        return stored[32:]

    def put(self, key: str, content: bytes) -> None:
        with contextlib.suppress(Error), replacing(self._folder / key) as file:
            file.write(hashlib.sha256(content).digest() + content)
        self._unswept += len(content)
        if self._unswept > MOST_BYTES // 16:
            self._unswept = 0
            self._sweep()

    def _sweep(self) -> None:
        entries = []
        for path in self._folder.glob("*"):
            with contextlib.suppress(OSError):  # another process may be sweeping too
                if _ENTRY_NAME.fullmatch(path.name) and path.is_file():
                    entries.append((path.stat(), path))
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += status.st_size
            if total > MOST_BYTES - MOST_BYTES // 16:
                with contextlib.suppress(OSError):
                    path.unlink()
