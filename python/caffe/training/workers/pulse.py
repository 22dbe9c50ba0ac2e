"""Ends a worker that waits for one which will never answer.

A collective has no useful time limit, since the leader may test or save for any time. Nor does it
always fail: a machine can vanish without closing its connections, and NCCL waits on the GPU.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from caffe._core import Error
from caffe.engine.launch import Launch

_BEATS_IN_SECOND = 2
_BEATS_OF_GRACE = 4  # for the main thread to fail by itself


def silence_limit() -> int:
    """In seconds. The default leaves time to say why, before torchrun kills a worker."""
    value = os.environ.get("CAFFE_WORKER_TIMEOUT") or "20"
    if not value.isdecimal() or int(value) < 1:
        raise Error(f'CAFFE_WORKER_TIMEOUT is "{value}", but it must be a whole number of seconds')
    return int(value)


def exit_at_once() -> NoReturn:
    """PyTorch's own way out would wait for the collectives that are under way."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(1)


class Pulse(threading.Thread):
    """Each worker counts in the store, and watches the next one's count. It goes by beats and not
    by the clock, so a job may be suspended as a whole."""

    def __init__(self, store: Any, own: Launch, limit: int, on_loss: Callable[[], object]) -> None:
        super().__init__(name="caffe pulse", daemon=True)
        self.waits = 0  # above zero while the main thread depends on the others
        self._store, self._on_loss, self._limit = store, on_loss, limit * _BEATS_IN_SECOND
        self._own, self._next = (f"pulse/{rank % own.count}" for rank in (own.rank, own.rank + 1))
        self._heard: int | None = 0
        self._silent_beats, self._has_store = 0, True
        self._ending = threading.Event()
        self.start()

    def _add(self, key: str, amount: int) -> int | None:
        """None once the store has failed. A call to a silent one never returns."""
        answers: list[int] = []

        def ask() -> None:
            with suppress(RuntimeError):
                answers.append(self._store.add(key, amount))

        if self._has_store:
            (asking := threading.Thread(target=ask, daemon=True)).start()
            for _ in range(self._limit):
                asking.join(1 / _BEATS_IN_SECOND)
            self._has_store = bool(answers)
        return answers[0] if answers else None

    def raise_alarm(self) -> None:
        self._add("alarm", 1)

    def is_first_to(self, deed: str) -> bool:
        """Without the store, every worker is."""
        return self._add(deed, 1) in (1, None)

    def end(self) -> None:
        self._ending.set()
        self.join()

    def _is_anyone_lost(self) -> bool:
        self._add(self._own, 1)
        heard = self._add(self._next, 0)
        self._silent_beats = self._silent_beats + 1 if heard == self._heard else 0
        self._heard = heard
        return self._add("alarm", int(self.waits > 0 and self._silent_beats > self._limit)) != 0

    def run(self) -> None:
        is_lost, grace = False, _BEATS_OF_GRACE
        while not self._ending.wait(1 / _BEATS_IN_SECOND):
            is_lost = is_lost or self._is_anyone_lost()
            grace -= is_lost and self.waits > 0
            if grace == 0:
                self._on_loss()
                exit_at_once()
