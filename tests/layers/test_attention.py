"""AxialAttention against its formulas in float64, differentiated numerically."""

import numpy as np
import pytest

import caffe
import reference
from caffe import layers as L
from support import assert_close, inputs, net_from


def attend(x, blobs, heads, axis, training, interleaves):
    """Returns the output, the weights, and the mean and unbiased variance of each batch norm."""
    statistics = []

    def normalise(values, index):
        scale, shift = blobs[2 + 2 * index : 4 + 2 * index]
        mean, variance, weight = blobs[8 + 3 * index : 11 + 3 * index]
        rows = np.moveaxis(values, 1, -1)
        flat = rows.reshape(-1, len(scale))
        mean, variance = (
            (flat.mean(0), flat.var(0)) if training else (mean / weight, variance / weight)
        )
        statistics.append((mean, variance * len(flat) / (len(flat) - 1)))
        return np.moveaxis((rows - mean) / np.sqrt(variance + 1e-5) * scale + shift, -1, 1)

    order = (0, 3, 1, 2) if axis == "HEIGHT" else (0, 2, 1, 3)
    lines = x.transpose(order)
    length, size, span = lines.shape[3], len(blobs[1]) // 2, (blobs[1].shape[1] + 1) // 2
    projected = normalise(blobs[0] @ lines.reshape(-1, *lines.shape[2:]), 0)
    q, k, v = np.split(projected.reshape(-1, heads, 2 * size, length), [size // 2, size], 2)
    offsets = np.subtract.outer(range(length), range(length)) + span - 1
    rq, rk, rv = np.split(blobs[1][:, offsets], [size // 2, size])
    terms = [
        np.einsum("bgci,bgcj->bgij", q, k),
        np.einsum("bgci,cij->bgij", q, rq),
        np.einsum("bgcj,cji->bgij", k, rk),
    ]
    p = reference.softmax(sum(np.split(normalise(np.concatenate(terms, 1), 1), 3, 1)), -1)
    halves = np.stack([np.einsum("bgij,bgcj->bgci", p, v), np.einsum("bgij,cij->bgci", p, rv)], 3)
    y = normalise(halves.reshape(len(p), -1, length), 2).reshape(len(p), -1, 2, length).sum(2)
    if interleaves:
        y = y.reshape(len(p), 4, -1, length).swapaxes(1, 2)
    y, weights = (
        a.reshape(*lines.shape[:2], -1, length).transpose(np.argsort(order))
        for a in (y, p.swapaxes(2, 3))
    )
    return y, weights, statistics


def attention_net(shape, phase, tops=1, **settings):
    spec = inputs(x=shape)
    spec.before = L.ReLU(spec.x, negative_slope=1)
    made = L.AxialAttention(spec.before, ntop=tops, **settings)
    spec.layer, *weights = made if tops > 1 else [made]
    spec.y = L.ReLU(spec.layer, negative_slope=1)
    for top in weights:
        spec.weights = top
    return net_from(spec, phase)


def randomise(net, rng):
    blobs = net.params["layer"]
    for blob in blobs[2:]:
        blob.data[...] = rng.uniform(0.5, 1.5, blob.shape)
    return [blob.data.astype(float) for blob in blobs]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("seed", range(8))
def test_random_shape(seed, training, device, plan):
    rng = np.random.default_rng(seed)
    heads, size = [(8, 8), (1, 2), (3, 6), (4, 4), (8, 16), (5, 10), (12, 2), (2, 24)][seed]
    axis, interleaves = ("HEIGHT", "WIDTH")[seed % 2], seed in (0, 3, 6)
    shape = [int(n) for n in rng.integers((1, 1, 2, 2), (4, 20, 14, 14))]
    if seed == 1:
        shape[2:] = 2, 125  # more weights than a GPU's shared memory holds
    net = attention_net(
        shape,
        caffe.TRAIN if training else caffe.TEST,
        1 + (seed % 3 == 1),
        axis=axis,
        heads=heads,
        num_output=heads * size,
        quaternion_output=interleaves,
    )
    blobs, x = randomise(net, rng), rng.normal(size=shape)
    y, weights, statistics = attend(x, blobs, heads, axis, training, interleaves)
    outputs = net.forward(x=x)
    assert_close(outputs["y"], y)
    assert_close(outputs.get("weights", weights), weights)
    for index, (mean, variance) in enumerate(statistics if training else ()):
        for offset, batch in enumerate((mean, variance, 1)):
            position = 8 + 3 * index + offset
            assert_close(net.params["layer"][position].data, 0.9 * blobs[position] + batch)

    # Each gradient is checked along random directions, and along itself.
    dy = net.blobs["y"].diff[...] = rng.normal(size=y.shape)
    gradients = [net.backward()["x"], *(blob.diff for blob in net.params["layer"][:8])]
    for index, gradient in enumerate(gradients):
        for direction in (gradient.astype(float), *rng.normal(size=(2, *gradient.shape))):
            step, losses = 1e-5 * direction / max(np.linalg.norm(direction), 1e-30), []
            for sign in (1, -1):
                moved = [v + sign * step if i == index else v for i, v in enumerate([x, *blobs])]
                losses.append(
                    (attend(moved[0], moved[1:], heads, axis, training, interleaves)[0] * dy).sum()
                )
            # Several shifts cancel in a softmax, so the scale is that of all the gradients.
            scale = max(np.linalg.norm(gradient), 1e-2 * np.linalg.norm(gradients[1]))
            assert abs((losses[0] - losses[1]) / 2 - (gradient * step).sum()) < 1e-4 * 1e-5 * scale


def test_a_smaller_image_uses_the_nearest_positions(device, rng):
    net = attention_net((1, 8, 9, 3), caffe.TEST, heads=2)
    blobs, x = randomise(net, rng), rng.normal(size=(2, 8, 6, 5))
    net.blobs["x"].reshape(*x.shape)
    assert_close(net.forward(x=x)["y"], attend(x, blobs, 2, "HEIGHT", False, False)[0])
    net.blobs["x"].reshape(1, 8, 10, 3)
    with pytest.raises(caffe.Error, match="learned positions for 9 pixels"):
        net.forward()


def test_size_and_starting_values():
    blobs = attention_net((1, 64, 56, 56), caffe.TRAIN).params["layer"]
    assert sum(blob.count for blob in blobs[:8]) == 2 * 64**2 + 8 * 64 + 6 * 8 + 2 * 8 * 111
    assert [blobs[0].data.var(), blobs[1].data.var()] == pytest.approx([1 / 64, 1 / 8], rel=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 0}, "even share"),
        ({"heads": 8}, "even share"),
        ({"heads": 2, "quaternion_output": True}, "multiple of 4 heads"),
    ],
)
def test_heads_must_fit(settings, message):
    with pytest.raises(caffe.Error, match=message):
        attention_net((1, 8, 3, 3), caffe.TRAIN, **settings)
