"""Build with AddressSanitizer and UBSan, then run the fuzzer, or Python with these arguments.

With EMULATE_GPU=1 and `-m pytest`, the GPU's kernels are built the same way.
"""

import os
import subprocess
import sys

from environment import ROOT, install, run

FOLDER = ROOT / "build" / "sanitized"
# The emulator's fibres share stacks in a way that AddressSanitizer cannot follow.
FLAGS = "-fsanitize=address,undefined -fno-sanitize-recover=all --param=asan-stack={}"

if __name__ == "__main__":
    install(
        ["test", "cuda"],
        f"CMAKE_CXX_FLAGS={FLAGS.format(1)}",
        "CMAKE_CXX_FLAGS_RELEASE=-O1",
        "CAFFE_SANITIZED=ON",
        programs=FOLDER / "venv/bin",
        build=FOLDER,
    )
    compiler = os.environ.get("CXX", "c++")
    libraries = [
        subprocess.check_output([compiler, f"-print-file-name={name}.so"], text=True).strip()
        for name in ("libasan", "libstdc++")
    ]
    os.environ |= {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=256",
        "CXXFLAGS": FLAGS.format(0),
    }
    run(
        FOLDER / "venv/bin/python",
        *(sys.argv[1:] or ["tools/fuzz.py"]),
    )
