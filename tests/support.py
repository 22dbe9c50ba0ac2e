"""Builds small nets and solvers for the tests."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import caffe
from caffe import _core
from caffe import layers as L
from caffe.engine import device
from caffe.proto.files import to_text

ROOT = Path(__file__).resolve().parents[1]
GAUSSIAN = {"type": "gaussian", "std": 0.5}


def write(name, content):
    Path(name).write_text(content if isinstance(content, str) else to_text(content))
    return name


def net_from(spec, phase=caffe.TRAIN, force_backward=True):
    if isinstance(spec, str):
        return caffe.Net(write("net.prototxt", spec), phase)
    param = spec.to_proto()
    param.force_backward = force_backward
    return caffe.Net(write("net.prototxt", param), phase)


def inputs(**shapes):
    spec = caffe.NetSpec()
    for name, shape in shapes.items():
        spec[name] = L.Input(shape={"dim": list(shape)})
    return spec


def surrounded(kind, shapes, /, **settings):
    """A net from inputs of these names and shapes through the layer to y.

    The plan may not touch a net's inputs and outputs, so layers that change nothing stand on both
    sides. That way the layer meets the plan's layouts.
    """
    spec, names = inputs(**shapes), [f"before{i or ''}" for i in range(len(shapes))]
    for name, source in zip(names, shapes, strict=True):
        spec[name] = L.ReLU(spec[source], negative_slope=1)
    spec.layer = getattr(L, kind)(*(spec[name] for name in names), **settings)
    spec.y = L.ReLU(spec.layer, negative_slope=1)
    return net_from(spec)


def single_layer(kind, shape, /, **settings):
    return surrounded(kind, {"x": shape}, **settings)


def solver_from(net, settings):
    write("net.prototxt", net if isinstance(net, str) else net.to_proto())
    return caffe.get_solver(write("solver.prototxt", f'net: "net.prototxt"\n{settings}'))


def give_statistics(net):
    for node in net.graph.nodes:
        if node.type == "BatchNorm":
            for blob, value in zip(node.blobs, (0.1, 0.5, 1), strict=True):
                blob.data[...] = value


def assert_close(actual, expected, tolerance=1e-4, floor=1e-30):
    """Compares by error relative to the reference's norm."""
    assert np.shape(actual) == np.shape(expected)
    error = np.linalg.norm(np.ravel(actual).astype(float) - np.ravel(expected))
    assert error <= tolerance * max(np.linalg.norm(np.ravel(expected)), floor)


def run_python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )


def emulated(code, card="H100", checked=False):
    """Runs code in a process with an emulated GPU, whose settings are in `machine`."""
    start = (
        f"import sys, emulator; from caffe.cli import main; machine = emulator.install('{card}')"
    )
    search = [
        str(ROOT / "tests"),
        str(ROOT / "tools"),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    return run_python(
        "-c",
        f"{start}\n{code}",
        PYTHONPATH=os.pathsep.join(search),
        CAFFE_KERNEL_DIR="kernels",
        CAFFE_CHECK="on" if checked else "off",
    )


def shrunk_gpu(wide_indices=False):
    """On a GPU with two multiprocessors, small nets get the kernels of large ones."""
    backend = device.backend()
    if backend.is_gpu:
        gpu, tf32 = device.open_gpu(0), os.environ["CAFFE_PRECISION"] == "tf32"
        gpu.properties.multiprocessors = 2
        backend = _core.cuda_backend(0, gpu.properties, tf32, gpu.compiler, None, wide_indices)
    return device.using(backend)


def assert_ran(net, cpu, gpu, turing=None):
    """Each pattern for the net's kind of device is in the name of a kernel that it has run."""
    patterns = cpu
    if net.runner.core.backend.is_gpu:
        patterns = turing if turing and device.gpu_properties(0).architecture < 80 else gpu
    names = "\n".join(kernel.name for kernel in net.runner.core.explain().kernels)
    assert [pattern for pattern in patterns if not re.search(pattern, names)] == [], names
