"""Compiles the plan's CUDA sources with NVRTC, and keeps the results on disk."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from caffe import _core
from caffe._core import Error
from caffe.files import cache_folder, replacing
from caffe.installation import INCLUDE_FOLDER, sources_digest
from caffe.logs import log


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise Error(f"NVRTC failed: {result[0].name}")
    return result[-1]


def _fetch(program: Any, kind: str) -> bytes:
    content = bytes(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
    _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, content))
    return content


class Compiler:
    """Turns sources into images for one architecture, such as 90."""

    def __init__(self, architecture: int, *options: str, ptx: bool = False) -> None:
        try:
            version = nvrtc.nvrtcVersion()[1:]
        except RuntimeError as error:
            raise ImportError(str(error)) from error
        self._kind = "PTX" if ptx else "CUBIN"
        self._options = [
            f"--gpu-architecture={'compute' if ptx else 'sm'}_{architecture}",
            "--std=c++20",
            "--device-as-default-execution-space",
            *options,
        ]
        self._identity = hashlib.sha256(sources_digest() + repr((version, self._options)).encode())
        self._compiling: dict[str, threading.Lock] = {}
        self._folder = cache_folder("CAFFE_KERNEL_DIR", "kernels")

    def __call__(self, sources: Sequence[str]) -> list[bytes]:
        with ThreadPoolExecutor(_core.cpu_threads()) as pool:
            return list(pool.map(self._cached, sources))

    def _cached(self, source: str) -> bytes:
        key = self._identity.copy()
        key.update(source.encode())
        entry = self._folder / key.hexdigest()
        with self._compiling.setdefault(
            entry.name, threading.Lock()
        ):  # runs often want the same one
            return self._load_or_compile(source, entry)

    def _load_or_compile(self, source: str, entry: Path) -> bytes:
        with contextlib.suppress(OSError):
            stored = entry.read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
        image = self.compile(source)
        # A cache that cannot be written costs only time.
        with contextlib.suppress(Error), replacing(entry) as file:
            file.write(hashlib.sha256(image).digest() + image)
        return image

    def compile(self, source: str) -> bytes:
        program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"wave.cu", 0, [], []))
        try:
            options = [os.fsencode(o) for o in (*self._options, f"--include-path={INCLUDE_FOLDER}")]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            messages = _fetch(program, "ProgramLog").decode().strip("\0\n")
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                raise Error(f"a GPU kernel did not compile:\n{messages}")
            self.report(messages)
            return _fetch(program, self._kind)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def report(self, messages: str) -> None:
        """Receives the warnings about a kernel that compiled."""
        if messages:
            log.warning(messages)
