"""Time qcaffe beside its peers in one run, after checking that they compute the same.

It needs PyTorch, and ONNX Runtime for the latency suite. Nothing is downloaded.
"""

import argparse
import contextlib
import importlib
import os
import tempfile
from pathlib import Path

import torch

import caffe
from benchmarks.measuring import limits
from caffe.engine import device
from caffe.support.logs import log

SUITES = (
    "study",
    "random_nets",
    "resnets",
    "stock",
    "latency",
    "runtimes",
    "predicting",
    "layers",
    "modules",
    "sources",
    "startup",
    "memory",
    "compilation",
    "habits",
    "workers",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, default="study")
    parser.add_argument("--models", nargs="+", help="instead of the suite's own")
    parser.add_argument(
        "--modes", nargs="+", choices=("eager", "tuned", "bf16", "tuned-x8"), help="of the peer"
    )
    parser.add_argument("--batch", type=int, help="instead of the usual")
    parser.add_argument("--count", type=int, default=12, help="of random nets")
    parser.add_argument("--seed", type=int, help="of random nets")
    parser.add_argument(
        "--bvlc", metavar="BIN", help="the folder of BVLC Caffe's programs, for stock and habits"
    )
    parser.add_argument(
        "--peers", metavar="PYTHON", help="with OpenCV 4 and OpenVINO, for runtimes"
    )
    parser.add_argument("--photos", metavar="DIR", help="for predicting")
    parser.add_argument("--files", type=int, nargs="+", default=[10, 5000], help="for predicting")
    parser.add_argument("--cpu", action="store_true", help="even if there is a GPU")
    parser.add_argument("--stages", action="store_true", help="also time each stage of the plan")
    options = parser.parse_args()
    options.folder = Path.cwd()
    if not options.cpu and device.has_gpu():
        caffe.set_mode_gpu()
    log.setLevel("ERROR")
    os.environ.pop("GLOG_minloglevel", None)  # the command is timed by its log

    suite = importlib.import_module(f"benchmarks.{options.suite}")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        arithmetic, traffic = limits()
        print(f"{device.backend().name}; PyTorch {torch.__version__}")
        print(
            f"Limits: {arithmetic / 1e9:,.0f} billion multiply-adds and {traffic / 1e9:,.0f} GB "
            "in a second"
        )
        suite.run(options)


if __name__ == "__main__":
    main()
