"""Finds the GPUs and a compiler that suits their driver, or says in one line what to install."""

from pathlib import Path
from typing import TYPE_CHECKING

from caffe import _core
from caffe._core import Error

if TYPE_CHECKING:
    from caffe.engine.nvrtc import Compiler

OLDEST_ARCHITECTURE = 75
OLDEST_DRIVER = (12, 0)
OLDEST_NVRTC = (12, 4)


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports, or zeros if there is no driver."""
    number = _core.cuda_driver_version()
    return number // 1000, number % 1000 // 10


def dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))


def describe_driver() -> str:
    try:
        release = Path("/sys/module/nvidia/version").read_text().strip()
    except OSError:
        release = "of unknown release"
    return f"{release} for CUDA {dotted(driver_version())}"


def visible() -> list[_core.GpuProperties]:
    """Empty if there is no driver. Fails if there is one that does not work."""
    driver = driver_version()
    if not any(driver):
        return []
    if driver < OLDEST_DRIVER:
        raise Error(
            f"the NVIDIA driver is for CUDA {dotted(driver)}. Install one for CUDA "
            f"{dotted(OLDEST_DRIVER)} or later (version 525 and up)"
        )
    try:
        return _core.list_gpus()
    except Error as error:
        raise Error(f"the NVIDIA driver does not start ({error}). Check nvidia-smi") from None


def properties(ordinal: int) -> _core.GpuProperties:
    gpus = visible()
    if 0 <= ordinal < len(gpus):
        return gpus[ordinal]
    if not any(driver_version()):
        raise Error("the NVIDIA driver is not installed. Install it, or use the CPU")
    raise Error(f"the GPUs are numbered 0 to {len(gpus) - 1}" if gpus else "no GPU is visible")


def compiler_for(gpu: _core.GpuProperties) -> "Compiler":
    if gpu.architecture < OLDEST_ARCHITECTURE:
        raise Error(f"{gpu.name} is older than compute capability 7.5. Use the CPU")
    driver = driver_version()
    cure = f'Run pip install ".[{"cuda12" if driver < (13, 0) else "cuda"}]" in the qcaffe folder'
    try:
        from caffe.engine import nvrtc

        version = nvrtc.version()
    except Exception:  # each release of the bindings has its own kind for a missing library
        raise Error(f"NVIDIA's run-time compiler, NVRTC, is not installed. {cure}") from None
    if version < OLDEST_NVRTC:
        raise Error(f"NVRTC {dotted(version)} is older than {dotted(OLDEST_NVRTC)}. {cure}")
    if version[0] > driver[0]:
        raise Error(
            f"the driver is for CUDA {dotted(driver)} and cannot run what NVRTC "
            f"{dotted(version)} compiles. {cure}"
        )
    return nvrtc.Compiler(gpu.architecture)
