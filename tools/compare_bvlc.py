"""Give qcaffe and BVLC Caffe the same random weights and inputs, and compare each blob.

A net's NAME.caffemodel is used if it lies beside it. The files that data layers name must exist.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import caffe
from caffe.support.logs import log

# Runs under BVLC's Python: net, weights, inputs, output.
FORWARD = """
import sys, numpy, caffe
net = caffe.Net(sys.argv[1], caffe.TEST, weights=sys.argv[2])
net.forward(**dict(numpy.load(sys.argv[3])))
numpy.savez(sys.argv[4], *[b.data for b in net.blobs.values()], names=list(net.blobs))
"""


def randomise(net: caffe.Net, rng: np.random.Generator) -> None:
    """Weights that keep the activations in a useful range."""
    for name, blobs in net.params.items():
        for blob in blobs:
            if len(blob.shape) > 1:
                blob.data[...] = (
                    rng.standard_normal(blob.shape, np.float32) * blob.data[0].size ** -0.5
                )
            else:
                is_factor = net.layer_dict[name].type in ("BatchNorm", "Scale")
                low, high = (0.5, 1) if is_factor else (-0.1, 0.1)
                blob.data[...] = rng.uniform(low, high, blob.shape)


def write_case(prototxt: Path, scratch: Path) -> Path:
    """Write random inputs, and return the weights file."""
    rng, net = np.random.default_rng(0), caffe.Net(prototxt, caffe.TEST)
    inputs = {name: rng.standard_normal(net.blobs[name].shape, np.float32) for name in net.inputs}
    np.savez(scratch / "inputs.npz", allow_pickle=False, **inputs)
    if prototxt.with_suffix(".caffemodel").exists():
        return prototxt.with_suffix(".caffemodel")
    randomise(net, rng)
    net.save(scratch / "weights")
    return scratch / "weights"


def relative_error(actual: Any, expected: Any) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    scale = max(float(np.linalg.norm(np.ravel(expected))), 1e-30)
    return float(np.linalg.norm(np.ravel(actual - expected))) / scale


def compare_net(bvlc: Path, prototxt: Path, scratch: Path) -> str:
    weights = write_case(prototxt, scratch)
    files = [prototxt, weights, scratch / "inputs.npz", scratch / "blobs.npz"]
    environment = os.environ | {"GLOG_minloglevel": "2"}
    subprocess.run([bvlc / "python", "-c", FORWARD, *files], check=True, env=environment)
    stored = np.load(scratch / "blobs.npz")
    theirs = {name: stored[f"arr_{i}"] for i, name in enumerate(stored["names"].tolist())}

    errors = []
    for plan in ("on", "off"):
        os.environ["CAFFE_PLAN"] = plan
        net = caffe.Net(prototxt, caffe.TEST, weights=weights)
        if list(net.blobs) != list(theirs):
            return "the blobs have different names"
        net.forward(**np.load(scratch / "inputs.npz"))
        names = net.outputs if plan == "on" else net.blobs
        errors.append(max(relative_error(net.blobs[name].data, theirs[name]) for name in names))
    return f"{len(theirs)} blobs; error {errors[0]:.0e} in the outputs, {errors[1]:.0e} in any blob"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("bvlc", type=Path, help="the folder with BVLC's caffe and python")
    parser.add_argument("files", nargs="+", type=Path)
    options = parser.parse_args()
    log.setLevel("WARNING")
    for file in options.files:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                result = compare_net(options.bvlc, file, Path(scratch))
            except caffe.Error as error:
                result = f"refused: {error}"
        print(f"{file.name}: {result}", flush=True)


if __name__ == "__main__":
    main()
