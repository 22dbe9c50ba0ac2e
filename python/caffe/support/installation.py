"""Where the native library and the sources for run-time compilation are installed."""

import hashlib
from functools import cache
from pathlib import Path

from caffe import _core

VERSION = "0.1.0"

INCLUDE_FOLDER = Path(_core.__file__).parent / "include"
LIBRARY = next(INCLUDE_FOLDER.parent.glob("libqcaffe.*"))


@cache
def sources_digest() -> bytes:
    files = sorted(INCLUDE_FOLDER.rglob("*.*"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


@cache
def describe_build() -> str:
    digest = hashlib.sha256(sources_digest() + LIBRARY.read_bytes()).hexdigest()
    return f"qcaffe {VERSION} (build {digest[:12]})"
