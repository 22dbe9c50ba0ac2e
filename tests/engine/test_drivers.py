"""Machines as people have them: each works, or gets one line that says what to install."""

import pytest

from support import emulated, write

TRAIN = "exit(main(['train', '--solver', 'solver.prototxt', *{}]))"
NO_BINDINGS = "import caffe; del caffe.engine.nvrtc; sys.modules['caffe.engine.nvrtc'] = None"
NO_LIBRARY = """
import caffe.engine.nvrtc, cuda.pathfinder
def missing(): raise cuda.pathfinder.DynamicLibNotFoundError("libnvrtc.so.13\\nand many lines")
caffe.engine.nvrtc.nvrtc.nvrtcVersion = missing"""


@pytest.fixture(autouse=True)
def solver():
    write("solver.prototxt", """base_lr: 0.25 lr_policy: "fixed" max_iter: 2 display: 1 snapshot_after_train: false net_param {
        layer { name: "w" type: "Parameter" top: "w" parameter_param { shape { dim: 4 } } }
        layer { name: "loss" type: "Reduction" bottom: "w" top: "loss" loss_weight: 1 } }""")  # fmt: skip


@pytest.mark.parametrize(("machine", "advice"), [
    ("machine.driver_version = 11040", "driver is for CUDA 11.4. Install one for CUDA 12.0"),
    ("machine.driver_version = 12040", 'Run pip install ".[cuda12]"'),
    ("machine.init_status = 803", "kernel module differ). Check nvidia-smi"),
    ("machine.architecture = 70", "older than compute capability 7.5"),
    (NO_BINDINGS, 'NVRTC, is not installed. Run pip install ".[cuda]"'),
    (NO_LIBRARY + "\nmachine.driver_version = 12020", 'NVRTC, is not installed. Run pip install ".[cuda12]"'),
    ("import caffe.engine.nvrtc; caffe.engine.nvrtc.version = lambda: (12, 1)", "NVRTC 12.1 is older than 12.4"),
])  # fmt: skip
def test_an_unusable_gpu(machine, advice):
    asked = emulated(f"{machine}\n{TRAIN.format(['--gpu=0'])}")
    (line,) = asked.stderr.splitlines()
    assert asked.returncode == 1
    assert line.startswith("caffe: cannot use GPU 0: ")
    assert advice in line

    unasked = emulated(f"{machine}\n{TRAIN.format([])}")
    why, using = unasked.stderr.splitlines()[:2]
    assert unasked.returncode == 0
    assert "Using the CPU: " in why
    assert advice in why
    assert "Using CPU" in using


def test_a_study_takes_the_cpu_too():
    code = "from caffe.study import Resources; print(Resources().backends()[0].is_gpu)"
    result = emulated(f"machine.driver_version = 12040\n{code}")
    assert result.stdout == "False\n"
    assert "cuda12" in result.stderr


@pytest.mark.parametrize("machine", [
    "",
    "import caffe.engine.nvrtc; caffe.engine.nvrtc.version = lambda: (12, 4); machine.driver_version = 12000",
    "import caffe.engine.nvrtc; caffe.engine.nvrtc.version = lambda: (12, 4)",
])  # fmt: skip
def test_a_usable_gpu(machine):
    result = emulated(f"{machine}\n{TRAIN.format([])}")
    assert "Using GPU 0" in result.stderr
    assert "Iteration 2, loss = -2" in result.stderr
