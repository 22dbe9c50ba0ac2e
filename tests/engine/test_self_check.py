"""caffe check, and the check before a family's first use on a GPU."""

import re
from pathlib import Path

import pytest

from caffe import _core
from caffe.cli import main
from caffe.engine.selfcheck import FAMILIES, Gpu
from caffe.support.installation import INCLUDE_FOLDER
from cards import CARDS
from support import emulated, write


def test_the_cpu_passes(capsys):
    assert main(["check", "--cpu"]) == 0
    rows = capsys.readouterr().out.splitlines()[3:]
    assert len(rows) == sum(not (f.tf32 or f.wide_indices or f.any_size) for f in FAMILIES)
    assert all(row.endswith("  ok") for row in rows)


def reached(card, family):
    backend = Gpu(-1, CARDS[card], lambda sources: [b""] * len(sources)).backend(family, None)
    runs = family.run(backend, True).kernels.values() if backend else []
    return [kernel for kernels in runs for kernel in kernels]


def test_every_functor_is_checked_by_a_family_that_it_sets_off():
    """A new layer with a kernel needs a case in selfcheck/families.py."""
    kernels = {family.name: reached("H100", family) for family in FAMILIES}
    own = [
        k
        for f in FAMILIES
        for k in kernels[f.name]
        if f.has(k) and not (f.wide_indices or f.any_size)
    ]
    names = " ".join(kernel.name for every in kernels.values() for kernel in every)
    files = [file for kernel in own for file in kernel.files]
    for path in INCLUDE_FOLDER.rglob("*.?pp"):
        functors = re.findall(r"struct (\w+) \{\n  CAFFE_KERNEL;", path.read_text())
        unseen = {name for name in functors if not re.search(rf"\b{name}\b", names)}
        assert unseen <= {"Labels"}  # a member of other functors
        if functors and path.suffix == ".cpp":
            assert str(path.relative_to(INCLUDE_FOLDER)) in files


@pytest.mark.parametrize(("card", "family", "expected"), [
    ("H100", "products in TF32", ["Correlation.*quaternion, TF32", "Correlation.*real, TF32", "Gradient.*quaternion, TF32", "Gradient.*real, TF32", "in 1 slices", "in 8 slices"]),
    ("L4", "large products", ["PipelinedCorrelation>, float32, 128x128", "PipelinedCorrelation>, float32, 128x64", "PipelinedWeightGradient>, float32, 128x128"]),
    ("T4", "products", ["PlainJob<Correlation.*quaternion", "PlainJob<Correlation.*real", "PlainJob<WeightGradient.*quaternion", "PlainJob<WeightGradient.*real"]),
    ("H100", "attention", ["AttendGradient>, 8 lanes, several turns, on chip"]),
    ("H100", "attention on long rows", ["AttendGradient>, 4 lanes, one turn, off chip"]),
    ("H100", "64-bit indices", ["Correlation.*64-bit"]),
])  # fmt: skip
def test_a_family_reaches_its_variants(card, family, expected):
    names = "\n".join(k.name for k in reached(card, next(f for f in FAMILIES if f.name == family)))
    assert [pattern for pattern in expected if not re.search(pattern, names)] == [], names


def test_a_mismatch_on_the_cpu_is_found(monkeypatch, capsys):
    idle = _core.cuda_backend(-1, CARDS["H100"], False, lambda sources: [b""] * len(sources))
    monkeypatch.setattr("caffe.engine.selfcheck.Cpu.backend", lambda *_: idle)
    monkeypatch.setattr("caffe.engine.selfcheck.FAMILIES", FAMILIES[:2])
    assert main(["check", "--cpu"]) == 1
    assert capsys.readouterr().out.count("WRONG") == 2


POOL = """
import caffe
caffe.set_mode_gpu()
net = caffe.Net("net.prototxt", caffe.TEST)
net.blobs["x"].data[...] = 3
try:
    print("result", net.forward()["y"].item())
except caffe.Error as error:
    print(error, "| y is", net.blobs["y"].data.item())
"""


@pytest.fixture
def pooling():
    write("net.prototxt", """
        layer { name: "x" type: "Input" top: "x" input_param { shape { dim: [1, 1, 2, 2] } } }
        layer { name: "y" type: "Pooling" bottom: "x" top: "y" pooling_param { kernel_size: 2 } }""")  # fmt: skip


def broken(header, old, new):
    """Code that makes the emulator compile a header with a fault in it."""
    text = (INCLUDE_FOLDER / header).read_text()
    assert old in text
    (path := Path("broken", header).absolute()).parent.mkdir(parents=True)
    path.write_text(text.replace(old, new))
    return f"emulator.Compiler.first = ['{Path('broken').absolute()}']\n"


def test_a_pass_is_remembered_until_the_machine_changes(pooling):
    def checks(change=""):
        result = emulated(change + POOL, checked=True)
        assert result.stdout == "result 3.0\n", result.stderr
        return re.findall("Checking the kernels of ([a-z ]+)", result.stderr)

    assert checks() == ["pooling"]
    assert checks() == []
    assert checks("machine.driver_version = 13010") == ["pooling"]
    assert checks("machine.name = b'Another'") == ["pooling"]
    assert checks("import caffe.support.installation as i; i.VERSION = '9'") == ["pooling"]
    assert checks("import caffe.engine.nvrtc; caffe.engine.nvrtc.version = lambda: (13, 99)") == [
        "pooling"
    ]


def test_a_broken_kernel_stops_its_first_use_every_time(pooling):
    fault = broken("caffe/kernel/window.hpp", "min(start + kernel, input) - first", "min(start + kernel - 1, input) - first")  # fmt: skip
    for _ in range(2):
        result = emulated(fault + POOL, checked=True)
        assert re.fullmatch(
            r"the GPU cannot be trusted: .*The kernel is \[ChannelMap<MaxPool<.*>\]\. Use the CPU for "
            r"now, and report this with the output of caffe check --gpu 0 \(Emulated H100 .*NVRTC "
            r".*build .* \| y is 0.0\n",
            result.stdout,
        ), result.stdout + result.stderr


def test_the_command_names_a_kernel_that_lacks_a_barrier():
    fault = broken("backend/cuda/kernel/plain.cuh", "__syncthreads();\n  }", "}")
    only = "import caffe.engine.selfcheck as s; s.FAMILIES = s.FAMILIES[:2]\n"
    result = emulated(fault + only + "exit(main(['check', '--gpu', '0']))", card="T4")
    assert result.returncode == 1
    assert re.search(r"^products .* WRONG$", result.stdout, re.MULTILINE)
    assert "[PlainJob<CorrelationProduct>, quaternion" in result.stderr
