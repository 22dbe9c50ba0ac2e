"""Attention, the batched product, the norms, GELU and pooling over 1 and 3 axes, in float64."""

import math

import numpy as np
import pytest

import caffe
import reference
from caffe import layers as L
from caffe.cli.describe import multiply_adds
from sequence_reference import assert_follows, attention, net_of, randomise
from support import assert_close, inputs, net_from, single_layer


def assert_defined(kind, arrays, define, rng, tolerance=1e-4, fixed=(), **settings):
    randomise(net := net_of(kind, arrays, fixed=fixed, **settings), rng)
    assert_follows(net, arrays, lambda x, blobs: [define(*x, *blobs)], rng, tolerance, fixed)


@pytest.mark.parametrize("projection", ["QUATERNION", "PHM", "REAL"])
@pytest.mark.parametrize(("memory", "causal", "time_first", "limits"), [
    (False, False, False, ""),
    (False, True, True, "lengths"),
    (True, False, False, "keys lengths"),
    (True, True, True, "pairs"),
    (False, False, False, "shared"),
])  # fmt: skip
def test_attention(projection, memory, causal, time_first, limits, tolerance, plan, rng):
    order, limits = (1, 0, 2) if time_first else (0, 1, 2), limits.split()

    def draw(items, steps, keys):
        keys = keys if memory else steps
        shapes = [(items, steps, 24), (items, keys, 8)][: 1 + memory]
        masks = {
            "keys": (items, keys),
            "pairs": (items, 3, steps, keys),
            "shared": (1, 1, steps, keys),
        }
        return [rng.normal(size=shape).transpose(order) for shape in shapes] + [
            rng.random(masks[x]) < 0.7 if x in masks else np.resize([keys, 0, 1], items)
            for x in limits
        ]

    def define(arrays, blobs):
        x, source = (arrays[i].transpose(order) for i in (0, memory))
        allowed = np.tri(x.shape[1], source.shape[1]) if causal else 1
        for kind, given in zip(limits, arrays[1 + memory :], strict=True):
            given = np.arange(source.shape[1]) < given[:, None] if kind == "lengths" else given
            allowed = allowed * (given[:, None, None] if given.ndim == 2 else given)
        y, weights = attention(x, source if memory else None, blobs, 3, projection, allowed)
        return [y.transpose(order), weights]

    fixed, first = range(1 + memory, 4), draw(4, 5, 19)
    settings = {"heads": 3, "causal": causal, "time_first": time_first, "bias_term": not causal}
    net = net_of("MultiHeadAttention", first, 2, fixed, projection=projection, **settings)
    randomise(net, rng)
    for arrays in (first, draw(1, 1, 1), draw(2, 35, 3)):
        assert_follows(net, arrays, define, rng, 2 * tolerance, fixed, weighted=1)


def test_attention_is_pytorchs(rng):
    torch = pytest.importorskip("torch")
    x, mask = rng.normal(size=(2, 5, 6)).astype("f"), np.array([[1, 1, 0, 1, 0], [1] * 5])
    net = net_of("MultiHeadAttention", [x, mask], fixed=[1], heads=2, projection="REAL")
    randomise(net, rng)
    peer = torch.nn.MultiheadAttention(6, 2, batch_first=True)
    for theirs, ours in zip(peer.parameters(), net.params["layer"], strict=True):
        theirs.data = torch.tensor(ours.data)
    y, _ = peer(*[torch.tensor(x)] * 3, key_padding_mask=torch.tensor(mask == 0))
    assert_close(net.forward(x0=x, x1=mask)["y0"], y.detach().numpy())


def test_attention_takes_large_scores_and_passes_nan_on(device, rng):
    x = rng.normal(size=(2, 20, 8)) * 1e3
    x[1, 3, 0] = np.nan
    outputs = net_of("MultiHeadAttention", [x], 2).forward(x0=x)
    assert_close(outputs["y1"][0].sum(2), np.ones((1, 20)))
    assert np.isnan(outputs["y0"][1]).all()


