"""Layers that users write in C++."""

import contextlib
import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from caffe import _core
from caffe._core import Error
from caffe.engine import kernel_cache
from caffe.support.files import StrPath, read_bytes, write_new
from caffe.support.installation import INCLUDE_FOLDER, LIBRARY, sources_digest

_FLAGS = "-std=c++20 -O3 -shared -fPIC -ffp-contract=fast -fno-math-errno -Wno-psabi"

_loaded: dict[Path, list[str]] = {}


def _digest_of(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).digest()


def _build(path: StrPath) -> Path:
    content = read_bytes(path)
    digest = hashlib.sha256(sources_digest() + content + os.fsencode(LIBRARY)).hexdigest()
    # GPU kernels include this copy, so a change to the file changes their cache keys too.
    source = (kernel_cache.folder() / digest / "plugin.cpp").absolute()
    library = source.with_suffix(".so")
    checksum = source.with_suffix(".sha256")
    with contextlib.suppress(OSError):
        if source.read_bytes() == content and checksum.read_bytes() == _digest_of(library):
            return library
    write_new(source, content, overwrite=True)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        output = Path(scratch, library.name)
        command = [*compiler, *_FLAGS.split(), "-I", INCLUDE_FOLDER, source, LIBRARY, "-o", output]
        try:
            result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        except FileNotFoundError:
            raise Error(
                f"building {path} needs a C++ compiler, but there is no {compiler[0]}"
            ) from None
        if result.returncode:
            raise Error(f"{path} did not compile:\n{result.stderr.replace(str(source), str(path))}")
        write_new(checksum, _digest_of(output), overwrite=True)
        output.replace(library)
    return library


def load_plugin(path: StrPath) -> list[str]:
    """Compile a C++ file, unless that is cached, and return the layer types that it registers."""
    library = _build(path)
    if library not in _loaded:
        before = set(_core.layer_types())
        try:
            ctypes.CDLL(str(library))
        except OSError as error:
            raise Error(f"cannot load {path}: {error}") from None
        _loaded[library] = sorted(set(_core.layer_types()) - before)
    if not _loaded[library]:
        raise Error(f"{path} registers no layer type that is not already taken")
    return _loaded[library]
