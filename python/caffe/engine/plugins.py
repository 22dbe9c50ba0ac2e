"""Layers that users write in C++."""

import contextlib
import ctypes
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from itertools import islice
from pathlib import Path

from caffe import _core
from caffe._core import Error
from caffe.engine import kernel_cache
from caffe.support.files import StrPath, read_bytes, write_all, write_new
from caffe.support.installation import INCLUDE_FOLDER, LIBRARY, sources_digest

_FLAGS = "-std=c++20 -O3 -shared -fPIC -ffp-contract=fast -fno-math-errno -Wno-psabi"
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">\n]+)', re.MULTILINE)

_loaded: dict[Path, list[str]] = {}


def _digest_of(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).digest()


def _own_files(path: Path, folders: list[Path]) -> dict[Path, bytes]:
    """A source, and the headers that it reaches beside it or in the folders."""
    found, pending = {}, [path]
    while pending:
        if (file := pending.pop()) in found:
            continue
        found[file] = read_bytes(file)
        for name in map(os.fsdecode, _INCLUDE.findall(found[file])):
            candidates = (Path(os.path.normpath(f / name)) for f in (file.parent, *folders))
            pending += islice(filter(Path.is_file, candidates), 1)
    return found


def _build(path: StrPath) -> Path:
    command_line = os.environ.get("CXX", "c++")
    compiler, main = shlex.split(command_line), Path(path).resolve()
    searched = re.findall(r"\0-I\0?([^\0]+)", "\0".join(compiler))
    files = _own_files(main, [Path(folder).resolve() for folder in searched])
    root = os.path.commonpath([file.parent for file in files])
    contents = {file.relative_to(root): content for file, content in files.items()}
    key = repr((sources_digest(), LIBRARY, command_line, list(contents.values()))).encode()
    # GPU kernels include these copies, so a change to a file changes their cache keys too.
    folder = kernel_cache.folder_for(hashlib.sha256(key).hexdigest())
    inner = main.relative_to(root)
    contents[inner.with_name("plugin.cpp")] = contents.pop(inner)
    source = folder / inner.with_name("plugin.cpp")
    library, checksum = folder / "plugin.so", folder / "plugin.sha256"
    copies = {folder / name: content for name, content in contents.items()}
    with contextlib.suppress(OSError):
        is_whole = all(copy.read_bytes() == content for copy, content in copies.items())
        if is_whole and checksum.read_bytes() == _digest_of(library):
            return library
    write_all(copies, overwrite=True)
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
