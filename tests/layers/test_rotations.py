"""The rotation forms, unit quaternions, the geodesic loss and the unitary filler."""

import numpy as np
import pytest

import caffe
from reference import join, split
from sequence_reference import assert_follows, net_of, randomise, rotated
from support import assert_close, single_layer

PRODUCTS = ["ROTATION", "UNIT_ROTATION"]


def slide(x, weights, product, stride, groups, transposed):
    """Along one axis, without padding."""
    x, w = split(x, 4), split(weights, 4)
    taps, size = w.shape[3], x.shape[3]
    count = size if transposed else (size - taps) // stride + 1
    outputs = w.shape[2] * groups if transposed else w.shape[1]
    y = np.zeros((4, x.shape[1], outputs, (size - 1) * stride + taps if transposed else count))
    for row, column, tap in np.ndindex(w.shape[1:]):
        other = row // (w.shape[1] // groups) * w.shape[2] + column
        window, weight = (
            slice(tap, tap + count * stride, stride),
            w[:, row, column, tap, None, None],
        )
        if transposed:
            y[:, :, other, window] += rotated(weight, x[:, :, row], product)
        else:
            y[:, :, row] += rotated(weight, x[:, :, other, window], product)
    return join(y)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("kind", ["Convolution", "Deconvolution"])
@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 2)])
def test_convolution(kind, product, stride, groups, tolerance, plan, rng):
    arrays = [rng.normal(size=(3, 16, 9))]
    window = {"kernel_size": 3, "stride": stride, "group": groups}
    randomise(
        net := net_of(f"Quaternion{kind}", arrays, num_output=6, product=product, **window), rng
    )

    def define(arrays, blobs):
        y = slide(arrays[0], blobs[0], product, stride, groups, kind == "Deconvolution")
        return [y + blobs[1][:, None]]

    assert_follows(net, arrays, define, rng, tolerance)


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("transpose", [False, True])
def test_fully_connected(product, transpose, tolerance, plan, rng):
    arrays = [rng.normal(size=(5, 8, 3))]
    randomise(net := net_of("QFC", arrays, num_output=3, product=product, transpose=transpose), rng)

    def define(arrays, blobs):
        weights = (blobs[0].T if transpose else blobs[0]).reshape(3, 8, 3)
        return [slide(arrays[0], weights, product, 1, 1, False)[..., 0] + blobs[1]]

    assert_follows(net, arrays, define, rng, tolerance)
    net.params["layer"][0].data[...] *= -2  # the expanded weights have to follow
    assert_follows(net, arrays, define, rng, tolerance)


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_quarter_turn_about_k_takes_i_to_j(product):
    net = single_layer("QFC", (1, 4), num_output=1, product=product)
    net.params["layer"][0].data[...] = np.sqrt([0.5, 0, 0, 0.5])
    y = net.forward(x=np.array([[5, 1, 0, 0]]))["y"]
    assert_close(y, [[5 * (product == "ROTATION"), 0, 1, 0]], 2e-4)


def test_the_default_weights_keep_the_variance_as_for_hamiltons_product(rng):
    net = single_layer("QFC", (64, 1024), num_output=64, product="ROTATION")
    assert net.forward(x=rng.normal(size=(64, 1024)))["y"].var() == pytest.approx(2, rel=0.1)


def test_only_quaternion_layers_rotate():
    with pytest.raises(caffe.Error, match="product: ROTATION is for Quaternion"):
        single_layer("QIP", (1, 4), num_output=1, product="ROTATION")


@pytest.mark.parametrize(
    "settings", [{"weight_filler": {"type": "unitary"}}, {"product": "UNIT_ROTATION"}]
)
def test_unitary_weights_are_uniform_on_the_sphere(settings):
    net = single_layer(
        "QuaternionConvolution", (1, 160, 3, 3), num_output=50, kernel_size=3, **settings
    )
    q = split(net.params["layer"][0].data, 4).reshape(4, -1)
    np.testing.assert_allclose(np.linalg.norm(q, axis=0), 1, atol=1e-6)
    np.testing.assert_allclose(np.cov(q), np.eye(4) / 4, atol=0.01)
    np.testing.assert_allclose((q**4).mean(1), 1 / 8, atol=0.01)


def test_the_unitary_filler_needs_quaternions():
    with pytest.raises(caffe.Error, match="needs whole quaternions"):
        single_layer("InnerProduct", (1, 6), num_output=2, weight_filler={"type": "unitary"})


def units(x, axis):
    """With the components first."""
    q = split(np.moveaxis(x, axis, 1), 4)
    return q / np.linalg.norm(q, axis=0)


@pytest.mark.parametrize(("shape", "axis"), [((3, 20, 2, 3), 1), ((2, 5, 12), -1)])
def test_normalize(shape, axis, device, plan, rng):
    net = net_of("QuaternionNormalize", arrays := [rng.normal(size=shape)], axis=axis)
    assert_follows(net, arrays, lambda x, _: [np.moveaxis(join(units(x[0], axis)), 1, axis)], rng)
    assert not net.forward(x0=np.zeros(shape))["y0"].any()
    assert not net.backward(y0=np.ones(shape))["x0"].any()


@pytest.mark.parametrize(("shape", "axis"), [((7, 4), 1), ((3, 20, 2, 3), 1), ((2, 5, 12), -1)])
def test_geodesic_loss(shape, axis, device, plan, rng):
    def define(arrays, _):
        p, q = (units(x, axis) for x in arrays)
        return [2 * np.arccos(abs((p * q).sum(0))).mean()]

    arrays = list(rng.normal(size=(2, *shape)))
    assert_follows(net_of("GeodesicLoss", arrays, axis=axis), arrays, define, rng, 1e-5)


@pytest.mark.parametrize("angle", [0, 1e-4, 1, np.pi, 2 * np.pi - 1])
def test_the_geodesic_loss_is_the_angle_whatever_the_sign_and_length(angle, device):
    p, q = np.array([[3.0, 0, 0, 0]]), np.array([[np.cos(angle / 2), 0, np.sin(angle / 2), 0]])
    net = net_of("GeodesicLoss", [p, q])
    for sign in (1, -1):
        loss = net.forward(x0=p, x1=sign * q)["y0"]
        assert loss == pytest.approx(min(angle, 2 * np.pi - angle), rel=1e-5)
        gradient = net.backward(y0=np.ones(()))["x0"]
        assert np.linalg.norm(gradient) == pytest.approx(2 / 3 * (angle > 0))
