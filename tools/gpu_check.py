"""Build, test and benchmark on a GPU machine, without a network.

The Python that runs this must already have PyTorch, pytest, pytest-xdist, scikit-build-core,
nanobind and qcaffe's dependencies. Tests that need lmdb or pooch are skipped without them.
Arguments go to tools/benchmark.py.
"""

import os
import sys
import time

from environment import ROOT, run

FOLDER = ROOT / "build" / "gpu-check"
SAMPLE = ["study", "--modes", "tuned", "--models", "mnist/FQReLU-QFC-1", "cifar10/FQReLU-QIP-1"]

if __name__ == "__main__":
    start = time.monotonic()
    run(
        sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps",
        "--no-build-isolation", "--upgrade", "--target", FOLDER / "site",
        f"-Cbuild-dir={FOLDER}", ".",
    )  # fmt: skip
    os.environ |= {"PYTHONPATH": str(FOLDER / "site"), "CAFFE_KERNEL_DIR": str(FOLDER / "kernels")}
    run(sys.executable, "-m", "caffe", "device_query", "--gpu=0")
    limits = ["env", "CAFFE_NUM_THREADS=2", "OPENBLAS_NUM_THREADS=1"]  # the workers fill the cores
    run(*limits, sys.executable, "-m", "pytest", "-q", "--numprocesses=logical", "--dist=worksteal")
    run(sys.executable, "tools/benchmark.py", *(sys.argv[1:] or SAMPLE))
    print(f"\nDone in {time.monotonic() - start:.0f} s")
