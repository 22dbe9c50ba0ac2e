"""What people do with pycaffe besides a plain forward pass, on one image."""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import caffe
from benchmarks import gradient_loops
from benchmarks.measuring import TRIALS, Table, repeated, seconds_each
from caffe import layers as L
from caffe.engine.description import Description
from caffe.proto import Message
from caffe.proto.files import to_text

SIDE = 224


class Largest(caffe.Layer):
    def reshape(self, bottom: list[caffe.Blob], top: list[caffe.Blob]) -> None:
        top[0].reshape(1)

    def forward(self, bottom: list[caffe.Blob], top: list[caffe.Blob]) -> None:
        top[0].data[...] = bottom[0].data.argmax()


def mobilenet_v2() -> Message:
    spec = caffe.NetSpec()
    spec.data = top = L.Input(shape={"dim": [1, 3, SIDE, SIDE]})

    def unit(bottom: Any, outputs: int, kernel: int = 1, gate: bool = True, **window: int) -> Any:
        name = f"conv{len(spec.tops) // 2}"
        spec[name] = L.Convolution(
            bottom,
            num_output=outputs,
            kernel_size=kernel,
            pad=kernel // 2,
            bias_term=False,
            **window,
        )
        spec[f"{name}/bn"] = L.BatchNorm(spec[name], use_global_stats=True)
        scaled = L.Scale(spec[f"{name}/bn"], bias_term=True, in_place=True)
        return L.ReLU(scaled, in_place=True) if gate else scaled

    top, channels = unit(top, 32, 3, stride=2), 32
    groups = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for outputs, blocks, stride in groups:
        for block in range(blocks):
            wide = channels * (6 if outputs > 16 else 1)
            inner = unit(top, wide) if wide > channels else top
            inner = unit(inner, wide, 3, group=wide, stride=1 if block else stride)
            inner = unit(inner, outputs, gate=False)
            top, channels = L.Eltwise(top, inner) if block else inner, outputs
    spec.pool = L.Pooling(unit(top, 1280), pool="AVE", global_pooling=True)
    spec.fc = L.Convolution(spec.pool, num_output=1000, kernel_size=1)
    spec.prob = L.Softmax(spec.fc)
    return spec.to_proto()


def _open(deploy: Message) -> caffe.Net:
    Path("habit.prototxt").write_text(to_text(deploy))
    return gradient_loops.open_net(caffe, "habit.prototxt")  # type: ignore[no-any-return]


def _sizes_in_turn(deploy: Message, sizes: list[tuple[int, int]]) -> Callable[[], object]:
    net, turns = _open(deploy), itertools.cycle(sizes)
    pixels = np.random.default_rng(0).random((1, 3, 2 * SIDE, 2 * SIDE), np.float32)

    def forward() -> None:
        height, width = next(turns)
        net.blobs[net.inputs[0]].reshape(1, 3, height, width)
        net.blobs[net.inputs[0]].data[...] = pixels[..., :height, :width]
        net.forward()

    return forward


def _seconds_to_look_at_every_blob(deploy: Message) -> float:
    times = []
    for _ in range(TRIALS):
        (net := _open(deploy)).forward()
        start = time.perf_counter()
        for blob in net.blobs.values():
            blob.data.shape  # noqa: B018
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _beside_a_plain_pass(name: str, deploy: Message) -> None:
    ranged, holder, looked, extended = _open(deploy), _open(deploy), _open(deploy), type(deploy)()
    extended.CopyFrom(deploy)
    own = {"module": __name__, "layer": Largest.__name__}
    extended.layer.add(
        name="last", type="Python", bottom=ranged.outputs, top=["last"], python_param=own
    )
    views = [blob.data for blobs in holder.params.values() for blob in blobs]
    looked.forward()
    [blob.data for blob in looked.blobs.values()]
    # Far more sizes than a net remembers, whose mean area is that of the plain pass.
    near = range(SIDE - 15, SIDE + 17)
    sizes = [(height, width) for height in near for width in near]
    np.random.default_rng(0).shuffle(sizes)
    habits: dict[str, Callable[[], object]] = {
        "`forward(end=...)`": lambda: ranged.forward(end=deploy.layer[-2].name),
        "One Python layer at the end": _open(extended).forward,
        "Holding views of the weights": lambda: (holder.forward(), views),
        "After a look at every blob": looked.forward,
    }
    resized = {
        "Two input sizes in turn": _sizes_in_turn(deploy, [(SIDE, SIDE - 32), (SIDE, SIDE + 32)]),
        "A new size on every call": _sizes_in_turn(deploy, sizes),
    }
    plain, *times = seconds_each(*map(repeated, [_open(deploy).forward, *habits.values()]))
    table = Table(f"{name}: a plain pass takes {plain * 1e3:.3g} ms", "Habit", "Plain passes")
    for habit, seconds in zip(habits, times, strict=True):
        table.row(habit, seconds / plain)
    table.row("Looking at every blob once", _seconds_to_look_at_every_blob(deploy) / plain)
    fixed = _sizes_in_turn(deploy, [(SIDE, SIDE)])
    try:
        plain, *times = seconds_each(*map(repeated, [fixed, *resized.values()]))
    except caffe.Error as error:
        return print(f"\nIt takes no other size: {error}")
    for habit, seconds in zip(resized, times, strict=True):
        table.row(habit, seconds / plain)


def _loop_seconds(python: str, deploy: Message, *flags: str) -> dict[str, float]:
    Path("habit.prototxt").write_text(to_text(deploy))
    command = [python, gradient_loops.__file__, "habit.prototxt", *flags]
    return dict(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))


def run(options: argparse.Namespace) -> None:
    nets = {
        Path(file).stem: Description.read(options.folder / file).param
        for file in options.models or ()
    }
    nets = nets or {"MobileNet v2": mobilenet_v2()}
    for name, deploy in nets.items():
        deploy.layer[0].input_param.shape[0].dim[:] = [1, 3, SIDE, SIDE]
        _beside_a_plain_pass(name, deploy)
    if not options.bvlc:
        return
    table = Table(
        "Milliseconds on the CPU",
        "Net",
        "Loop",
        "BVLC Caffe",
        "qcaffe",
        "Speed-up",
        "With `param_diffs=False`",
        "Speed-up",
    )
    for name, deploy in nets.items():
        deploy.force_backward = True
        ours = _loop_seconds(sys.executable, deploy)
        theirs = _loop_seconds(str(options.folder / options.bvlc / "python"), deploy)
        lean = _loop_seconds(sys.executable, deploy, "--no-param-diffs")
        for loop, seconds in theirs.items():
            cells: list[object] = []
            for kind, times in (("As written for Caffe", ours), ("Without param_diffs", lean)):
                cells += [times[loop] * 1e3, table.ratio(kind, [seconds], times[loop])]
            table.row(name, loop, seconds * 1e3, *cells)
    table.finish()