@pytest.mark.parametrize(("kind", "shapes", "settings", "message"), [
    ("MultiHeadAttention", [(2, 3, 8)], {"heads": 3}, "heads = 3 must divide"),
    ("MultiHeadAttention", [(2, 3, 6)], {}, "has 6 channels"),
    ("MultiHeadAttention", [(2, 3, 6)], {"projection": "PHM"}, "n = 4 must divide"),
    ("MultiHeadAttention", [(2, 3, 8)], {"phm_param": {"n": 2}}, "needs projection: PHM"),
    ("MultiHeadAttention", [(2, 3, 8), (3, 3, 8)], {}, "but the memory has 3"),
    ("MultiHeadAttention", [(2, 3, 8), (3, 3)], {}, "neither a length for each item nor a mask"),
    ("MultiHeadAttention", [(2, 3, 8), (2, 3), (2, 3)], {}, "only one mask"),
    ("MatMul", [(2, 3), (2, 3)], {}, "3 columns, but the second has 2 rows"),
    ("MatMul", [(2, 3, 3), (1, 3, 3)], {}, "agree before it"),
    ("GroupNorm", [(2, 6, 3)], {"group": 4}, "group 4 must divide"),
    ("LayerNorm", [(2, 6)], {"eps": 0}, "eps must be positive"),
    ("Pooling", [(2, 6)], {"kernel_size": 1}, "a length or a volume"),
    ("Pooling", [(1, 1, 4, 4)], {"kernel_size": 2, "kernel_d": 2}, "kernel_d needs a bottom with 3"),
    ("Pooling", [(1, 1, 4, 4, 4)], {"kernel_h": 2, "kernel_w": 2}, "kernel_d is missing"),
])  # fmt: skip
def test_refuses(kind, shapes, settings, message):
    with pytest.raises(caffe.Error, match=message):
        net_of(kind, list(map(np.ones, shapes)), **settings)


@pytest.mark.parametrize("turns", list(np.ndindex(2, 2)))
@pytest.mark.parametrize("sizes", [(1, 1, 1), (7, 33, 17), (64, 16, 32), (301, 41, 395)])
def test_mat_mul(sizes, turns, tolerance, rng):
    rows, columns, terms = sizes
    batch = (2, 3) if rows < 100 else ()
    shapes = (rows, terms)[:: 1 - 2 * turns[0]], (terms, columns)[:: 1 - 2 * turns[1]]

    def define(a, b):
        return (a.swapaxes(-1, -2) if turns[0] else a) @ (b.swapaxes(-1, -2) if turns[1] else b)

    arrays = [rng.normal(size=batch + shape) for shape in shapes]
    settings = {"transpose_a": bool(turns[0]), "transpose_b": bool(turns[1])}
    assert_defined("MatMul", arrays, define, rng, tolerance, **settings)


@pytest.mark.parametrize("time_first", [False, True])
def test_sequence_mean(time_first, device, rng):
    def define(x, lengths):
        rows = x.swapaxes(0, 1) if time_first else x
        return np.array(
            [row[: int(n)].sum(0) / max(n, 1) for row, n in zip(rows, lengths, strict=True)]
        )

    arrays = [rng.normal(size=(5, 3, 19) if time_first else (3, 5, 19)), [5, 0, 2]]
    assert_defined("SequenceMean", arrays, define, rng, fixed=[1], time_first=time_first)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(approximate, device, rng):
    def define(x):
        if approximate:
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))

    assert_defined("GELU", [np.linspace(-12, 12, 301)], define, rng, 1e-6, approximate=approximate)
    x = np.array([-1e30, -20, -4, -1, -1e-3, 0, 1e-3, 1, 4, 20, 1e30])
    y = single_layer("GELU", x.shape, approximate=approximate).forward(x=x)["y"]
    np.testing.assert_allclose(y, define(x), rtol=1e-6, atol=1e-6)


def standardised(rows):
    return (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((3, 5, 37), -1), ((70, 4), 1), ((2, 3, 4, 5), 2)])
def test_layer_norm(shape, axis, affine, device, plan, rng):
    def define(x, scale=1, shift=0):
        return standardised(x.reshape(*shape[:axis], -1)).reshape(shape) * scale + shift

    arrays = [rng.normal(50, size=shape)]
    assert_defined("LayerNorm", arrays, define, rng, axis=axis, affine=affine)


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(("shape", "groups"), [((3, 18, 9, 11), 3), ((17, 40), 2), ((2, 5, 7), 5)])
def test_group_norm(shape, groups, affine, device, plan, rng):
    def define(x, *blobs):
        y = standardised(x.reshape(len(x), groups, -1)).reshape(shape)
        return (y.swapaxes(1, -1) * blobs[0] + blobs[1]).swapaxes(1, -1) if blobs else y

    arrays = [rng.normal(50, size=shape)]
    assert_defined("GroupNorm", arrays, define, rng, group=groups, affine=affine)


