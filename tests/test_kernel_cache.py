"""The GPU compiler, which needs NVRTC but no GPU."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import caffe
import reference
from caffe import _core, device
from support import ROOT, assert_close, run_python, single_layer

nvrtc = pytest.importorskip("caffe.nvrtc")


def test_a_damaged_entry_is_rebuilt(monkeypatch):
    monkeypatch.setenv("CAFFE_KERNEL_DIR", "kernels")
    compiler, source = nvrtc.Compiler(80), 'extern "C" __global__ void wave(float* p) { *p = 1; }'
    (image,) = compiler([source])
    (entry,) = Path("kernels").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:100])
    assert compiler([source]) == [image]
    assert entry.read_bytes() == whole


@pytest.mark.skipif(not device.has_gpu(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", [75, 80])
def test_code_for_older_gpus_runs(architecture, monkeypatch, rng):
    if device.gpu_properties(0).architecture < architecture:
        pytest.skip("this GPU is older")
    target = _core.GpuProperties("older", architecture, 40, 1 << 33, 64 << 10)
    backend = _core.cuda_backend(0, target, False, nvrtc.Compiler(architecture, ptx=True))
    monkeypatch.setattr(caffe.device, "backend", lambda: backend)
    x, dy = rng.normal(size=(3, 12, 6, 6)), rng.normal(size=(3, 24, 4, 4))
    net = single_layer("QuaternionConvolution", x.shape, num_output=6, kernel_size=3)
    weights, bias = net.params["layer"]
    y, dx, dw, _ = reference.convolution(
        x, weights.data, bias.data, dy, [1, 1], [0, 0], [1, 1], 1, True
    )
    assert_close(net.forward(x=x)["y"], y)
    assert_close(net.backward(y=dy)["x"], dx)
    assert_close(weights.diff, dw)


def test_two_processes_share_a_cache_and_rebuild_a_damaged_plugin(tmp_path):
    script = f"import caffe; print(*caffe.load_plugin('{ROOT}/examples/softsign.cpp'))"

    def load(_):
        return run_python("-c", script, CAFFE_KERNEL_DIR=str(tmp_path / "cache")).stdout

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(load, range(2))) == ["Softsign\n"] * 2
    (library,) = tmp_path.glob("cache/*/*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert load(0) == "Softsign\n"
