"""The layers without weights that the study uses, against float64."""

import numpy as np
import pytest

import caffe
import reference
from caffe import layers as L
from support import GAUSSIAN, assert_close, inputs, net_from, single_layer


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("method", ["AVE", "MAX"])
@pytest.mark.parametrize("kind", ["Pooling", "QuaternionPooling"])
def test_pooling_of_random_shape(kind, method, seed, device, plan):
    rng = np.random.default_rng(seed)
    kernel, stride = rng.integers(1, 6, 2), rng.integers(1, 4, 2)
    pad = rng.integers(0, kernel) * (seed % 2)
    channels = rng.integers(1, 7) * 4 - (kind == "Pooling") * rng.integers(4)
    x = rng.normal(size=(3, channels, *(kernel + rng.integers(0, 7, 2)))).astype(np.float32)
    settings = {
        f"{name}_{axis}": int(value)
        for name, pair in (("kernel", kernel), ("stride", stride), ("pad", pad))
        for axis, value in zip("hw", pair, strict=True)
    }
    net = single_layer(kind, x.shape, pool=method, **settings)
    size = [
        reference.pooled_size(*a, pad.any())
        for a in zip(x.shape[2:], kernel, stride, pad, strict=True)
    ]
    dy = rng.normal(size=(*x.shape[:2], *size))
    rule = "NORM" if (kind, method) == ("QuaternionPooling", "MAX") else method
    y, dx = reference.pooling(x, dy, rule, kernel, stride, pad)
    assert_close(net.forward(x=x)["y"], y)
    assert_close(net.backward(y=dy)["x"], dx)


def test_average_counts_padding_but_not_overhang(device):
    net = single_layer("Pooling", (1, 1, 6, 6), pool="AVE", kernel_size=3, stride=2, pad=1)
    y = net.forward(x=np.ones((1, 1, 6, 6)))["y"]
    assert_close(y[0, 0, 0], [4 / 9, 2 / 3, 2 / 3, 1 / 3])


def test_max_keeps_the_first_of_equals_and_gives_its_position(device):
    spec = inputs(x=(1, 1, 2, 4))
    spec.y, spec.mask = L.Pooling(spec.x, kernel_size=2, stride=2, ntop=2)
    out = net_from(spec).forward(x=[[[[1, 5, -3, -2], [5, 5, -2, -np.inf]]]])
    assert out["y"].ravel().tolist() == [5, -2]
    assert out["mask"].ravel().tolist() == [1, 3]


def test_global_and_floored_pooling(device, rng):
    x = rng.normal(size=(2, 4, 5, 6))
    net = single_layer("QuaternionPooling", x.shape, pool="AVE", global_pooling=True)
    assert_close(net.forward(x=x)["y"], x.mean((2, 3), keepdims=True))
    net = single_layer("Pooling", x.shape, kernel_size=2, stride=2, round_mode="FLOOR")
    assert net.blobs["y"].shape == (2, 4, 2, 3)


@pytest.mark.parametrize("shape", [(5, 12), (2, 20, 3, 5), (3, 4, 7)])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("kind", "slope"), [("FQReLU", 0), ("SQReLU", 0), ("ReLU", 0), ("ReLU", 0.2), ("ReLU", -1)]
)
def test_rectifier(kind, slope, in_place, shape, device, plan, rng):
    x, dy = rng.normal(size=(2, *shape))
    x[0, 0], x[1, 0] = 0.0, -0.0  # real parts on the boundary
    opens = np.repeat(x[:, ::4] >= 0, 4, 1) if kind == "FQReLU" else x > 0
    settings = {"negative_slope": slope} if kind == "ReLU" else {}
    net = single_layer(kind, shape, in_place=in_place, **settings)
    assert_close(net.forward(x=x)["y"], np.where(opens, x, slope * x))
    assert_close(net.backward(y=dy)["x"], np.where(opens, dy, slope * dy))


@pytest.mark.parametrize(
    ("channels", "settings", "components"),
    [(1, {}, [0]), (3, {}, [1, 2, 3]), (3, {"channel_order": "BGR"}, [3, 2, 1])],
)
def test_to_quaternion(channels, settings, components, device, plan, rng):
    x, dy = rng.normal(size=(2, channels, 3, 5)), rng.normal(size=(2, 4, 3, 5))
    expected = np.zeros_like(dy)
    expected[:, components] = x
    net = single_layer("ToQuaternion", x.shape, **settings)
    assert_close(net.forward(x=x)["y"], expected)
    assert_close(net.backward(y=dy)["x"], dy[:, components])


