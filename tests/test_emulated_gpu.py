"""A sample of the GPU tests under the emulator. EMULATE_GPU=1 runs them all that way."""

import os

import pytest

from support import ROOT, run_python

SAMPLES = {
    "attention": "random_shape and on-2-True",
    "products": "wide and gpu-tf32 and (settings0 or settings2)",
    "toolbox": "test_batch_norm and on-shape0-WHITEN",
    "recovery": "divergence and 1-False",
}


@pytest.mark.skipif("EMULATE_GPU" in os.environ, reason="this is the emulated run")
@pytest.mark.parametrize("name", SAMPLES)
def test_sample(name):
    pytest.importorskip("cuda.bindings")
    result = run_python(
        "-m",
        "pytest",
        ROOT / f"tests/test_{name}.py",
        "-k",
        f"gpu and {SAMPLES[name]}",
        "-p",
        "no:cacheprovider",
        EMULATE_GPU="1",
    )
    assert result.returncode == 0, result.stdout
