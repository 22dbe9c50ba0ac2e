"""The tutorial's commands and the example studies, as they are written."""

import csv
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from caffe.cli import main
from support import ROOT, run_python


def test_tutorial():
    pytest.importorskip("onnxruntime")
    shutil.copytree(ROOT / "examples/tutorial", ".", dirs_exist_ok=True)
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    commands = "".join(code for kind, code in blocks if kind == "sh")
    subprocess.run(
        ["sh", "-ec", f'caffe() {{ "{sys.executable}" -m caffe "$@"; }}\n{commands}'], check=True
    )
    assert float(run_python("-c", blocks[-1][1]).stdout) > 0.94
    assert Path("curves.png").exists()


def test_batch_norm_study():
    design = str(ROOT / "examples/batch-norm/design.toml")
    assert (
        main(
            [
                "study",
                "run",
                design,
                "--data",
                "mnist-sample",
                "--epochs",
                "1",
                "--replicates",
                "1",
                "--cpu",
                "--out",
                "out",
            ]
        )
        == 0
    )
    rows = list(csv.DictReader(Path("out/runs.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 8
    assert min(float(row["test_accuracy"]) for row in rows) > 0.5
