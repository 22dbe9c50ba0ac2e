"""The fillers' statistics against their definitions."""

import numpy as np
import pytest

import caffe
from support import single_layer

# Layer, bottom, settings, and n_in and n_out in quaternions.
LAYERS = [
    ("QuaternionConvolution", (1, 160, 5, 5), {"num_output": 60, "kernel_size": 5}, 1000, 1500),
    ("QFC", (1, 200, 2, 3), {"num_output": 200}, 300, 200),
    ("QIP", (1, 200, 2, 3), {"num_output": 200}, 300, 200),
]


def draw(kind, shape, settings, filler):
    """The weights as (4, count) components."""
    weights = single_layer(kind, shape, **settings, weight_filler=filler).params["layer"][0].data
    return np.moveaxis(weights.reshape(len(weights), shape[1] // 4, 4, -1), 2, 0).reshape(4, -1)


def assert_same_distribution(sample, expected):
    """A two-sample Kolmogorov-Smirnov test at about the 0.01% level."""
    sample, expected = np.sort(sample, axis=None), np.sort(expected, axis=None)
    gap = np.searchsorted(expected, sample) / expected.size - np.arange(sample.size) / sample.size
    assert np.abs(gap).max() < 2.2 * np.sqrt(1 / sample.size + 1 / expected.size)


@pytest.mark.parametrize(("kind", "shape", "settings", "n_in", "n_out"), LAYERS)
@pytest.mark.parametrize("filler", ["qhe", "qxavier", None])
def test_algorithm_1(filler, kind, shape, settings, n_in, n_out, rng):
    q = draw(kind, shape, settings, {"type": filler} if filler else {})
    count = q.shape[1]
    sigma = (2 * (n_in + n_out if filler == "qxavier" else n_in)) ** -0.5
    assert_same_distribution(np.linalg.norm(q, axis=0), sigma * np.sqrt(rng.chisquare(4, count)))
    sine = np.linalg.norm(q[1:], axis=0) * np.sign(q[1])
    assert_same_distribution(np.arctan2(sine, q[0]), rng.uniform(-np.pi, np.pi, count))
    axes = rng.uniform(size=(3, count))
    for ours, expected in zip(q[1:] / sine, axes / np.linalg.norm(axes, axis=0), strict=True):
        assert_same_distribution(ours, expected)


@pytest.mark.parametrize(("kind", "shape", "settings", "n_in", "n_out"), LAYERS)
def test_channelwise(kind, shape, settings, n_in, n_out, rng):
    q = draw(kind, shape, settings, {"type": "channelwise_xavier"})
    assert_same_distribution(q, rng.uniform(-1, 1, q.shape) * np.sqrt(6 / (n_in + n_out)))
    q = draw(kind, shape, settings, {"type": "channelwise_he"})
    assert_same_distribution(q, rng.normal(0, np.sqrt(2 / n_in), q.shape))
    np.testing.assert_allclose(np.corrcoef(q), np.eye(4), atol=0.02)


def weights_of(filler, kernel=3):
    net = single_layer(
        "Convolution", (1, 50, 4, 4), num_output=200, kernel_size=kernel, weight_filler=filler
    )
    return net.params["layer"][0].data


@pytest.mark.parametrize(("norm", "fan"), [("FAN_IN", 450), ("FAN_OUT", 1800), ("AVERAGE", 1125)])
def test_xavier_and_msra(norm, fan, rng):
    w = weights_of({"type": "xavier", "variance_norm": norm})
    assert_same_distribution(w, rng.uniform(-1, 1, w.size) * np.sqrt(3 / fan))
    w = weights_of({"type": "msra", "variance_norm": norm})
    assert_same_distribution(w, rng.normal(0, np.sqrt(2 / fan), w.size))


def test_other_caffe_fillers(rng):
    assert not weights_of({}).any()
    assert (weights_of({"value": 2}) == 2).all()
    assert_same_distribution(
        weights_of({"type": "uniform", "min": -1, "max": 3}), rng.uniform(-1, 3, 10**5)
    )
    assert_same_distribution(
        weights_of({"type": "gaussian", "mean": 1, "std": 2}), rng.normal(1, 2, 10**5)
    )
    assert (weights_of({"type": "gaussian", "sparse": 20}) != 0).mean() == pytest.approx(
        0.1, abs=0.005
    )
    w = weights_of({"type": "positive_unitball"})
    assert w.min() > 0
    np.testing.assert_allclose(w.sum((1, 2, 3)), 1, rtol=1e-5)
    for tent in ([0.5, 1, 0.5], [0.25, 0.75, 0.75, 0.25]):
        np.testing.assert_allclose(
            weights_of({"type": "bilinear"}, len(tent))[7, 3], np.outer(tent, tent)
        )


def test_a_seed_fixes_the_weights():
    draws = []
    for seed in (1, 1, 2):
        caffe.set_random_seed(seed)
        draws.append(weights_of({"type": "msra"}))
    assert (draws[0] == draws[1]).all()
    assert (draws[0] != draws[2]).mean() > 0.99
