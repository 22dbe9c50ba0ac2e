import logging
import os

import numpy as np
import pytest

import caffe
from caffe import _core
from caffe.engine.device import has_gpu
from caffe.support.logs import log, terminal

if os.environ.get("EMULATE_GPU"):
    import emulator

    emulator.install(emulator.chosen_card())

GPU_PRECISIONS = ["fp32", "tf32"] if has_gpu() else []


@pytest.fixture(autouse=True)
def clean_state(tmp_path, monkeypatch):
    """Each test gets its own folder and data, a fixed seed, and no way to reach the internet."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CAFFE_DATA_DIR", str(tmp_path / "data-sets"))
    monkeypatch.setenv("CAFFE_DATA_MIRROR", "no-mirror")
    for name in ("CAFFE_PLAN", "CAFFE_PRECISION", "GLOG_minloglevel"):
        monkeypatch.delenv(name, raising=False)
    caffe.set_mode_cpu()
    caffe.set_random_seed(0)
    log.setLevel(logging.INFO)
    terminal.setLevel(logging.INFO)
    threads = _core.cpu_threads()
    yield
    caffe.set_num_threads(threads)


def select(name, monkeypatch):
    if name != "cpu":
        monkeypatch.setenv("CAFFE_PRECISION", name.removeprefix("gpu-"))
        caffe.set_mode_gpu()
    return name


@pytest.fixture(params=["cpu", *(f"gpu-{p}" for p in GPU_PRECISIONS[:1])])
def device(request, monkeypatch):
    """Each device that is present, in float32."""
    return select(request.param, monkeypatch)


@pytest.fixture
def real_device(device):
    """For a test whose GPU must also exist for PyTorch, or for another process."""
    if device != "cpu" and os.environ.get("EMULATE_GPU"):
        pytest.skip("the GPU is emulated")
    return device


@pytest.fixture(params=["cpu", *(f"gpu-{p}" for p in GPU_PRECISIONS)])
def tolerance(request, monkeypatch):
    """Selects each device and precision, and gives the relative error that it is allowed."""
    return 2e-3 if select(request.param, monkeypatch) == "gpu-tf32" else 1e-4


@pytest.fixture(params=["on", "off"])
def plan(request, monkeypatch):
    monkeypatch.setenv("CAFFE_PLAN", request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
