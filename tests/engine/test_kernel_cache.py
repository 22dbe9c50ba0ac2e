"""The GPU compiler, which needs NVRTC but no GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import caffe
import reference
from caffe import _core
from caffe.engine import device, kernel_cache
from cards import CARDS
from support import ROOT, assert_close, run_python, single_layer, write

nvrtc = pytest.importorskip("caffe.engine.nvrtc")


def test_a_damaged_entry_is_rebuilt(monkeypatch):
    monkeypatch.setenv("CAFFE_KERNEL_DIR", "kernels")
    compiler, source = nvrtc.Compiler(80), 'extern "C" __global__ void stage(float* p) { *p = 1; }'
    (image,) = compiler([source])
    (entry,) = Path("kernels").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(whole[:100])
    assert compiler([source]) == [image]
    assert entry.read_bytes() == whole


def test_the_least_recently_used_kernels_go_and_nothing_else(monkeypatch):
    monkeypatch.setenv("CAFFE_KERNEL_DIR", ".")
    monkeypatch.setattr(kernel_cache, "MOST_BYTES", 16_000)
    Path("notes.txt").write_bytes(bytes(20_000))
    cache, keys = kernel_cache.KernelCache(), [f"{i:064x}" for i in range(40)]
    for age, key in enumerate(keys):
        cache.put(key, bytes(968))
        os.utime(key, (age, age))
        assert cache.get(keys[0])
        assert sum(path.stat().st_size for path in Path().glob("0*")) <= 16_000
    kept = [key for key in keys if cache.get(key)]
    assert len(kept) >= 15
    assert kept == [keys[0], *keys[1 - len(kept) :]]
    assert Path("notes.txt").exists()


@pytest.mark.skipif("EMULATE_GPU" in os.environ, reason="the emulator has its own compiler")
def test_a_card_that_nvrtc_does_not_know_gets_ptx(monkeypatch):
    monkeypatch.setenv("CAFFE_KERNEL_DIR", "kernels")
    source = 'extern "C" __global__ void stage() {}'
    assert nvrtc.Compiler(90)([source])[0].startswith(b"\x7fELF")
    assert b".target sm_90" in nvrtc.Compiler(97)([source])[0]
    assert b".entry stage" in nvrtc.Compiler(990)([source])[0]


@pytest.mark.skipif(not device.has_gpu(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", [75, 80])
def test_code_for_older_gpus_runs(architecture, monkeypatch, rng):
    if device.gpu_properties(0).architecture < architecture:
        pytest.skip("this GPU is older")
    target = _core.GpuProperties(CARDS["T4"])
    target.architecture = architecture
    backend = _core.cuda_backend(0, target, False, nvrtc.Compiler(architecture, ptx=True))
    monkeypatch.setattr(caffe.engine.device, "backend", lambda: backend)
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


def test_a_plugin_follows_its_headers_also_without_a_cache():
    Path("layers").mkdir()
    source = (ROOT / "examples/softsign.cpp").read_text()
    write("layers/own.cpp", '#include "../scale.hpp"\n' + source)
    write("scale.hpp", "")
    code, cache = "import caffe; print(caffe.load_plugin('layers/own.cpp'))", "kernels"
    assert "Softsign" in run_python("-c", code, CAFFE_KERNEL_DIR=cache).stdout
    write("scale.hpp", "#error edited")
    for folder in (cache, "scale.hpp/kernels"):
        assert "#error edited" in run_python("-c", code, CAFFE_KERNEL_DIR=folder).stderr
