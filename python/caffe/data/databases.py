"""LMDB and LevelDB databases, read by position in key order."""

import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from caffe._core import Error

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


class Database:
    keys: list[bytes]

    def __init__(self, path: Path) -> None:
        self.path = path

    def values(self, indices: Iterable[int]) -> list[bytes]:
        raise NotImplementedError

    def describe(self, index: int) -> str:
        return f'{self.path}, record "{self.keys[index].decode(errors="replace")}"'


class _Lmdb(Database):
    def __init__(self, path: Path) -> None:
        import lmdb

        super().__init__(path)
        try:
            self._environment = environment = lmdb.open(str(path), readonly=True, lock=False)
            # Reading past the end of a mapped file would kill the process.
            needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
            if (path / "data.mdb").stat().st_size < needed:
                raise Error(f"the LMDB {path} is cut short")
            check = [
                sys.executable,
                "-P",
                str(Path(__file__).with_name("lmdb_check.py")),
                str(path),
            ]
            if subprocess.run([*check, *sys.path], capture_output=True).returncode:
                raise Error(f"the LMDB {path} is damaged")
            with environment.begin() as transaction:
                self.keys = list(transaction.cursor().iternext(values=False))
        except lmdb.Error as error:
            raise Error(f"cannot read the LMDB {path}: {error}") from None

    def values(self, indices: Iterable[int]) -> list[bytes]:
        with self._environment.begin() as transaction:
            return [transaction.get(self.keys[index], b"") for index in indices]


class _LevelDb(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self._database = _open_leveldb(path)
            self.keys = list(self._database.iterator(include_value=False))
        except _plyvel().Error as error:
            raise Error(f"cannot read the LevelDB {path}: {error}") from None

    def values(self, indices: Iterable[int]) -> list[bytes]:
        return [self._database.get(self.keys[index]) for index in indices]


# A process may have each database open only once.
_open: "weakref.WeakValueDictionary[Path, Database]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


def open_database(source: str) -> Database:
    """The folder's files show which kind it is, whatever `backend` says."""
    path = Path(source)
    if not source or not path.exists():
        raise Error(f"source {path.absolute()} does not exist" if source else "source is missing")
    is_lmdb = (path / "data.mdb").is_file()
    if not is_lmdb and not (path / "CURRENT").is_file():
        raise Error(f"source {path} is neither an LMDB nor a LevelDB folder")
    with _opening:
        database = _open.get(path.resolve()) or (_Lmdb if is_lmdb else _LevelDb)(path)
        _open[path.resolve()] = database
    if not database.keys:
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
