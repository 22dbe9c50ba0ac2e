"""The kernels and graph passes for real nets that only infer, against float64."""

import numpy as np
import pytest

import caffe
import reference
from caffe import layers as L
from support import assert_close, inputs, net_from

FILLERS = {"weight_filler": {"type": "xavier"}, "bias_filler": {"type": "gaussian"}}


def unchanged(top):
    return L.ReLU(top, negative_slope=1)


def convolved(net, name, x, stride=1, pad=0, group=1):
    weights, bias = (blob.data for blob in net.params[name])
    dy = np.zeros((len(x), *net.blobs[name].shape[1:]))
    return reference.convolution(
        x, weights, bias, dy, [stride] * 2, [pad] * 2, [1, 1], group, False
    )[0]


def kernels_of(net):
    return " ".join(kernel.name for kernel in net.runner.core.explain().kernels)


GATES = {
    "none": (unchanged, lambda y: y),
    "relu": (L.ReLU, lambda y: y.clip(0)),
    "leaky": (lambda top: L.ReLU(top, negative_slope=0.2), lambda y: np.maximum(y, 0.2 * y)),
    "capped": (L.ReLU6, lambda y: y.clip(0, 6)),
}


@pytest.mark.parametrize("seed", range(90))
def test_a_fused_convolution_of_random_shape(device, seed):
    rng = np.random.default_rng(seed)
    caffe.set_num_threads(1 + seed % 3)
    kind = ["direct", "squares", "depthwise"][seed // 3 % 3]
    channels, outputs = (int(rng.integers(17 if kind == "squares" else 1, 75)) for _ in "io")
    kernel = int(rng.choice({"direct": [1, 1, 2, 7], "squares": [3], "depthwise": [3, 3, 5]}[kind]))
    stride = 1 if kind == "squares" else int(rng.integers(1, 3))
    pad, group = int(rng.integers(kernel)), channels if kind == "depthwise" else 1
    x = rng.normal(0, 4, (rng.choice([1, 2, 7]), channels, *rng.integers(kernel, 24, 2)))
    outputs, (gate, gated) = outputs if group == 1 else group, GATES[rng.choice(list(GATES))]

    spec = inputs(x=x.shape)
    window = {
        "num_output": outputs,
        "kernel_size": kernel,
        "stride": stride,
        "pad": pad,
        "group": group,
    }
    spec.other = L.Convolution(unchanged(spec.x), **window, **FILLERS)
    spec.conv = L.Convolution(unchanged(spec.x), **window, **FILLERS)
    spec.norm = L.BatchNorm(spec.conv)
    spec.leak = L.PReLU(spec.norm, filler={"type": "gaussian"})
    spec.y = L.Power(unchanged(gate(L.Eltwise(spec.other, spec.leak))))
    net = net_from(spec, caffe.TEST, force_backward=False)
    mean, variance = rng.normal(size=outputs), rng.uniform(0.5, 2, outputs)
    for blob, values in zip(net.params["norm"], (mean, variance, 1), strict=True):
        blob.data[...] = values
    actual = net.forward(x=x)["y"]

    y, other = (convolved(net, name, x, stride, pad, group) for name in ("conv", "other"))
    y = (y - mean[:, None, None]) / np.sqrt(variance + 1e-5)[:, None, None]
    y = np.where(y > 0, y, y * net.params["leak"][0].data[:, None, None])
    assert_close(actual, gated(y + other), 2e-5)
    assert "Leak" not in kernels_of(net) and "NormaliseChannels" not in kernels_of(net)


@pytest.mark.parametrize(
    ("shape", "window", "kernel"),
    [
        ((1, 32, 30, 29), {"kernel_size": 3, "pad": 1}, "SquaresJob, 4 x 4"),
        ((1, 128, 6, 6), {"kernel_size": 3, "pad": 1}, "SquaresJob, 2 x 2"),
        ((1, 320, 7, 7), {"kernel_size": 1}, "DirectJob"),
        ((1, 18, 9, 16), {"kernel_size": 3, "pad": 1, "group": 18}, "DepthwiseJob"),
    ],
)
def test_each_kernel_is_reached(rng, shape, window, kernel):
    spec, x = inputs(x=shape), rng.normal(size=shape)
    spec.conv = L.Convolution(unchanged(spec.x), num_output=shape[1], **window, **FILLERS)
    spec.y = unchanged(L.ReLU(spec.conv))
    net = net_from(spec, caffe.TEST, force_backward=False)
    y = net.forward(x=x)["y"]
    assert kernel in kernels_of(net)
    assert_close(
        y, convolved(net, "conv", x, 1, window.get("pad", 0), window.get("group", 1)).clip(0), 1e-5
    )


@pytest.mark.parametrize("seed", range(12))
def test_max_pooling_without_winners(seed):
    rng = np.random.default_rng(seed)
    kernel, stride = rng.integers(1, 5, 2).tolist()
    pad, x = (
        int(rng.integers(kernel)),
        rng.normal(size=(2, rng.integers(3, 40), *rng.integers(4, 15, 2))),
    )
    spec = inputs(x=x.shape)
    spec.y = unchanged(
        unchanged(L.Pooling(unchanged(spec.x), kernel_size=kernel, stride=stride, pad=pad))
    )
    y = net_from(spec, caffe.TEST, force_backward=False).forward(x=x)["y"]
    assert_close(
        y, reference.pooling(x, 0 * y, "MAX", [kernel] * 2, [stride] * 2, [pad] * 2)[0], 1e-7
    )


def branching(spec, rng):
    """Each layer reads any earlier blob of its size, and Concats nest."""
    tops = [L.Convolution(spec.x, num_output=8, kernel_size=1, **FILLERS)]
    layers = [
        lambda a, b: L.ReLU6(L.Convolution(a, num_output=int(rng.integers(2, 20)), kernel_size=3, pad=1, **FILLERS)),
        lambda a, b: L.Convolution(a, num_output=int(rng.integers(2, 20)), kernel_size=1, **FILLERS),
        lambda a, b: L.ConvolutionDepthwise(a, kernel_size=3, pad=1, **FILLERS),
        lambda a, b: L.Pooling(a, pool=str(rng.choice(["MAX", "AVE"])), kernel_size=3, pad=1),
        lambda a, b: L.Concat(a, b),
        lambda a, b: L.Concat(b, a, tops[0]),
        lambda a, b: L.Eltwise(a, L.ConvolutionDepthwise(a, kernel_size=1, **FILLERS)),
        lambda a, b: L.Scale(a, L.Flatten(L.Pooling(a, pool="AVE", global_pooling=True)), axis=0),
        lambda a, b: L.Concat(*L.Slice(a, axis=int(axis := rng.integers(2, 4)), slice_point=1, ntop=2)[::-1], axis=int(axis)),
        lambda a, b: L.LRN(L.TanH(a)),
    ]  # fmt: skip
    for _ in range(9):
        tops.append(layers[rng.integers(len(layers))](tops[-1], tops[rng.integers(len(tops))]))
    spec.inner = tops[4]
    spec.y = L.Pooling(L.Concat(tops[-1], tops[3]), pool="AVE", kernel_size=4, stride=4)


@pytest.mark.parametrize("seed", range(16))
def test_joining_in_place_and_grouping_items_change_nothing(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    caffe.set_num_threads(1 + seed % 2)
    is_large = seed < 6
    spec = inputs(x=(x := rng.normal(size=(31, 3, 60, 52) if is_large else (2, 3, 9, 7))).shape)
    branching(spec, rng)
    planned = net_from(spec, caffe.TEST, force_backward=False)
    monkeypatch.setenv("CAFFE_PLAN", "off")
    (literal := net_from(spec, caffe.TEST, force_backward=False)).share_with(planned)
    assert_close(planned.forward(x=x)["y"], literal.forward(x=x)["y"], 2e-5)
    passes = planned.runner.core.explain().passes
    assert ("group_items" in passes) == is_large
    assert_close(planned.blobs["inner"].data, literal.blobs["inner"].data, 2e-5)


def test_a_concat_of_convolutions_copies_nothing(rng):
    spec = inputs(x=(1, 3, 8, 8))
    parts = [
        L.ReLU(L.Convolution(spec.x, num_output=n, kernel_size=1, **FILLERS)) for n in (5, 9, 16)
    ]
    spec.y = L.Pooling(L.Concat(L.Concat(*parts[:2]), parts[2]), kernel_size=2)
    (net := net_from(spec, caffe.TEST, force_backward=False)).forward()
    assert "CopyRows" not in kernels_of(net)