@pytest.mark.parametrize(("shape", "axis"), [((3, 10), 1), ((2, 70, 3, 2), 1), ((2, 3, 5), -1)])
def test_softmax(shape, axis, device, rng):
    x = 30 * rng.normal(size=shape).astype(np.float32)
    net = single_layer("Softmax", shape, axis=axis)
    assert_close(net.forward(x=x)["y"], reference.softmax(x, axis))


def classifier(kind, scores, labels, **settings):
    spec = inputs(scores=np.shape(scores), labels=np.shape(labels))
    tops = getattr(L, kind)(spec.scores, spec.labels, ntop=2, **settings)
    spec.result, spec.detail = tops
    return net_from(spec).forward(scores=scores, labels=labels)


@pytest.mark.parametrize(
    "loss_param",
    [{}, {"normalize": False}, *({"normalization": n} for n in ("FULL", "BATCH_SIZE", "NONE"))],
)
def test_softmax_loss_divisors(loss_param, device, rng):
    scores, labels = rng.normal(size=(3, 4, 30, 20)), rng.integers(0, 4, (3, 30, 20))
    probabilities, valid = reference.softmax(scores), labels != 2
    total = -np.log(np.take_along_axis(probabilities, labels[:, None], 1))[:, 0][valid].sum()
    mode = loss_param.get("normalization", "BATCH_SIZE" if loss_param else "VALID")
    divisor = {"VALID": valid.sum(), "FULL": labels.size, "BATCH_SIZE": 3, "NONE": 1}[mode]
    out = classifier("SoftmaxWithLoss", scores, labels, loss_param=loss_param | {"ignore_label": 2})
    assert_close(out["result"], total / divisor)
    assert_close(out["detail"], probabilities)


def test_softmax_loss_saturates_as_in_caffe(device):
    assert_close(classifier("SoftmaxWithLoss", [[0, 1000]], [0])["result"], 87.3365)


@pytest.mark.parametrize("top_k", [1, 3])
def test_accuracy(top_k, device, rng):
    scores, labels = rng.normal(size=(50, 6)), rng.integers(0, 5, 50)
    hits = (np.argsort(-scores)[:, :top_k] == labels[:, None]).any(1)
    out = classifier("Accuracy", scores, labels, top_k=top_k, ignore_label=0)
    assert_close(out["result"], hits[labels != 0].mean())
    assert_close(out["detail"], [0, *(hits[labels == c].mean() for c in range(1, 5)), 0])


def test_ties_and_nans_are_wrong_answers(device):
    assert classifier("Accuracy", [[0, 0], [np.nan, 0], [0, np.nan]], [1, 0, 0])["result"] == 0


def test_euclidean_loss(device, rng):
    a, b = rng.normal(size=(2, 5, 700))
    spec = inputs(a=a.shape, b=b.shape)
    spec.loss = L.EuclideanLoss(spec.a, spec.b)
    assert_close(net_from(spec).forward(a=a, b=b)["loss"], ((a - b) ** 2).sum() / 10)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_slice_and_concat(axis, device, rng):
    x = rng.normal(size=(4, 5, 6))
    spec = inputs(x=x.shape)
    spec.a, spec.b, spec.c = L.Slice(spec.x, slice_point=[1, 3], axis=axis, ntop=3)
    spec.y = L.Concat(spec.c, spec.a, spec.b, axis=axis)
    assert_close(
        net_from(spec).forward(x=x)["y"], np.concatenate(np.split(x, [3], axis)[::-1], axis)
    )


@pytest.mark.parametrize(
    ("kind", "settings", "shape"),
    [
        ("Flatten", {}, (2, 60)),
        ("Flatten", {"axis": 0, "end_axis": -2}, (24, 5)),
        ("Reshape", {"shape": {"dim": [0, -1, 2]}}, (2, 30, 2)),
        ("Reshape", {"shape": {"dim": [2, 2]}, "axis": 2, "num_axes": 1}, (2, 3, 2, 2, 5)),
    ],
)
def test_reshaping(kind, settings, shape, device, rng):
    x = rng.normal(size=(2, 3, 4, 5))
    assert_close(single_layer(kind, x.shape, **settings).forward(x=x)["y"], x.reshape(shape))


def test_dummy_data_redraws_only_random_tops(device):
    spec = caffe.NetSpec()
    spec.a, spec.b, spec.fixed = L.DummyData(
        shape={"dim": [50, 40]}, data_filler=[GAUSSIAN, GAUSSIAN, {"value": 3}], ntop=3
    )
    net = net_from(spec)
    first = {name: values.copy() for name, values in net.forward().items()}
    assert (first["fixed"] == 3).all()
    net.blobs["fixed"].data[...] = 7
    second = net.forward()
    assert (second["fixed"] == 7).all()
    draws = np.stack([out[name].ravel() for out in (first, second) for name in "ab"])
    np.testing.assert_allclose(np.cov(draws), 0.25 * np.eye(4), atol=0.03)