@pytest.mark.parametrize("kind", ["GELU", "GroupNorm", "LayerNorm", "QuaternionNormalize"])
def test_in_place_between_fused_neighbours(kind, device, plan, rng):
    x, dy, results = *rng.normal(size=(2, 3, 8, 4, 5)), []
    for in_place in (False, True):
        spec = inputs(x=x.shape)
        spec.before = L.ReLU(spec.x, negative_slope=0.5)
        spec.layer = getattr(L, kind)(spec.before, in_place=in_place)
        spec.y = L.Power(L.ReLU(spec.layer, in_place=in_place), scale=2)
        net = net_from(spec)
        results.append([net.forward(x=x)["y"].copy(), net.backward(y=dy)["x"].copy()])
    assert_close(*results)


def pooled(x, method, kernel, stride, pad):
    axes = list(zip(x.shape[2:], kernel, stride, pad, strict=True))
    y = np.zeros([*x.shape[:2], *(reference.pooled_size(*axis, any(pad)) for axis in axes)])
    for at in np.ndindex(y.shape[2:]):
        spans = [
            (o * s - p, min(o * s - p + k, n + p)) for o, (n, k, s, p) in zip(at, axes, strict=True)
        ]
        values = x[..., *(slice(max(a, 0), b) for a, b in spans)].reshape(*x.shape[:2], -1)
        keys = (
            np.repeat((reference.split(values, 4) ** 2).sum(0), 4, 1)
            if method == "NORM"
            else values
        )
        largest = np.take_along_axis(values, keys.argmax(2)[..., None], 2)[..., 0]
        y[..., *at] = (
            values.sum(2) / math.prod(b - a for a, b in spans) if method == "AVE" else largest
        )
    return y


@pytest.mark.parametrize("method", ["AVE", "MAX", "NORM"])
@pytest.mark.parametrize(("image", "settings", "window"), [
    ((11,), {"kernel_size": 3, "stride": 2, "pad": 1}, ([3], [2], [1])),
    ((9,), {"kernel_size": 2}, ([2], [1], [0])),
    ((300,), {"global_pooling": True}, ([300], [1], [0])),
    ((4, 5, 6), {"kernel_size": 3, "stride": 2, "pad": 1}, ([3] * 3, [2] * 3, [1] * 3)),
    ((5, 4, 7), {"kernel_d": 2, "kernel_h": 1, "kernel_w": 3, "stride": 2, "stride_d": 3, "pad_d": 1}, ([2, 1, 3], [3, 2, 2], [1, 0, 0])),
    ((2, 3, 4), {"global_pooling": True}, ([2, 3, 4], [1] * 3, [0] * 3)),
])  # fmt: skip
def test_pooling(image, settings, window, method, device, plan, rng):
    kind, pool = ("QuaternionPooling", "MAX") if method == "NORM" else ("Pooling", method)
    arrays = [rng.normal(size=(2, 12, *image))]
    assert_defined(kind, arrays, lambda x: pooled(x, method, *window), rng, pool=pool, **settings)


@pytest.mark.parametrize("image", [(10,), (6, 6, 6)])
def test_the_plan_keeps_a_mean_after_a_convolution_right(image, device, rng):
    spec = inputs(x=(2, 4, *image))
    spec.product = L.QuaternionConvolution(L.TanH(spec.x), num_output=2, kernel_size=3)
    spec.y = L.Pooling(spec.product, pool="AVE", kernel_size=2, stride=2)
    net, axes = net_from(spec), len(image)
    y = net.forward(x=rng.normal(size=(2, 4, *image)))["y"].copy()
    window = [2] * axes, [2] * axes, [0] * axes
    assert_close(y, pooled(net.blobs["product"].data, "AVE", *window))


@pytest.mark.parametrize(("kind", "shapes", "settings", "count"), [
    ("QuaternionLSTM", [(2, 5, 8)], {"num_output": 3, "bidirectional": True}, 10 * 2 * 48 * (8 + 12)),
    ("MultiHeadAttention", [(2, 5, 8), (2, 7, 4)], {}, 2 * 10 * 64 + 2 * 14 * 32 + 2 * 10 * 7 * 8),
    ("MatMul", [(2, 5, 3), (2, 5, 4)], {"transpose_a": True}, 2 * 3 * 4 * 5),
    ("PHM", [(2, 5, 8)], {"num_output": 4, "axis": 2}, 10 * 8 * 4),
])  # fmt: skip
def test_summary_counts_the_products(kind, shapes, settings, count):
    graph = net_of(kind, list(map(np.ones, shapes)), **settings).graph
    assert sum(multiply_adds(graph, node) for node in graph.nodes) == count
