"""Record what BVLC Caffe 1.0 gives for the cases in tests/bvlc."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CASES = Path(__file__).resolve().parents[1] / "tests" / "bvlc"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="a Python that imports BVLC's pycaffe")
    python = parser.parse_args().python.absolute()
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"GLOG_minloglevel": "2"}
        for command in (
            [sys.executable, CASES / "files.py"],
            [python, CASES / "cases.py", CASES / "recorded.npz"],
        ):
            subprocess.run(list(map(str, command)), cwd=scratch, env=environment, check=True)
