"""Install qcaffe in .venv, and run the C++ and Python tests. Arguments go to pytest."""

import os
import subprocess
import sys

from environment import BUILD, install, run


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


if __name__ == "__main__":
    install_boost()
    install(
        ["test", "cuda", "leveldb", "cluster"],
        "CAFFE_BUILD_TESTS=ON",
        f"CAFFE_WERROR={'CI' in os.environ}",
    )
    run(BUILD / "cpp_tests")
    run("pytest", "-q", "--numprocesses=auto", *sys.argv[1:])
