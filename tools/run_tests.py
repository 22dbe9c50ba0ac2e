"""Install qcaffe in .venv, and run the C++ and Python tests. Arguments go to pytest."""

import os
import shutil
import subprocess
import sys

from environment import BUILD, PROGRAMS, install, pip_install, run

TORCH = "torch==2.13.0+cpu"
TORCH_INDEX = "https://download.pytorch.org/whl/cpu"


def install_boost() -> None:
    probe = [
        os.environ.get("CXX", "c++"),
        "-E",
        "-xc++",
        "-include",
        "boost/version.hpp",
        os.devnull,
    ]
    if subprocess.run(probe, capture_output=True).returncode:
        print("Installing Boost's headers, which the C++ tests need", flush=True)
        apt = ["apt-get"] if os.geteuid() == 0 else ["sudo", "apt-get"]
        run(*apt, "update", "-qq")
        run(*apt, "install", "-qq", "--yes", "libboost-dev")


def install_torch() -> None:
    """The usual build brings gigabytes of CUDA libraries, which only a machine with a GPU needs."""
    pip = pip_install()
    has_it = subprocess.run(
        [PROGRAMS / "python", "-m", "pip", "show", "torch"], capture_output=True
    )
    if has_it.returncode == 0 or shutil.which("nvidia-smi"):
        return
    print("Installing PyTorch's CPU build, which caffe.nn's tests need", flush=True)
    if subprocess.run([*pip, TORCH], capture_output=True).returncode:  # unless pip knows a copy
        run(*pip, "--index-url", TORCH_INDEX, TORCH)


if __name__ == "__main__":
    install_boost()
    install_torch()
    install(
        ["test", "cuda", "leveldb", "cluster", "torch"],
        "CAFFE_BUILD_TESTS=ON",
        f"CAFFE_WERROR={'CI' in os.environ}",
    )
    run(BUILD / "cpp_tests")
    run("pytest", "-q", "--numprocesses=auto", *sys.argv[1:])
