"""Keeps a second process from training under a snapshot_prefix that is in use."""

import errno
import fcntl
import os
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from caffe._core import Error


class PrefixLock:
    """Held until it is dropped or its process ends, however that happens."""

    def __init__(self, file: Path, prefix: str) -> None:
        while True:
            descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Any other error is that of a file system without locks.
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    os.close(descriptor)
                    raise Error(
                        f'another process is training with the snapshot_prefix "{prefix}". Give '
                        "each run its own"
                    ) from None
            with suppress(FileNotFoundError):  # the last holder may just have removed the file
                if os.path.samestat(os.fstat(descriptor), file.stat()):
                    break
            os.close(descriptor)
        weakref.finalize(self, _release, file, descriptor, os.getpid())


def _release(file: Path, descriptor: int, holder: int) -> None:
    if os.getpid() == holder:
        with suppress(OSError):
            file.unlink()
    os.close(descriptor)


# A process's solvers share a lock, since a notebook's last solver outlives the start of its next.
_held: "weakref.WeakValueDictionary[tuple[Path, int], PrefixLock]" = weakref.WeakValueDictionary()
_taking = threading.Lock()


def lock_prefix(prefix: str) -> PrefixLock:
    named = Path(f"{prefix}_")
    file = named.parent.resolve() / f".{named.name}lock"
    with _taking:
        return _held.get(key := (file, os.getpid())) or _held.setdefault(
            key, PrefixLock(file, prefix)
        )
