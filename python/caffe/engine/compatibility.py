"""The small names of pycaffe, and those of the features that qcaffe does not have."""

import logging
import time
from typing import NoReturn

from caffe._core import Error
from caffe.engine.launch import launch
from caffe.support.logs import log as _logger
from caffe.support.logs import terminal

_USE_TORCHRUN = (
    "Run caffe train --gpu 0,1, or start your script with torchrun --nproc-per-node 2: its solvers "
    "then train together by themselves"
)


class Timer:
    """Runs return when the device has finished, so a wall clock is enough."""

    def __init__(self) -> None:
        self._started, self._elapsed = 0.0, 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._elapsed = time.perf_counter() - self._started

    @property
    def ms(self) -> float:
        return 1000 * self._elapsed


def init_log(level: int = 0, stderr: bool = True) -> None:
    """Log from glog's level on: 0 for information, 1 for warnings, 2 for errors."""
    terminal.setLevel(logging.INFO + 10 * level if stderr else logging.CRITICAL)


def log(message: str) -> None:
    _logger.info("%s", message, stacklevel=2)


def has_nccl() -> bool:
    """Whether caffe.NCCL can be used. Workers find each other without it."""
    return False


def solver_count() -> int:
    """How many workers torchrun has started."""
    return launch().count


def solver_rank() -> int:
    """This worker's number, from 0."""
    return launch().rank


def set_solver_count(count: int) -> None:
    if count != solver_count():
        raise Error(f"the solver count is {solver_count()}, not {count}. {_USE_TORCHRUN}")


def set_solver_rank(rank: int) -> None:
    if rank != solver_rank():
        raise Error(f"the solver rank is {solver_rank()}, not {rank}. {_USE_TORCHRUN}")


def set_multiprocess(enabled: bool) -> None:
    """Has no effect: each worker is a process."""


class NCCL:
    """Says what to do instead."""

    def __init__(self, *_: object) -> None:
        self.new_uid()

    @staticmethod
    def new_uid() -> NoReturn:
        raise Error(f"leave out caffe.NCCL and the processes around it. {_USE_TORCHRUN}")


def Detector(*_: object, **__: object) -> NoReturn:
    raise Error("Detector and the WindowData layer are not supported: crop the windows yourself")
