"""Quaternion batch norm and the smaller quaternion layers, against float64."""

import numpy as np
import pytest

import caffe
from caffe import layers as L
from support import assert_close, inputs, net_from, single_layer

UPPER = np.triu_indices(4)


def by_channel(x):
    """(quaternion channels, 4, everything else)"""
    return np.moveaxis(x, 1, 0).reshape(x.shape[1] // 4, 4, -1).astype(float)


def covariance(q):
    centred = q - q.mean(2, keepdims=True)
    return centred @ centred.swapaxes(1, 2) / q.shape[2]


def symmetric(packed):
    full = np.zeros((len(packed), 4, 4))
    full[:, *UPPER] = full[:, *UPPER[::-1]] = packed
    return full


def normalised(q, scale, shift, mean, variance):
    centred = q - mean.reshape(-1, 4, 1)
    if scale.ndim == 1:
        result = (
            centred * (scale / np.sqrt(np.trace(variance, axis1=1, axis2=2) + 1e-4))[:, None, None]
        )
    else:
        result = symmetric(scale) @ np.linalg.solve(
            np.linalg.cholesky(variance + 1e-4 * np.eye(4)), centred
        )
    return result + shift.reshape(-1, 4, 1)


def correlated(rng, shape, spread):
    """Each quaternion's components are one signal, some noise and an offset."""
    signal = np.repeat(rng.normal(size=(shape[0], shape[1] // 4, *shape[2:])), 4, 1)
    gains, offsets = rng.uniform(0.5, 2, (2, shape[1], *[1] * (len(shape) - 2)))
    return (signal * gains + spread * rng.normal(size=shape) + 10 * offsets).astype(np.float32)


@pytest.mark.parametrize("mode", ["WHITEN", "SHARED_VARIANCE"])
@pytest.mark.parametrize("shape", [(3, 20, 5, 7), (40, 4), (2, 36, 50)])
def test_batch_norm(mode, shape, device, plan, rng):
    net = single_layer("QuaternionBatchNorm", shape, mode=mode)
    blobs, x, dy = net.params["layer"], correlated(rng, shape, 0.5), rng.normal(size=shape)
    for blob in blobs[:2]:
        blob.data[...] = rng.normal(size=blob.shape)
    values = [by_channel(x), *(blob.data.astype(float) for blob in blobs[:2])]

    def forward(q, scale, shift):
        return normalised(q, scale, shift, q.mean(2), covariance(q))

    assert_close(by_channel(net.forward(x=x)["y"]), forward(*values))
    gradients = [by_channel(net.backward(y=dy)["x"]), blobs[0].diff, blobs[1].diff]
    for index, gradient in enumerate(gradients):
        for direction in (gradient.astype(float), rng.normal(size=gradient.shape)):
            step = 1e-5 * direction / np.linalg.norm(direction)
            ends = [
                forward(*(v + s * step if i == index else v for i, v in enumerate(values)))
                for s in (1, -1)
            ]
            assert abs(
                ((ends[0] - ends[1]) * by_channel(dy)).sum() / 2 - (gradient * step).sum()
            ) < 1e-9 * np.linalg.norm(gradient)

    second = correlated(rng, shape, 1)
    net.forward(x=second)
    tested = caffe.Net("net.prototxt", caffe.TEST)
    tested.share_with(net)
    first, second = by_channel(x), by_channel(second)
    mean, variance = ((0.9 * f(first) + f(second)) / 1.9 for f in (lambda q: q.mean(2), covariance))
    assert_close(by_channel(tested.forward(x=x)["y"]), normalised(*values, mean, variance))


def test_batch_norm_whitens_strongly_correlated_input(device, rng):
    x = correlated(rng, (16, 8, 20, 20), 0.05)
    y = (
        by_channel(single_layer("QuaternionBatchNorm", x.shape).forward(x=x)["y"]) * 2
    )  # its scale is 1/2
    q = by_channel(x)
    assert np.corrcoef(q[0])[0, 1] > 0.99
    centred = q - q.mean(2, keepdims=True)
    applied = y @ np.linalg.pinv(centred)
    whitened = applied @ (covariance(q) + 1e-4 * np.eye(4)) @ applied.swapaxes(1, 2)
    np.testing.assert_allclose(whitened, [np.eye(4)] * 2, atol=1e-3)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("real_part", ["ZERO", "LUMINANCE"])
def test_batch_norm_stays_finite_on_grey_images(channels, real_part, device, rng):
    spec = inputs(x=(8, channels, 9, 9))
    spec.y = L.QuaternionBatchNorm(L.ToQuaternion(spec.x, real_part=real_part))
    net = net_from(spec)
    y = net.forward(x=rng.integers(0, 256, (8, 1, 9, 9)).repeat(channels, 1))["y"]
    assert np.abs(y).max() < 10
    assert np.isfinite(net.backward(y=rng.normal(size=y.shape))["x"]).all()


@pytest.mark.parametrize("shape", [(5, 4), (2, 20, 3, 5), (3, 84, 7)])
def test_norm_and_mod_relu(shape, device, plan, rng):
    x, dy = rng.normal(size=(2, *shape))
    x[0, :4] = 0
    q, dq = by_channel(x), by_channel(dy)
    norm = np.linalg.norm(q, axis=1, keepdims=True)
    unit = q / np.maximum(norm, 1e-30)

    net = single_layer("QuaternionNorm", shape)
    assert_close(by_channel(net.forward(x=x)["y"].repeat(4, 1))[:, :1], norm)
    assert_close(by_channel(net.backward(y=dy[:, ::4])["x"]), unit * dq[:, :1])

    net = single_layer(
        "ModReLU",
        shape,
        bias_filler={"type": "uniform", "min": -2.5, "max": -1},
        in_place=len(shape) == 3,
    )
    bias = net.params["layer"][0]
    kept = np.maximum(norm + bias.data[:, None, None], 0)
    along = (unit * dq).sum(1, keepdims=True) * (kept > 0)
    assert_close(by_channel(net.forward(x=x)["y"]), unit * kept)
    expected = unit * along + (dq - unit * along) * kept / np.maximum(norm, 1e-30)
    dx = by_channel(net.backward(y=dy)["x"])
    assert_close(dx * (norm > 0), expected)
    assert np.isfinite(dx).all()
    assert_close(bias.diff, along.sum((1, 2)))


def test_dropout_takes_whole_quaternions(device, plan):
    ones = np.ones((6, 44, 9, 9))
    net = single_layer("QuaternionDropout", ones.shape, dropout_ratio=0.2)
    first = net.forward(x=ones)["y"].copy()
    assert (first == first[:, ::4].repeat(4, 1)).all()
    assert set(np.unique(first)) == {0, 1.25}
    assert (first == 0).mean() == pytest.approx(0.2, abs=0.02)
    assert np.corrcoef(first[:, 0].ravel(), first[:, 4].ravel())[0, 1] < 0.15
    assert_close(net.backward(y=ones)["x"], first)
    assert (net.forward()["y"] != first).any()
    assert_close(caffe.Net("net.prototxt", caffe.TEST).forward(x=ones)["y"], ones)


@pytest.mark.parametrize("order", ["RGB", "BGR"])
def test_luminance(order, device, plan, rng):
    x = rng.normal(size=(2, 3, 4, 5))
    spec = inputs(x=x.shape)
    spec.q = L.ToQuaternion(spec.x, real_part="LUMINANCE", channel_order=order)
    spec.y = L.Convolution(spec.q, num_output=1, kernel_size=1, weight_filler={"value": 1})
    net, rgb = net_from(spec), x[:, :: 1 if order == "RGB" else -1]
    expected = np.concatenate(
        [np.einsum("c,nchw->nhw", [0.299, 0.587, 0.114], rgb)[:, None], rgb], 1
    )
    assert_close(net.forward(x=x)["y"], expected.sum(1, keepdims=True))
    assert_close(net.blobs["q"].data, expected)


@pytest.mark.parametrize(
    "kind", ["QuaternionBatchNorm", "QuaternionNorm", "QuaternionDropout", "ModReLU"]
)
def test_they_need_quaternions(kind):
    with pytest.raises(caffe.Error, match="ToQuaternion"):
        single_layer(kind, (2, 3, 4, 4))
