"""LMDB and LevelDB databases, read by position in key order."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from caffe._core import Error
from caffe.data.lmdb_file import LmdbFile

Entries = Iterable[tuple[bytes, bytes]]
Put = Callable[[Entries], None]


def _plyvel() -> Any:
    try:
        import plyvel
    except ImportError:
        raise Error(
            'LevelDB needs an extra: run pip install ".[leveldb]" in the qcaffe folder'
        ) from None
    return plyvel


def _open_leveldb(path: Path, create: bool = False) -> Any:
    # Even opening one may rewrite its tables, and some builds of Caffe cannot decompress.
    return _plyvel().DB(str(path), create_if_missing=create, compression=None)


class Database(Protocol):
    count: int

    def key(self, index: int) -> bytes: ...
    def values(self, indices: Sequence[int]) -> list[bytes]: ...


class _LevelDb:
    def __init__(self, path: Path) -> None:
        try:
            self._database = _open_leveldb(path)
            self._keys: list[bytes] = list(self._database.iterator(include_value=False))
        except _plyvel().Error as error:
            raise Error(f"cannot read the LevelDB {path}: {error}") from None
        self.count = len(self._keys)

    def key(self, index: int) -> bytes:
        return self._keys[index]

    def values(self, indices: Sequence[int]) -> list[bytes]:
        return [self._database.get(self._keys[index]) for index in indices]


# A process may have each LevelDB open only once.
_open: "weakref.WeakValueDictionary[Path, _LevelDb]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


def _shared_leveldb(path: Path) -> _LevelDb:
    with _opening:
        return _open.get(path.resolve()) or _open.setdefault(path.resolve(), _LevelDb(path))


def open_database(source: str) -> Database:
    """The folder's files show which kind it is, whatever `backend` says."""
    path = Path(source)
    if not source or not path.exists():
        raise Error(f"source {path.absolute()} does not exist" if source else "source is missing")
    is_lmdb = (path / "data.mdb").is_file()
    if not is_lmdb and not (path / "CURRENT").is_file():
        raise Error(f"source {path} is neither an LMDB nor a LevelDB folder")
    database = LmdbFile(path) if is_lmdb else _shared_leveldb(path)
    if not database.count:
        raise Error(f"{path} has no records")
    return database


@contextmanager
def _creating_lmdb(path: Path) -> Iterator[Put]:
    import lmdb

    def put(entries: Entries) -> None:
        remaining = iter(entries)
        while batch := list(islice(remaining, 256)):
            used = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
            needed = used + 4 * sum(len(value) + 4096 for _, value in batch) + (1 << 20)
            database.set_mapsize(max(needed, database.info()["map_size"]))
            with database.begin(write=True) as transaction:
                transaction.cursor().putmulti(batch)

    try:
        with lmdb.open(str(path), map_size=1 << 20, sync=False) as database:
            yield put
            database.sync(True)
    except lmdb.Error as error:
        raise Error(f"cannot write the LMDB: {error}") from None


@contextmanager
def _creating_leveldb(path: Path) -> Iterator[Put]:
    def put(entries: Entries) -> None:
        for key, value in entries:
            database.put(key, value)

    with _open_leveldb(path, create=True) as database:
        yield put


def require_new(path: Path) -> None:
    if path.exists():
        raise Error(f"{path} already exists")


@contextmanager
def creating_database(path: Path, backend: str = "lmdb") -> Iterator[Put]:
    """Fill a new database, which appears whole or not at all."""
    require_new(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    creating = _creating_lmdb if backend == "lmdb" else _creating_leveldb
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with creating(Path(scratch, "new")) as put:
            yield put
        Path(scratch, "new").rename(path)
