"""PHM against Kronecker products in float64, and against QFC."""

import numpy as np
import pytest

import caffe
from caffe import layers as L
from support import GAUSSIAN, assert_close, inputs, net_from, single_layer, solver_from


@pytest.mark.parametrize("seed", range(8))
def test_random_shape(seed, tolerance, plan):
    rng = np.random.default_rng(seed)
    n, (items, rows, channels) = 1 + seed, map(int, rng.integers(1, 20, 3))
    image = (2, 3) if seed % 2 else ()
    net = single_layer("PHM", (items, channels * n, *image), n=n, num_output=rows * n)
    x, dy = (rng.normal(size=net.blobs[name].shape) for name in "xy")
    y, dx = net.forward(x=x)["y"], net.backward(y=dy)["x"]

    rule, weights, bias = net.params["layer"]
    a, s = rule.data.astype(float), weights.data.astype(float).reshape(n, rows, channels, -1)
    planes = [sum(np.kron(s[t, ..., i], a[t]) for t in range(n)) for i in range(s.shape[-1])]
    matrix = np.stack(planes, -1).reshape(rows * n, -1)
    gradient = (dy.T @ x.reshape(items, -1)).reshape(rows, n, channels, n, -1)
    assert_close(y, x.reshape(items, -1) @ matrix.T + bias.data, tolerance)
    assert_close(dx, (dy @ matrix).reshape(x.shape), tolerance)
    assert_close(rule.diff, np.einsum("apcqi,taci->tpq", gradient, s), tolerance)
    assert_close(weights.diff.ravel(), np.einsum("apcqi,tpq->taci", gradient, a).ravel(), tolerance)
    assert_close(bias.diff, dy.sum(0), tolerance)


def test_hamiltons_rule_trains_like_qfc(device, plan, rng):
    spec = inputs(x=(5, 8, 2, 3), target=(5, 12))
    spec.flat = L.Flatten(spec.x)
    spec.phm = L.PHM(spec.flat, num_output=12, bias_term=False, param={"lr_mult": 0})
    spec.qfc = L.QFC(spec.flat, num_output=3, bias_term=False, weight_filler=GAUSSIAN)
    spec.first, spec.second = (L.EuclideanLoss(y, spec.target) for y in (spec.phm, spec.qfc))
    solver = solver_from(spec, 'base_lr: 0.01 momentum: 0.9 lr_policy: "fixed" iter_size: 2')
    net = solver.net
    (rule, weights), (quaternions,) = net.params["phm"], net.params["qfc"]
    i = [[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 0, -1], [0, 0, 1, 0]]
    j = [[0, 0, -1, 0], [0, 0, 0, 1], [1, 0, 0, 0], [0, -1, 0, 0]]
    rule.data[...] = np.eye(4), i, j, np.matmul(i, j)

    def components():
        return quaternions.data.reshape(3, 2, 4, 6).transpose(2, 0, 1, 3).reshape(4, 3, 12)

    weights.data[...] = components()
    for name in ("x", "target"):
        net.blobs[name].data[...] = rng.normal(size=net.blobs[name].shape)
    solver.step(3)
    assert_close(net.blobs["phm"].data, net.blobs["qfc"].data)
    assert_close(weights.data, components())


def test_size_and_starting_variance(rng):
    net = single_layer("PHM", (64, 1024), num_output=1000)
    assert sum(blob.count for blob in net.params["layer"]) == 257_064
    assert net.forward(x=rng.normal(size=(64, 1024)))["y"].var() == pytest.approx(1 / 3, rel=0.3)


@pytest.mark.parametrize(("n", "outputs"), [(0, 8), (3, 9), (4, 10)])
def test_n_must_divide_both_sides(n, outputs):
    spec = inputs(x=(2, 8))
    spec.y = L.PHM(spec.x, n=n, num_output=outputs)
    with pytest.raises(caffe.Error, match=f"n = {n} must divide"):
        net_from(spec)
