"""Several workers, which agree on things and share their errors through torch.distributed."""

import atexit
import logging
import os
import signal
import socket
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from caffe import _core
from caffe._core import Blob, DivergedError, Error
from caffe.engine import device
from caffe.engine.launch import Launch
from caffe.support.cores import usable_cores
from caffe.support.logs import terminal
from caffe.training.workers.alone import T, Workers
from caffe.training.workers.errors import is_shared, shared
from caffe.training.workers.meeting import open_stores
from caffe.training.workers.pulse import Pulse, exit_at_once, silence_limit

_FOREVER = timedelta(days=7)  # the pulse finds a worker that has gone
_MOST_NUMBERS = 4
_FAILURE = "fail"
_LOST = "a worker has died or cannot be reached, so training stops. Resume from the last snapshot"


def _summary(error: BaseException) -> tuple[type[BaseException], str]:
    kind = next((k for k in (KeyboardInterrupt, DivergedError) if isinstance(error, k)), Error)
    is_ours = isinstance(error, Error | OSError)
    return kind, str(error) if is_ours else f"{type(error).__name__}: {error}"


def _calm_gloo() -> None:
    """Gloo's socket thread spins while another thread has the connection. If it takes that thread's
    core on waking, a whole time slice is lost, which makes a round five times as slow."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if name.read_bytes().startswith(b"gloo_tcp_loop"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


class Group(Workers):
    """Every exchange starts with a round of numbers, and all rounds have one size. So a worker that
    has failed can join whichever round the others reach next, and tell them."""

    def __init__(self, own: Launch) -> None:
        self.rank, self.count = own.rank, own.count
        self.is_leader, self.is_first_on_machine = own.rank == 0, own.local_rank == 0
        self._machine = own.rank - own.local_rank
        self._has_reported = self._is_interrupted = False
        self._groups: dict[str, Any] = {}
        limit = silence_limit()
        store, spare = open_stores(own)
        self._pulse = Pulse(spare, own, limit, self._lose)
        atexit.register(self._leave)
        if not self.is_leader:
            terminal.addFilter(lambda record: record.levelno >= logging.ERROR)
        with self.waiting():
            if not dist.is_initialized():  # a script may use it too
                dist.init_process_group(
                    "gloo", store=store, rank=own.rank, world_size=own.count, timeout=_FOREVER
                )
            self._rounds = dist.new_group(backend="gloo", timeout=_FOREVER)
        _calm_gloo()
        if (cores := self._cores()) != own.cores == _core.cpu_threads():
            device.use_cores(cores)

    def _cores(self) -> int:
        """Workers may be pinned to cores of their own, or come from several launchers."""
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        host, usable = socket.gethostname(), usable_cores()
        has_quota = usable < len(own)
        everyone = self.gather("count cores", (host, own))
        sharers = sum(name == host and bool(has_quota or own & cores) for name, cores in everyone)
        return max(usable // sharers, 1)

    def _leave(self) -> None:
        if self.is_broken:
            exit_at_once()
        self._pulse.end()
        if dist.is_initialized():
            dist.destroy_process_group()

    def for_sums(self, backend: str) -> Any:
        """A process group apart from that of the rounds."""
        if backend not in self._groups:
            self.numbers("connect")
            with self.waiting():
                self._groups[backend] = dist.new_group(backend=backend, timeout=_FOREVER)
            _calm_gloo()
        return self._groups[backend]

    @contextmanager
    def watched(self) -> Iterator[None]:
        """The block may hang if a worker has gone."""
        self._pulse.waits += 1
        try:
            yield
        finally:
            self._pulse.waits -= 1

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a collective."""
        if self.is_broken:
            raise Error(_LOST)
        try:
            with self.watched():
                yield
        except RuntimeError as error:
            raise self._lose() from error

    def _lose(self) -> Error:
        """Says so at once, and once on each machine, since torchrun is about to end this worker."""
        self.abandon()
        if not self._has_reported and self._pulse.is_first_to(f"report/{self._machine}"):
            super().report(Error(_LOST))
        self._has_reported = True
        return Error(_LOST)

    def abandon(self) -> None:
        """For a failure that the others cannot be told of, because they wait for gradients."""
        self.is_broken = True
        self._pulse.raise_alarm()

    def report(self, error: BaseException) -> None:
        is_known = is_shared(error) and not self.is_broken
        if not self._has_reported and (self.is_first_on_machine or not is_known):
            super().report(error)
        self._has_reported = True
        if is_known:  # torchrun ends the rest when the first worker exits
            with suppress(Error):
                self.numbers("end")

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            with self._putting_off_interrupt():
                yield
                self.numbers("finish")
        except (Exception, KeyboardInterrupt) as error:
            if self.is_broken or is_shared(error):
                raise
            self._round(_FAILURE)
            if (first := self._first_failure(error)) is error:
                raise
            raise first from None

    @contextmanager
    def _putting_off_interrupt(self) -> Iterator[None]:
        """Until the next round."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, lambda *_: setattr(self, "_is_interrupted", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _first_failure(self, own: BaseException | None) -> BaseException:
        self._is_interrupted = False
        failures = self._objects(None if own is None else _summary(own))
        rank, kind, message = next((n, *failure) for n, failure in enumerate(failures) if failure)
        is_common = failures.count(failures[rank]) == self.count
        if own and (is_common or (rank == self.rank and not isinstance(own, Error | OSError))):
            return shared(own)
        return shared(kind(f"worker {rank}: {message}"))

    def _round(self, topic: str, *values: float) -> NDArray[np.float64]:
        own, table = np.zeros(1 + _MOST_NUMBERS), np.zeros((self.count, 1 + _MOST_NUMBERS))
        own[: 1 + len(values)] = zlib.crc32(topic.encode()), *values
        with self.waiting():
            dist.all_gather(list(torch.from_numpy(table)), torch.from_numpy(own), self._rounds)
        return table

    def _objects(self, value: T) -> list[T]:
        values = [value] * self.count
        with self.waiting():
            dist.all_gather_object(values, value, group=self._rounds)
        return values

    def numbers(self, topic: str, *values: float) -> NDArray[np.float64]:
        """A row for each of the values, with a column for each worker."""
        if self._is_interrupted:
            self._is_interrupted = False
            raise KeyboardInterrupt
        topics, *rows = self._round(topic, *values).T
        if zlib.crc32(_FAILURE.encode()) in topics:
            raise self._first_failure(None)
        if others := np.flatnonzero(topics != topics[0]).tolist():
            words = self._objects(topic)
            raise shared(
                Error(
                    f"worker 0 is about to {words[0]}, and worker {others[0]} to "
                    f"{words[others[0]]}. All workers must make the same calls to the solver"
                )
            )
        return np.array(rows[: len(values)])

    def any(self, topic: str, flag: bool) -> bool:
        return bool(self.numbers(topic, flag).any())

    def mean(self, topic: str, value: float) -> float:
        return float(self.numbers(topic, value).mean())

    def gather(self, topic: str, value: T) -> list[T]:
        self.numbers(topic)
        return self._objects(value)

    def broadcast(self, topic: str, value: T, source: int = 0) -> T:
        self.numbers(topic)
        held = [value]
        with self.waiting():
            dist.broadcast_object_list(held, source, group=self._rounds)
        return held[0]

    def broadcast_blobs(self, topic: str, blobs: Iterable[Blob], source: int = 0) -> None:
        self.numbers(topic)
        for blob in blobs:
            values = np.array(blob.read())
            with self.waiting():
                dist.broadcast(torch.from_numpy(values), source, group=self._rounds)
            if self.rank != source:
                blob.data[...] = values
