"""The tutorial's commands and the example studies and scripts, as they are written."""

import csv
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe
from caffe.cli import main
from support import ROOT, run_python, write


def test_tutorial():
    pytest.importorskip("onnxruntime")
    shutil.copytree(ROOT / "examples/tutorial", ".", dirs_exist_ok=True)
    for index in range(21):
        file = Path(f"photos/{index % 2}/{index}.jpg" if index else "new-photos/a.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40 + index, 50), (200 * (index % 2), 9, 99)).save(file)
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    commands = "".join(code for kind, code in blocks if kind == "sh")
    subprocess.run(
        ["sh", "-ec", f'caffe() {{ "{sys.executable}" -m caffe "$@"; }}\n{commands}'], check=True
    )
    assert float(run_python("-c", blocks[-1][1]).stdout) > 0.94
    assert Path("curves.png").exists() and Path("model.onnx").exists()
    assert "new-photos/a.jpg,0," in Path("predictions.csv").read_text()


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


def draw(script, *flags):
    """Runs a script on a net that likes red, and a grey photo that is red at its top left."""
    write("net.prototxt", """
        layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [1, 3, 16, 16] } } }
        layer { name: "red" type: "Convolution" bottom: "x" top: "red" convolution_param { num_output: 2 kernel_size: 1 } }
        layer { name: "gate" type: "ReLU" bottom: "red" top: "red" }
        layer { name: "mean" type: "Pooling" bottom: "red" top: "mean" pooling_param { pool: AVE global_pooling: true } }
        layer { name: "prob" type: "Softmax" bottom: "mean" top: "prob" }""")  # fmt: skip
    net = caffe.Net("net.prototxt", caffe.TEST)
    net.params["red"][0].data[0, :, 0, 0] = 1, -1, 0
    net.save("net.caffemodel")
    photo = np.full((40, 60, 3), 100, np.uint8)
    photo[:20, :30, 0] = 150
    Image.fromarray(photo).save("photo.png")
    files = ["net.prototxt", "net.caffemodel", "photo.png", "--out", "out.png"]
    result = run_python(ROOT / "scripts" / script, *files, "--mean", 0, *flags)
    return result.stderr or np.asarray(Image.open("out.png").convert("RGB"), float)


def test_grad_cam_lights_up_what_decides_the_class():
    picture = draw("grad_cam.py", "--top", 1)
    rows, columns = (np.array([0.3, 0.75]) * size for size in picture.shape[:2])
    (lit, *others) = (picture[int(y), int(x)].sum() for y in rows for x in columns)
    assert lit > 2 * max(others)


def test_deep_dream_strengthens_what_a_blob_has_found():
    picture = draw("deep_dream.py", "--octaves", 2, "--steps", 2, "--deviation", 1)
    assert picture[5, 5, 0] > 160 and picture[5, 5, 1] < 90
    assert np.abs(picture[35, 55] - 100).max() <= 1


def test_a_script_lists_the_blobs_that_it_can_take():
    assert draw("deep_dream.py", "--blob", "blue") == "--blob must be a map of features: red\n"
