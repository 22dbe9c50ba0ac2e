"""Reads an LMDB's records by position, from the pages of its file.

The lmdb module cannot serve here. It refuses a database that the user's script has open, a damaged
page kills the process, and a position costs it a walk over all keys.
"""

import os
import struct
import threading
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffe._core import Error

_MAGIC = 0xBEEFC0DE
_HEADER_BYTES = {1: 16, 3: 24}  # of a page, by the format's version: that of LMDB 0.9, and of 1.0
_BRANCH, _LEAF = 1, 2  # pages
_ON_OWN_PAGES = 1  # a node's value
_MOST_DEPTH = 32
_ATTEMPTS = 10

_META = struct.Struct("<II16xI44x4xHH24xQQQQ")
_PAGE = {1: struct.Struct("<Q2xHH"), 3: struct.Struct("<Q10xHH")}  # number, flags, end of offsets
_NODE = struct.Struct("<IHH")  # of a leaf: the value's size, flags and the key's size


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
        self._tree = tree
        self._places = array("q")  # each record's key offset and size, and value offset and size
        self._pending = [(tree.root, 1)]  # pages and their depths, the next one last

    def _page(self, number: int, kind: int) -> tuple[bytes, list[int]]:
        """And where its nodes start."""
        tree, header = self._tree, _HEADER_BYTES[self._tree.version]
        if not 2 <= number < tree.pages:
            raise self._damaged()
        page = os.pread(self._file, tree.page_bytes, number * tree.page_bytes)
        base = header if tree.version > 1 else 0
        own_number, flags, end = _PAGE[tree.version].unpack_from(page)
        count = (end + base - header) // 2
        if own_number != number or flags & 0x6F != kind or count < 1:
            raise self._damaged()
        return page, [base + offset for offset in struct.unpack_from(f"<{count}H", page, header)]

    def _index_page(self, number: int, depth: int) -> None:
        tree, start = self._tree, number * self._tree.page_bytes
        page, nodes = self._page(number, _BRANCH if depth < tree.depth else _LEAF)
        if depth < tree.depth:
            children = (int.from_bytes(page[node : node + 6], "little") for node in reversed(nodes))
            self._pending[-1:] = [(child, depth + 1) for child in children]
            return
        places, pads_keys = list[int](), tree.version > 1
        for node in nodes:
            size, flags, key_size = _NODE.unpack_from(page, node)
            value, end = node + 8 + key_size + (key_size & pads_keys), tree.page_bytes
            if flags & _ON_OWN_PAGES:
                first = int.from_bytes(page[value : value + 8], "little")
                value = first * tree.page_bytes + _HEADER_BYTES[tree.version] - start
                end = tree.pages * tree.page_bytes - start
            if value + size > end:
                raise self._damaged()
            places += start + node + 8, key_size, start + value, size
        self._places.extend(places)
        self._pending.pop()

    def _locate(self, indices: Sequence[int], column: int) -> tuple[_Tree, NDArray[np.int64]]:
        needed, whole = 4 * (max(indices, default=-1) + 1), 4 * self._tree.count
        try:
            while len(self._places) < needed:
                self._index_page(*self._pending[-1])
        except (struct.error, IndexError, OverflowError):
            raise self._damaged() from None
        if len(self._places) + bool(self._pending) > whole > 0:
            raise self._damaged()
        table = np.frombuffer(self._places, np.int64).reshape(-1, 4)
        return self._tree, table[list(indices), column : column + 2]

    def _fetch(self, places: NDArray[np.int64]) -> list[bytes]:
        starts, sizes = places.T
        first, end = int(starts.min(initial=1 << 62)), int((starts + sizes).max(initial=0))
        if not 0 < end - first <= 2 * sizes.sum() <= 4096 * 2 * len(sizes):
            return list(map(os.pread, repeat(self._file), sizes.tolist(), starts.tolist()))
        run = os.pread(self._file, end - first, first)  # of small neighbours
        return [
            run[at : at + size]
            for at, size in zip((starts - first).tolist(), sizes.tolist(), strict=True)
        ]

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
            found = self._fetch(places)
            if self._is_intact(tree):
                return found
        raise Error(f"the LMDB {self._path} is being rewritten too fast to be read")

    def key(self, index: int) -> bytes:
        return self._read([index], 0)[0]

    def values(self, indices: Sequence[int]) -> list[bytes]:
        return self._read(indices, 2)
