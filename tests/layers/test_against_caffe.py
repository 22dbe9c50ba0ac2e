"""Every layer and solver against results recorded from BVLC Caffe, and finite differences."""

import numpy as np
import pytest

import caffe
import cases
from files import write_files
from support import ROOT, assert_close

with np.load(ROOT / "tests" / "bvlc" / "recorded.npz") as archive:
    RECORDED = {}
    for key, values in archive.items():
        RECORDED.setdefault(key.split("/")[0], {})[key.split("/")[1]] = values

TYPES = caffe.layer_type_list()
NOT_IN_CAFFE_1 = {"AxialAttention", "Clip", "Swish", "ModReLU", "PHM", "PHMConvolution"} | {
    name for name in TYPES if "Q" in name
}
NOT_IN_CAFFE_1 |= {c.type for c in cases.FORK_LAYERS}


@pytest.fixture(autouse=True)
def files(clean_state):
    write_files()


def test_every_layer_has_a_case():
    layers = cases.names()
    recorded = {layers[name].type if name in layers else name.split()[0] for name in RECORDED}
    assert set(TYPES) - recorded == NOT_IN_CAFFE_1 | {"Silence"}  # which is in the case of Input
    without_bottoms = {name.split()[0] for name in cases.SOURCES}
    assert set(TYPES) - {c.type for c in cases.LAYERS} == without_bottoms | {
        "HDF5Output",
        "Silence",
    }
    assert RECORDED.keys() == cases.jobs(caffe).keys() - {
        name for name, c in layers.items() if c.type in NOT_IN_CAFFE_1
    }


@pytest.mark.parametrize("name", RECORDED)
def test_matches_caffe(name, device, plan):
    if name.split()[0] == "Data":
        pytest.importorskip("lmdb")
    results = cases.jobs(caffe)[name]()
    assert results.keys() == RECORDED[name].keys()
    for key, expected in RECORDED[name].items():
        if name in cases.SOLVERS:
            np.testing.assert_allclose(results[key], expected, rtol=0, atol=1e-5)
        else:
            assert_close(results[key], expected, 1e-5)


@pytest.mark.parametrize(
    "name", [name for name, c in cases.names().items() if cases.has_gradient(c)]
)
def test_gradient_matches_finite_differences(name, device):
    case = cases.names()[name]
    net, weights = cases.build(caffe, case)
    if case.type in ("LSTM", "RNN") and case.tops == 1:
        net.blobs["b1"].data[0] = 0  # or each pass would start from the state of the last
    net.forward()
    cases.backward(net, weights)
    step = 1e-3
    for blob in (
        b
        for name, blobs in net.params.items()
        for i, b in enumerate(blobs)
        if cases.is_learned(case, name, i)
    ):
        numeric = np.zeros(blob.count)
        for i, value in enumerate(blob.data.ravel().copy()):
            for sign in (1, -1):
                blob.data.flat[i] = value + sign * step
                outputs = net.forward()
                terms = np.concatenate([np.ravel(outputs[y] * w) for y, w in weights.items()])
                numeric[i] += sign * terms.sum() / (2 * step)
            blob.data.flat[i] = value
        # What rounding the outputs to float32 can leave in the differences.
        noise = np.linalg.norm(terms) * np.finfo(np.float32).eps / step * np.sqrt(blob.count)
        assert np.linalg.norm(blob.diff.ravel() - numeric) < 1e-3 * np.linalg.norm(numeric) + noise
