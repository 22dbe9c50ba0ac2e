"""Compiles the plan's CUDA sources with NVRTC. Importing this needs the cuda-bindings package."""

import hashlib
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import nvrtc

from caffe import _core
from caffe._core import Error
from caffe.engine.kernel_cache import KernelCache
from caffe.support.installation import INCLUDE_FOLDER, sources_digest
from caffe.support.logs import log

# Runs on several threads often want the same kernel.
_compiling: "weakref.WeakValueDictionary[str, threading.Lock]" = weakref.WeakValueDictionary()
_finding = threading.Lock()


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise Error(f"NVRTC failed: {result[0].name}")
    return result[-1]


def _fetch(program: Any, kind: str) -> bytes:
    content = bytes(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
    _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, content))
    return content


def version() -> tuple[int, int]:
    """Loads the library, so it fails if that is missing."""
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


class Compiler:
    """Turns sources into images for one architecture, such as 90.

    A GPU that NVRTC does not know gets PTX for the newest before it, which its driver finishes.
    """

    def __init__(self, architecture: int, *options: str, ptx: bool = False) -> None:
        known = max(a for a in _checked(nvrtc.nvrtcGetSupportedArchs()) if a <= architecture)
        ptx |= known != architecture
        self._kind = "PTX" if ptx else "CUBIN"
        self._options = [
            f"--gpu-architecture={'compute' if ptx else 'sm'}_{known}",
            "--std=c++20",
            "--device-as-default-execution-space",
            "--minimal",
            *options,
        ]
        self.version = version()
        self.identity = sources_digest() + repr((self.version, self._options)).encode()
        self._cache = KernelCache()

    def __call__(self, sources: Sequence[str]) -> list[bytes]:
        with ThreadPoolExecutor(_core.cpu_threads()) as pool:
            return list(pool.map(self._cached, sources))

    def _cached(self, source: str) -> bytes:
        key = hashlib.sha256(self.identity + source.encode()).hexdigest()
        with _finding:
            turn = _compiling.setdefault(key, threading.Lock())
        with turn:
            if (image := self._cache.get(key)) is None:
                self._cache.put(key, image := self.compile(source))
            return image

    def compile(self, source: str) -> bytes:
        program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"stage.cu", 0, [], []))
        try:
            options = [os.fsencode(o) for o in (*self._options, f"--include-path={INCLUDE_FOLDER}")]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            messages = _fetch(program, "ProgramLog").decode().strip("\0\n")
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise Error(f"a GPU kernel did not compile:\n{messages}")
            self.report(source, messages)
            return _fetch(program, self._kind)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def report(self, source: str, messages: str) -> None:
        """Receives the warnings about a kernel that compiled."""
        if messages:
            log.warning(messages)
