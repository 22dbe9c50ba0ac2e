"""Which device new nets go on. A net stays where it was created, whichever thread runs it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from caffe import _core
from caffe._core import Error

OLDEST_ARCHITECTURE = 75

_use_gpu = False
_ordinal = 0
_override: ContextVar[_core.Backend | None] = ContextVar("backend", default=None)
_creating = threading.Lock()


def setting(name: str, *choices: str) -> str:
    """An environment variable with a few allowed values, of which the first is the default."""
    value = os.environ.get(name, "").lower() or choices[0]
    if value not in choices:
        raise Error(f'{name} is "{value}", but it must be {" or ".join(choices)}')
    return value


def set_num_threads(threads: int) -> None:
    """Set how many CPU threads the nets that are created from now on use."""
    _core.set_cpu_threads(threads)


def _default_threads() -> int:
    value = os.environ.get("CAFFE_NUM_THREADS")
    if not value:
        return (
            len(os.sched_getaffinity(0))
            if hasattr(os, "sched_getaffinity")
            else os.cpu_count() or 1
        )
    if not value.isdecimal():
        raise Error(f'CAFFE_NUM_THREADS is "{value}", but it must be a number of threads')
    return int(value)


def gpu_properties(ordinal: int) -> _core.GpuProperties:
    try:
        gpus = _core.list_gpus()
    except Error as error:
        raise Error(
            f"cannot use GPU {ordinal}: {error}. Install a driver, or use the CPU"
        ) from None
    if not 0 <= ordinal < len(gpus):
        found = f"the GPUs are numbered 0 to {len(gpus) - 1}" if gpus else "no GPU is visible"
        raise Error(f"cannot use GPU {ordinal}: {found}")
    return gpus[ordinal]


def has_gpu() -> bool:
    try:
        return bool(_core.list_gpus())
    except Error:
        return False


@cache
def _gpu_backend(ordinal: int, tf32: bool) -> _core.Backend:
    gpu = gpu_properties(ordinal)
    if gpu.architecture < OLDEST_ARCHITECTURE:
        raise Error(f"cannot use GPU {ordinal}: {gpu.name} is older than compute capability 7.5")
    try:
        from caffe.nvrtc import Compiler
    except ImportError:
        raise Error(
            f"cannot use GPU {ordinal}: NVIDIA's run-time compiler is not installed. Run "
            'pip install ".[cuda]" in the qcaffe folder'
        ) from None
    return _core.cuda_backend(ordinal, gpu, tf32, Compiler(gpu.architecture))


def gpu_backend(ordinal: int) -> _core.Backend:
    with _creating:
        return _gpu_backend(ordinal, setting("CAFFE_PRECISION", "tf32", "fp32") == "tf32")


def backend() -> _core.Backend:
    return _override.get() or (gpu_backend(_ordinal) if _use_gpu else _core.cpu_backend())


@contextmanager
def using(chosen: _core.Backend) -> Iterator[None]:
    """Put the nets that this thread creates on a backend, whatever the mode."""
    token = _override.set(chosen)
    try:
        yield
    finally:
        _override.reset(token)


def parse_gpus(flag: str) -> list[int]:
    """The GPUs in "all", or in a list such as "0,2"."""
    if flag == "all":
        gpu_properties(0)
        return list(range(len(_core.list_gpus())))
    try:
        return [int(part) for part in flag.split(",")]
    except ValueError:
        raise Error(f'--gpu takes a GPU number, such as 0, not "{flag}"') from None


def _select(use_gpu: bool, ordinal: int) -> None:
    global _use_gpu, _ordinal
    previous = _use_gpu, _ordinal
    _use_gpu, _ordinal = use_gpu, ordinal
    try:
        backend()
    except Error:
        _use_gpu, _ordinal = previous
        raise


def set_mode_cpu() -> None:
    _select(False, _ordinal)


def set_mode_gpu() -> None:
    _select(True, _ordinal)


def set_device(device_id: int) -> None:
    """Choose the GPU that GPU mode uses."""
    gpu_properties(device_id)
    _select(_use_gpu, device_id)


set_num_threads(_default_threads())
