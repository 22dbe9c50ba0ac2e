"""Runs the GPU's code on the CPU: the generated sources, the host compiler and an imitation driver.

It checks index arithmetic, barriers and transfers. It says nothing about speed, NVRTC or PTX.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import caffe.nvrtc
from caffe.installation import INCLUDE_FOLDER, sources_digest

HERE = Path(__file__).parent
BUILT = HERE.parents[1] / "build" / "emulator"
FLAGS = [
    "-std=c++20",
    "-O1",
    "-shared",
    "-fPIC",
    "-w",
    "-fno-strict-aliasing",
    f"-I{HERE}",
    f"-I{INCLUDE_FOLDER}",
    *os.environ.get("CXXFLAGS", "").split(),
]
DIGEST = sources_digest() + b"".join(
    path.read_bytes() for path in sorted(HERE.rglob("*.[ch][pu][ph]"))
)


def build(source, *flags):
    library = (
        BUILT / f"{hashlib.sha256(DIGEST + repr((source, FLAGS, flags)).encode()).hexdigest()}.so"
    )
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILT) as scratch:
            command = [
                os.environ.get("CXX", "c++"),
                *FLAGS,
                *flags,
                "-xc++",
                "-",
                "-o",
                f"{scratch}/new",
            ]
            done = subprocess.run(
                command,
                input=source,
                capture_output=True,
                text=True,
                env=os.environ | {"LD_PRELOAD": ""},
            )
            assert done.returncode == 0, done.stderr[:4000]
            Path(scratch, "new").replace(library)
    return library


class Compiler:
    def __init__(self, architecture, ptx=False):
        self.flags = [
            "-include",
            "prelude.hpp",
            f"-D__CUDA_ARCH__={architecture}0",
            "-fvisibility=hidden",
            "-Wno-narrowing",
        ]

    def __call__(self, sources):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(self.compile, sources))

    def compile(self, source):
        count = len(re.findall(r"char\* p\d+", source))
        call = ", ".join(f"arguments[{i}]" for i in range(count))
        entry = f"""
            struct Kernel {{ void (*run)(char**); int arguments; }};
            [[gnu::visibility("default")]] Kernel kernel{{[](char** arguments) {{ wave({call}); }}, {count}}};
        """
        return bytes(build(source + entry, *self.flags))


def install():
    """From now on, this process has one GPU."""
    driver = build(
        (HERE / "driver.cpp").read_text(),
        "-Wl,-soname,libcuda.so.1",
        "-fno-sanitize=all",
        "-fcf-protection=none",
    )
    ctypes.CDLL(driver, ctypes.RTLD_GLOBAL)
    caffe.nvrtc.Compiler = Compiler
