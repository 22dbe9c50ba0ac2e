"""Reads ahead on a thread."""

import contextlib
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Prefetcher(Generic[Key, Value]):
    def __init__(self, read: Callable[[Key], Value]) -> None:
        self._read = read
        self._thread: threading.Thread | None = None
        self._ready: list[tuple[Key, Value]] = []

    def get(self, key: Key, upcoming: Key | None) -> Value:
        """Return read(key), and start on read(upcoming)."""
        if self._thread:
            self._thread.join()
        ready, self._ready = self._ready, []
        value = ready[0][1] if ready and ready[0][0] == key else self._read(key)
        if upcoming:
            self._thread = threading.Thread(target=self._read_ahead, args=[upcoming])
            self._thread.start()
        return value

    def _read_ahead(self, key: Key) -> None:
        # A read that fails is done again, and reported, if its result is ever needed.
        with contextlib.suppress(Exception):
            self._ready = [(key, self._read(key))]
