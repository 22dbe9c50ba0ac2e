"""Public models on the CPU, beside OpenCV 4, ONNX Runtime and OpenVINO.

--models takes deploy prototxts, with any weights beside them under the same name. --peers is the
Python of an environment that has opencv-python-headless 4 and openvino.
"""

import argparse
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import caffe
from benchmarks.measuring import Table, scaled, seconds_each
from caffe import _core
from caffe.engine.description import Description
from caffe.export import export
from peers import runtimes

_TOLERANCE = 1e-3


class _Runtime:
    def __init__(self, name: str, python: str, stack: ExitStack) -> None:
        command = [python, runtimes.__file__, name, str(_core.cpu_threads())]
        pipe = subprocess.PIPE
        process = stack.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
        )
        assert process.stdin and process.stdout
        self.name, self._ask, self._answers = name, process.stdin, process.stdout
        self.start = list(map(float, self._answers.readline().split()))  # empty if it failed

    def __call__(self, count: int) -> None:
        print(count, file=self._ask, flush=True)
        self._answers.readline()

    def agrees(self) -> bool:
        """By each output's largest values, since the runtimes order and pad detections apart."""
        theirs = [np.sort(x.ravel())[::-1] for x in np.load(f"{self.name}.npz").values()]
        return all(
            any(
                np.linalg.norm(x[:20] - ours[: len(x[:20])]) <= _TOLERANCE * np.linalg.norm(ours)
                for x in theirs
                if len(x) >= len(ours)
            )
            for ours in (np.sort(x.ravel())[::-1][:20] for x in np.load("qcaffe.npz").values())
        )


def _draw_weights(net: caffe.Net) -> None:
    """Each layer's output gets a spread near 1, so that no runtime meets denormal numbers."""
    random = np.random.default_rng(0)
    for node in (node for node in net.graph.nodes if node.blobs):
        for index, blob in enumerate(node.blobs):
            is_shift = (node.type == "BatchNorm") == (index == 0)
            blob.data[...] = random.normal(0, 0.1, blob.shape) + (not is_shift)
        if node.type.endswith(("Convolution", "Depthwise", "InnerProduct")):
            node.blobs[0].data[...] = random.normal(size=node.blobs[0].shape)
            net.runner.forward(0, node.index)
            node.blobs[0].data[...] /= net.graph.blobs[node.top[0]].read().std()


def prepare(prototxt: Path, batch: int) -> None:
    """Writes the files that every runtime reads."""
    param = Description.read(prototxt).param
    shapes = [shape for layer in param.layer for shape in layer.input_param.shape]
    random, inputs = np.random.default_rng(0), {}
    for size in (1, batch):
        for shape in shapes:
            shape.dim[0] = size
        net = caffe.Net(param)
        for name in net.inputs:
            inputs[name] = random.random(net.blobs[name].shape, np.float32)
            net.blobs[name].data[...] = inputs[name]
        if (weights := prototxt.with_suffix(".caffemodel")).exists():
            shutil.copyfile(weights, "net.caffemodel")
        elif size == 1:
            _draw_weights(net)
            net.save("net.caffemodel")
    Path("net.prototxt").write_text(str(param))
    np.savez("inputs", **inputs)  # type: ignore[arg-type]
    export(param, "net.caffemodel", "onnx", "net", overwrite=True, fixed_size=True, check=False)


def run(options: argparse.Namespace) -> None:
    if not options.models or not options.peers:
        sys.exit(__doc__)
    names, batch = list(runtimes.RUNTIMES), options.batch or 1
    pythons = [sys.executable, options.peers, sys.executable, options.peers]
    table = Table(f"Milliseconds for a batch of {batch}", "Net", *names, "Over OpenCV", "Over all")
    starts = {}
    for model in (options.folder / model for model in options.models):
        prepare(model, batch)
        with ExitStack() as stack:
            started = [_Runtime(*pair, stack) for pair in zip(names, pythons, strict=True)]
            working = [runtime for runtime in started if runtime.start]
            times = dict(zip((x.name for x in working), seconds_each(*working), strict=True))
        marks = {x.name: "" if x.agrees() else " (differs)" for x in working}
        ours, *theirs = times.values()
        table.row(
            model.stem,
            *(f"{1e3 * times[n]:.3g}{marks[n]}" if n in times else "fails" for n in names),
            table.ratio("Over OpenCV", [times["OpenCV"]], ours) if "OpenCV" in times else "",
            table.ratio("Over the fastest", theirs, ours),
        )
        starts[model.stem] = {x.name: x.start for x in working}
    table.finish()
    table = Table("Milliseconds to load a model and give a result", "Net", *names, "Over all")
    for model_name, each in starts.items():
        ours, *theirs = (seconds for _, seconds in each.values())
        cells = (scaled(each[name][1:], 1e3)[0] if name in each else "fails" for name in names)
        table.row(model_name, *cells, table.ratio("Over the fastest", theirs, ours))
    table.row("Importing", *(1e3 * each[name][0] if name in each else "" for name in names), "")
    table.finish()
