"""Absurd input is refused under a cap on memory, and ordinary use does not grow."""

import gc
import os
import resource
from pathlib import Path

import pytest

import caffe
from caffe import layers as L
from caffe import models
from support import ROOT, inputs, net_from, run_python, solver_from, write

STRESS = bool(os.environ.get("STRESS"))
INPUT = 'layer { type: "Input" top: "x" input_param { shape { dim: %s } } }\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INPUT % [1 << 20, 1 << 20], "over the limit of 2^38 elements"),
        (INPUT % ([1] * 33), "at most 32 axes"),
        ("layer {" * 33, "nested more than 32 deep"),
        ("layer {}" * 100_001, "at most 100,000 layers"),
        (
            INPUT % [1, 1 << 17]
            + 'layer { name: "fc" type: "QFC" bottom: "x" top: "y" inner_product_param { num_output: 1000000 } }',
            'layer "fc": out of memory on the host: could not allocate 500000 MiB',
        ),
        (
            INPUT % [1 << 18, 1 << 18] + 'layer { type: "TanH" bottom: "x" top: "y" }',
            "This pass needs 524288 MiB in all",
        ),
    ],
    ids=range(6),
)
def test_refusals_need_little_memory(text, message):
    script = "import caffe, resource; resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2); caffe.Net('net.prototxt', 1).forward()"
    write("net.prototxt", text)
    assert message in run_python("-c", script, OPENBLAS_NUM_THREADS="1").stderr.splitlines()[-1]


def test_an_endless_file_is_refused():
    with pytest.raises(caffe.Error, match="over the limit of 256 MiB"):
        caffe.Net("/dev/zero", caffe.TEST)


def test_out_of_memory_leaves_the_net_usable(device):
    spec = inputs(x=(1 << 18, 1 << 18))
    spec.y = L.TanH(spec.x)
    net = net_from(spec)
    with pytest.raises(caffe.Error, match=r"out of memory on the .* needs 524288 MiB"):
        net.forward()
    net.blobs["x"].reshape(2, 2)
    assert net.forward()["y"].shape == (2, 2)


def test_sizes_are_64_bit():
    spec = inputs(x=(3, 1 << 16, 1 << 16))
    spec.y = L.Flatten(spec.x, axis=0)
    assert net_from(spec).blobs["y"].shape == (3 << 32,)


def test_ten_thousand_layers():
    layers = "".join(
        f'layer {{ name: "{i}" type: "Bias" bottom: "x" top: "x" bias_param {{ filler {{ value: 1 }} }} }}\n'
        for i in range(10_000)
    )
    assert net_from(INPUT % [1, 2] + layers).forward()["x"].tolist() == [[10_000] * 2]


def resident_mebibytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def growth(action, times):
    for _ in range(times // 5):
        action()
    before = resident_mebibytes()
    for _ in range(times):
        action()
    return resident_mebibytes() - before


def test_memory_is_flat_over_iterations(device):
    spec = caffe.NetSpec()
    spec.x, spec.label = L.Data(
        source="dataset:mnist-sample/train", batch_size=2, shuffle=True, ntop=2
    )
    spec.loss = L.SoftmaxWithLoss(L.QIP(spec.x, num_output=10), spec.label)
    solver = solver_from(spec, 'base_lr: 1e-7 lr_policy: "fixed"')
    assert (
        growth(lambda: (solver.step(1), solver.net.blobs["x"].data), 100_000 if STRESS else 10_000)
        < 1
    )
    assert growth(lambda: solver.step(1000), 100 if STRESS else 10) < 1


def test_memory_is_flat_over_nets(device):
    path = models.build("mnist/FQReLU-QFC-1-2", data="mnist-sample").write(".")
    keeps_the_data = caffe.get_solver(path)
    keeps_the_data.param.test_initialization = False

    def use():
        solver = caffe.get_solver(path)
        solver.param.test_initialization, solver.param.display = False, 0
        solver.step(1)

    assert growth(use, 1000 if STRESS else 100) < 10  # one takes 5


def test_mutated_files_work_or_are_refused():
    pytest.importorskip("lmdb")
    result = run_python(ROOT / "tools" / "fuzz.py", "--count", 1000)
    assert result.returncode == 0, result.stdout + result.stderr
