"""Which device new nets go on. A net stays where it was created, whichever thread runs it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING

from caffe import _core
from caffe._core import Error
from caffe.engine import gpus
from caffe.engine.launch import launch
from caffe.support.errors import at_place
from caffe.support.logs import log

if TYPE_CHECKING:
    from caffe.engine.selfcheck import Gpu

_MOST_THREADS = 1024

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


def _chosen_threads() -> int | None:
    value = os.environ.get("CAFFE_NUM_THREADS")
    if value and not (value.isdecimal() and 1 <= int(value) <= _MOST_THREADS):
        raise Error(f'CAFFE_NUM_THREADS is "{value}", but it must be 1 to {_MOST_THREADS}')
    return int(value) if value else None


def use_cores(cores: int) -> None:
    """A thread for each, unless CAFFE_NUM_THREADS says otherwise."""
    set_num_threads(_chosen_threads() or min(cores, _MOST_THREADS))


def check_settings() -> None:
    """A mistyped variable is refused even where it would not be used."""
    _chosen_threads()
    _gpu_settings()


def gpu_properties(ordinal: int) -> _core.GpuProperties:
    with at_place(f"cannot use GPU {ordinal}"):
        return gpus.properties(ordinal)


def open_gpu(ordinal: int) -> "Gpu":
    from caffe.engine.selfcheck import Gpu

    properties = gpu_properties(ordinal)
    with at_place(f"cannot use GPU {ordinal}"):
        return Gpu(ordinal, properties, gpus.compiler_for(properties))


@cache
def _gpu_backend(ordinal: int, tf32: bool, checked: bool) -> _core.Backend:
    from caffe.engine.selfcheck import Guard  # which builds nets, and so imports this module

    gpu = open_gpu(ordinal)
    admit = Guard(gpu) if checked else None
    with at_place(f"cannot use GPU {ordinal}"):
        return _core.cuda_backend(ordinal, gpu.properties, tf32, gpu.compiler, admit)


def gpu_backend(ordinal: int) -> _core.Backend:
    with _creating:
        return _gpu_backend(ordinal, *_gpu_settings())


def _gpu_settings() -> tuple[bool, bool]:
    precision, check = (
        setting("CAFFE_PRECISION", "tf32", "fp32"),
        setting("CAFFE_CHECK", "on", "off"),
    )
    return precision == "tf32", check == "on"


def has_gpu(ordinal: int = 0) -> bool:
    """For when nobody asked for one. If there is a GPU that cannot be used, this logs why."""
    settings = _gpu_settings()  # a mistyped one is no reason to take the CPU
    try:
        with _creating:
            return bool(gpus.visible()) and bool(_gpu_backend(ordinal, *settings))
    except Error as error:
        log.warning("Using the CPU: %s", error)
        return False


def backend() -> _core.Backend:
    check_settings()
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
        return list(range(len(gpus.visible())))
    try:
        return [int(part) for part in flag.split(",")]
    except ValueError:
        raise Error(f'--gpu takes a GPU number, such as 0, not "{flag}"') from None


def chosen_gpus(flag: str | None) -> list[int]:
    """Those that a --gpu flag names, or without one the first if it can be used."""
    if flag is None:
        return [0] if has_gpu() else []
    return parse_gpus(flag)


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


with suppress(Error):  # the first net or command reports it
    _ordinal = launch().local_rank
    use_cores(launch().cores)
