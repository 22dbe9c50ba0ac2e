"""Runs the GPU's code on the CPU: the generated sources, the host compiler and an imitation driver.

It checks index arithmetic, alignment, barriers, shared memory and the driver calls. It says nothing
about speed, NVRTC or PTX.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

import caffe.engine.nvrtc
from caffe.support.installation import INCLUDE_FOLDER, sources_digest
from cards import CARDS

HERE = Path(__file__).parent
BUILT = HERE.parents[1] / "build" / "emulator"
FLAGS = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w", "-pipe", "-fno-strict-aliasing"]
FLAGS += os.environ.get("CXXFLAGS", "").split()


def build(source, *flags, first=()):
    """Headers in the folders `first` stand in for the installed ones."""
    folders = [*first, HERE]
    headers = [p.read_bytes() for f in folders for p in sorted(Path(f).rglob("*.[ch][pu][ph]"))]
    digest = hashlib.sha256(sources_digest() + repr((source, FLAGS, flags, headers)).encode())
    library = BUILT / f"{digest.hexdigest()}.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILT) as scratch:
            includes = [f"-I{folder}" for folder in (*folders, INCLUDE_FOLDER)]
            command = [os.environ.get("CXX", "c++"), *FLAGS, *includes, *flags, "-xc++", "-"]
            done = subprocess.run(
                [*command, "-o", f"{scratch}/new"],
                input=source,
                capture_output=True,
                text=True,
                env=os.environ | {"LD_PRELOAD": ""},
            )
            assert done.returncode == 0, done.stderr[:4000]
            Path(scratch, "new").replace(library)
    return library


class Compiler(caffe.engine.nvrtc.Compiler):
    first = ()

    def __init__(self, architecture, ptx=False):
        super().__init__(architecture, ptx=ptx)
        self.identity += b"emulated"
        self.flags = [
            *("-include", "prelude.hpp", f"-D__CUDA_ARCH__={architecture}0", "-Wno-narrowing"),
            *("-fvisibility=hidden", "-fsanitize=alignment", "-fno-sanitize-recover=alignment"),
        ]

    def _cached(self, source):
        types = re.findall(r"(char\*|long long) [pn]\d+", source)
        call = ", ".join(f"({kind})arguments[{i}]" for i, kind in enumerate(types))
        entry = f"""
            struct Kernel {{ void (*run)(char**); int arguments; }};
            [[gnu::visibility("default")]] Kernel kernel{{[](char** arguments) {{ stage({call}); }}, {len(types)}}};
        """
        return bytes(build(source + entry, *self.flags, first=self.first))


LIMITS = ["architecture", "multiprocessors", "memory_bytes", "shared_bytes", "pooled_shared_bytes", "reserved_shared_bytes", "registers"]  # fmt: skip


class Machine(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 64),
        *((name, ctypes.c_long) for name in ("driver_version", "init_status", *LIMITS)),
    )


def install(card="H100"):
    """From now on, this process has one GPU. Returns its settings, which can be changed."""
    driver = build(
        '#include "driver.cpp"\n#include "blocks.cpp"',
        f"-I{find_nvidia_header_directory('cudart')}",
        *("-O2", "-Wl,-soname,libcuda.so.1", "-fno-sanitize=all", "-fcf-protection=none"),
    )
    machine = Machine.in_dll(ctypes.CDLL(driver, ctypes.RTLD_GLOBAL), "machine")
    machine.name, machine.driver_version = f"Emulated {card}".encode(), 13000
    for name in LIMITS:
        setattr(machine, name, getattr(CARDS[card], name))
    machine.memory_bytes = 8 << 30
    caffe.engine.nvrtc.Compiler = Compiler
    return machine


def chosen_card():
    """EMULATE_GPU is 1, or a name in tools/cards.py."""
    name = os.environ.get("EMULATE_GPU", "1")
    return "H100" if name == "1" else name
