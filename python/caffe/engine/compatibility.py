"""The small names of pycaffe, and those of the features that qcaffe does not have."""

import logging
import time
from typing import NoReturn

from caffe._core import Error
from caffe.support.logs import log as _logger
from caffe.support.logs import terminal

ONE_GPU = "training on several GPUs at once is not supported"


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
    return False


def solver_count() -> int:
    return 1


def solver_rank() -> int:
    return 0


def set_solver_count(count: int) -> None:
    if count != 1:
        raise Error(ONE_GPU)


def set_solver_rank(rank: int) -> None:
    if rank != 0:
        raise Error(ONE_GPU)


def set_multiprocess(enabled: bool) -> None:
    """Has no effect with one solver."""


def NCCL(*_: object) -> NoReturn:
    raise Error(ONE_GPU)


def Detector(*_: object, **__: object) -> NoReturn:
    raise Error("Detector and the WindowData layer are not supported: crop the windows yourself")
