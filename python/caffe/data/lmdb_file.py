"""Reads an LMDB's records by position, from the pages of its file.

The lmdb module cannot serve here. It refuses a database that the user's script has open, a damaged
page kills the process, and a position costs it a walk over all keys.
"""

import os
import struct
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caffe._core import Error

_MAGIC = 0xBEEFC0DE
_HEADER_BYTES = {1: 16, 3: 24}  # of a page, by the format's version: that of LMDB 0.9, and of 1.0
_BRANCH, _LEAF = 1, 2  # pages
_ON_OWN_PAGES = 1  # a node's value
_MOST_DEPTH = 32
_ATTEMPTS = 10

_META = struct.Struct("<II16xI44x4xHH24xQQQQ")
_NODE = struct.Struct("<IHH")  # a value's size or a child's page, flags, and the key's size


@dataclass(frozen=True)
class _Tree:
    """One committed state."""

    transaction: int
    version: int
    page_bytes: int
    depth: int
    count: int
    root: int
    pages: int


class LmdbFile:
    """Leaves are indexed only as far as records are asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = os.open(path / "data.mdb", os.O_RDONLY)
        except OSError as error:
            raise Error(f"cannot read the LMDB {path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._file)
        self._indexing = threading.Lock()
        self._start(self._newest_tree())
        self.count = self._tree.count

    def _damaged(self) -> Error:
        return Error(f"the LMDB {self._path} is damaged")

    def _tree_at(self, offset: int) -> _Tree:
        page = os.pread(self._file, 256, offset).ljust(256)
        for known, header in _HEADER_BYTES.items():
            magic, version, size, flags, depth, count, root, last, transaction = _META.unpack_from(
                page, header
            )
            if (magic, version) == (_MAGIC, known) and 256 <= size <= 1 << 16 and not flags & 4:
                return _Tree(transaction, version, size, depth, count, root, last + 1)
        raise Error(f"the LMDB {self._path} is damaged, or of an unknown version")

    def _newest_tree(self) -> _Tree:
        first = self._tree_at(0)
        return max(first, self._tree_at(first.page_bytes), key=lambda tree: tree.transaction)

    def _start(self, tree: _Tree) -> None:
        size = os.fstat(self._file).st_size
        if size < tree.pages * tree.page_bytes:
            raise Error(f"the LMDB {self._path} is cut short")
        if tree.depth > _MOST_DEPTH or tree.count > size // 8:
            raise self._damaged()
        self._tree, self._indexed = tree, 0
        self._places = np.empty((tree.count, 4), np.int64)  # the key's and value's offset and size
        self._pending = [(tree.root, 1)]  # pages and their depths, the next one last

    def _nodes(self, number: int, kind: int) -> Iterator[tuple[bytes, int, int, int, int]]:
        """The page, and each node's key offset, number, flags and key size."""
        tree, header = self._tree, _HEADER_BYTES[self._tree.version]
        if not 2 <= number < tree.pages:
            raise self._damaged()
        page = os.pread(self._file, tree.page_bytes, number * tree.page_bytes)
        base = header if tree.version > 1 else 0
        flags, end = struct.unpack_from("<HH", page, header - 6)
        count = (end + base - header) // 2
        if int.from_bytes(page[:8], "little") != number or flags & 0x6F != kind or count < 1:
            raise self._damaged()
        for offset in struct.unpack_from(f"<{count}H", page, header):
            low, high, key_size = _NODE.unpack_from(page, base + offset)
            yield page, base + offset + _NODE.size, low, high, key_size

    def _index_page(self, number: int, depth: int) -> None:
        tree, start = self._tree, number * self._tree.page_bytes
        if depth < tree.depth:
            children = [low | high << 32 for _, _, low, high, _ in self._nodes(number, _BRANCH)]
            self._pending[-1:] = [(child, depth + 1) for child in reversed(children)]
            return
        places = []
        for page, key, size, flags, key_size in self._nodes(number, _LEAF):
            value, end = key + key_size + (key_size & (tree.version > 1)), tree.page_bytes
            if flags & _ON_OWN_PAGES:
                first = int.from_bytes(page[value : value + 8], "little")
                value = first * tree.page_bytes + _HEADER_BYTES[tree.version] - start
                end = tree.pages * tree.page_bytes - start
            if value + size > end:
                raise self._damaged()
            places.append((start + key, key_size, start + value, size))
        self._places[self._indexed : self._indexed + len(places)] = places
        self._indexed += len(places)
        self._pending.pop()
        if self._indexed == tree.count and self._pending:
            raise self._damaged()

    def _locate(self, indices: Sequence[int], column: int) -> tuple[_Tree, list[list[int]]]:
        last = max(indices, default=-1)
        try:
            while self._indexed <= last:
                self._index_page(*self._pending[-1])
        except (struct.error, IndexError, ValueError):
            raise self._damaged() from None
        return self._tree, self._places[list(indices), column : column + 2].tolist()

    def _is_intact(self, tree: _Tree) -> bool:
        """A writer may reuse a tree's pages once it has committed twice more."""
        return self._newest_tree().transaction < tree.transaction + 2

    def _read(self, indices: Sequence[int], column: int) -> list[bytes]:
        for _ in range(_ATTEMPTS):
            with self._indexing:
                if not self._is_intact(self._tree):
                    self._start(self._newest_tree())
                if self._tree.count < self.count:
                    raise Error(f"records have been removed from {self._path} while it was read")
                try:
                    tree, places = self._locate(indices, column)
                except Error:
                    if self._is_intact(self._tree):
                        raise
                    continue
            found = [os.pread(self._file, size, offset) for offset, size in places]
            if self._is_intact(tree):
                return found
        raise Error(f"the LMDB {self._path} is being rewritten too fast to be read")

    def key(self, index: int) -> bytes:
        return self._read([index], 0)[0]

    def values(self, indices: Sequence[int]) -> list[bytes]:
        return self._read(indices, 2)
