"""Convolutions and fully connected layers against float64, on random shapes."""

import numpy as np
import pytest

import caffe
import reference
from caffe import layers as L
from support import (
    GAUSSIAN,
    ROOT,
    assert_close,
    assert_ran,
    inputs,
    net_from,
    run_python,
    shrunk_gpu,
    single_layer,
)

FILLERS = {"weight_filler": GAUSSIAN, "bias_filler": GAUSSIAN}


def run(net, rng):
    x = rng.normal(size=net.blobs["x"].shape).astype(np.float32)
    dy = rng.normal(size=net.blobs["y"].shape).astype(np.float32)
    y = net.forward(x=x)["y"]
    dx = net.backward(y=dy)["x"]
    return x, dy, (y, dx, *(blob.diff for blob in net.params["layer"]))


def check_convolution(kind, rng, tolerance, items, channels, outputs, size, kernel, **settings):
    quaternion = kind != "Convolution"
    axes = len(size)
    settings = {
        "stride": [1] * axes,
        "pad": [0] * axes,
        "dilation": [1] * axes,
        "group": 1,
    } | settings
    group = settings["group"]
    shape = (items, group * channels * (4 if quaternion else 1), *size)
    net = single_layer(
        kind, shape, num_output=group * outputs, kernel_size=kernel, **settings, **FILLERS
    )
    x, dy, results = run(net, rng)
    weights, bias = (blob.data for blob in net.params["layer"])
    assert weights.shape == (group * outputs, shape[1] // group, *kernel)
    expected = reference.convolution(x, weights, bias, dy, **settings, quaternion=quaternion)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted, tolerance)
    return net


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("kind", ["QuaternionConvolution", "Convolution"])
def test_convolution_of_random_shape(kind, seed, tolerance, plan):
    rng = np.random.default_rng(seed)
    caffe.set_num_threads(1 + seed % 5)
    axes = {0: 1, 1: 3}.get(seed % 8, 2)

    def draw(low, high):
        return rng.integers(low, high + 1, axes).tolist()

    kernel, dilation, pad = draw(1, 3 if axes == 3 else 5), draw(1, 1 + seed % 2), draw(0, 2)
    least = [max((k - 1) * d + 1 - 2 * p, 1) for k, d, p in zip(kernel, dilation, pad, strict=True)]
    check_convolution(
        kind,
        rng,
        tolerance,
        items=rng.choice([1, 2, 5, 13, 19]),
        channels=rng.choice([1, 2, 3, 4, 7, 13]),
        outputs=rng.choice([1, 3, 4, 6, 11, 18]),
        size=np.add(least, draw(0, 3 if axes == 3 else 9)).tolist(),
        kernel=kernel,
        stride=draw(1, 3),
        pad=pad,
        dilation=dilation,
        group=int(rng.choice([1, 1, 2, 3])),
    )


@pytest.mark.parametrize(
    ("kind", "items", "channels", "outputs", "size", "kernel", "pad"),
    [
        ("QuaternionConvolution", 37, 5, 19, [23, 21], [3, 3], [1, 1]),
        ("QuaternionConvolution", 1, 33, 35, [17, 30], [1, 3], [0, 0]),
        ("QuaternionConvolution", 70, 16, 9, [5, 5], [5, 5], [0, 0]),
        ("Convolution", 21, 22, 127, [15, 14], [3, 2], [1, 0]),
    ],
)
def test_larger_convolution(kind, items, channels, outputs, size, kernel, pad, tolerance, rng):
    check_convolution(kind, rng, tolerance, items, channels, outputs, size, kernel, pad=pad)


@pytest.mark.parametrize(
    ("kind", "items", "channels", "outputs", "size", "kernel", "settings"),
    [
        ("Convolution", 3, 36, 132, [15, 14], [3, 2], {"pad": [1, 0]}),
        ("Convolution", 5, 64, 256, [11, 10], [1, 1], {}),
        ("Convolution", 4, 32, 44, [25, 23], [3, 1], {"pad": [1, 0], "stride": [2, 2], "group": 2}),
        (
            "Convolution",
            2,
            40,
            36,
            [5, 9, 13],
            [2, 1, 3],
            {"pad": [0, 1, 2], "stride": [1, 1, 2], "dilation": [1, 1, 2]},
        ),
        ("Convolution", 1, 1000, 530, [2, 3], [1, 1], {}),
        ("QuaternionConvolution", 2, 32, 33, [17, 17], [1, 2], {}),
    ],
)
def test_wide_convolution(kind, items, channels, outputs, size, kernel, settings, tolerance, rng):
    """Enough rows for a GPU to stage them in shared memory."""
    with shrunk_gpu():
        net = check_convolution(
            kind, rng, tolerance, items, channels, outputs, size, kernel, **settings
        )
    pipelined = ["PipelinedJob" if channels < 1000 else "FoldRows"]
    assert_ran(net, cpu=["CorrelationJob"], gpu=pipelined, turing=["PlainJob"])


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("kind", ["QuaternionConvolution", "Convolution"])
def test_wide_rows_of_tall_images(kind, seed, tolerance):
    """The CPU multiplies these in Winograd strips, and shares an image out in bands."""
    rng = np.random.default_rng(seed)
    caffe.set_num_threads(1 + seed % 5)
    kernel, is_volume = [int(rng.integers(1, 4)), 2 + seed % 6], seed % 7 == 0
    window = {
        "kernel": kernel,
        "size": [int(rng.integers(5, 9 if is_volume else 50)), int(rng.integers(14, 24))],
        "stride": [int(rng.choice([1, 1, 2, 3])), 1],
        "pad": [int(rng.integers(4)), int(rng.integers(kernel[1] + 2))],
        "dilation": [int(rng.choice([1, 1, 2])), 1],
    }
    depth = {"kernel": 2, "size": 3, "stride": 1, "pad": 1, "dilation": 1}
    channels, outputs = rng.integers(9, 20, 2) * (3 if kind == "Convolution" else 1)
    check_convolution(
        kind,
        rng,
        tolerance,
        items=1 + seed % 3,
        channels=int(channels),
        outputs=int(outputs),
        group=1 + seed % 4 // 3,
        **{name: [depth[name]] * is_volume + value for name, value in window.items()},
    )


@pytest.mark.parametrize("seed", range(9))
def test_quaternion_deconvolution(seed, tolerance, plan):
    """It is the input gradient of a convolution with the conjugate weights."""
    rng = np.random.default_rng(seed)
    axes, group = 1 + seed % 3, 1 + seed // 6
    kernel, stride, dilation = rng.integers(1, (4, 4, 3), (axes, 3)).T.tolist()
    window = {"stride": stride, "pad": [seed % 2] * axes, "dilation": dilation, "group": group}
    channels, outputs = (int(n) * group for n in rng.integers(1, 8, 2))
    shape = (3, 4 * channels, *rng.integers(3, 6, axes))
    net = single_layer(
        "QuaternionDeconvolution",
        shape,
        num_output=outputs,
        kernel_size=kernel,
        **window,
        **FILLERS,
    )
    x, dy, (y, dx, dw, db) = run(net, rng)
    weights, bias = (blob.data for blob in net.params["layer"])
    signs = np.resize([1, -1, -1, -1], weights.shape[1]).reshape(-1, *[1] * axes)
    back, forth, slopes, _ = reference.convolution(
        dy, weights * signs, np.zeros(4 * channels), x, **window, quaternion=True
    )
    assert_close(y, forth + bias.reshape(-1, *[1] * axes), tolerance)
    assert_close(dx, back, tolerance)
    assert_close(dw, slopes * signs, tolerance)
    assert_close(db, dy.sum((0, *range(2, 2 + axes))), tolerance)


@pytest.mark.parametrize("n", range(1, 7))
def test_phm_convolution(n, tolerance, plan):
    rng = np.random.default_rng(n)
    axes, group = 1 + n % 3, 1 + n % 2
    window = {
        "stride": [1 + n // 4] * axes,
        "pad": [1] * axes,
        "dilation": [1] * axes,
        "group": group,
    }
    channels, outputs = (int(count) * group * n for count in rng.integers(1, 5, 2))
    shape = (3, channels, *rng.integers(3, 7, axes))
    net = single_layer(
        "PHMConvolution",
        shape,
        phm_param={"n": n},
        num_output=outputs,
        kernel_size=[3, 2, 1][:axes],
        **window,
    )
    x, dy, (y, dx, da, ds, db) = run(net, rng)
    a, s, bias = (blob.data.astype(float) for blob in net.params["layer"])
    matrix = np.einsum("tpq,tac...->apcq...", a, s)
    expected = reference.convolution(
        x, matrix.reshape(outputs, -1, *s.shape[3:]), bias, dy, **window, quaternion=False
    )
    gradient, flat = expected[2].reshape(*matrix.shape[:4], -1), s.reshape(*s.shape[:3], -1)
    assert_close(y, expected[0], tolerance)
    assert_close(dx, expected[1], tolerance)
    assert_close(da, np.einsum("apcqi,taci->tpq", gradient, flat), tolerance)
    assert_close(ds, np.einsum("apcqi,tpq->taci", gradient, a).reshape(s.shape), tolerance)
    assert_close(db, expected[3], tolerance)


IN_USE = caffe._core.cpu_backend().name.lower()


@pytest.mark.parametrize("instructions", [x for x in ("avx2", "baseline") if x not in IN_USE])
def test_every_instruction_set(instructions):
    files = [ROOT / "tests/layers", ROOT / "tests/runtime/test_plan.py"]
    chosen = ["-k", "cpu and not instruction and not off", "-p", "no:cacheprovider"]
    result = run_python("-m", "pytest", *files, *chosen, CAFFE_CPU=instructions)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["QFC", "QIP", "InnerProduct"])
def test_fully_connected_of_random_shape(kind, seed, tolerance, plan):
    rng = np.random.default_rng(seed)
    caffe.set_num_threads(1 + seed % 3)
    size = rng.integers(1, 6, seed % 3).tolist()
    channels = int(rng.integers(1, 30)) * (4 if kind == "QFC" else 1)
    outputs, transpose = int(rng.integers(1, 70)), seed % 4 == 3
    shape = (rng.choice([1, 3, 17, 64]), channels, *size)
    net = single_layer(kind, shape, num_output=outputs, transpose=transpose, **FILLERS)
    x, dy, (y, dx, dw, db) = run(net, rng)
    weights, bias = (blob.data for blob in net.params["layer"])
    if transpose:
        weights, dw = weights.T, dw.T
    assert weights.shape == (outputs, x[0].size)

    # A kernel as large as the input gives equations 24 and 25.
    ones = [1] * len(size)
    expected = reference.convolution(
        x, weights.reshape(-1, *shape[1:]), bias, dy.reshape(*dy.shape, *ones),
        ones, [0] * len(size), ones, 1, kind == "QFC",
    )  # fmt: skip
    for actual, wanted in zip((y, dx, dw, db), expected, strict=True):
        assert_close(actual, wanted.reshape(actual.shape), tolerance)


def test_product_is_weight_times_input(device):
    net = single_layer("QFC", (1, 4), num_output=1)
    net.params["layer"][0].data[...] = [0, 1, 0, 0]
    np.testing.assert_allclose(net.forward(x=[[0, 0, 1, 0]])["y"], [[0, 0, 0, 1]], atol=1e-6)


def test_rectangular_fields_equal_lists(device, rng):
    listed = {"kernel_size": [2, 3], "stride": [2, 1], "pad": [0, 1]}
    named = {"kernel_h": 2, "kernel_w": 3, "stride_h": 2, "stride_w": 1, "pad_w": 1}
    x, outputs = rng.normal(size=(2, 8, 7, 6)), []
    for settings in (listed, named):
        caffe.set_random_seed(1)
        net = single_layer("QuaternionConvolution", x.shape, num_output=2, **settings)
        outputs.append(net.forward(x=x)["y"])
    np.testing.assert_array_equal(*outputs)


@pytest.mark.parametrize(
    ("kind", "settings"), [("QuaternionConvolution", {"kernel_size": 2}), ("QFC", {})]
)
def test_axis_makes_leading_axes_items(kind, settings, device, rng):
    x, outputs = rng.normal(size=(6, 8, 3, 4)), []
    for shape, axis in ((x.shape, 1), ((2, 3, 8, 3, 4), 2)):
        caffe.set_random_seed(1)
        net = single_layer(kind, shape, num_output=3, axis=axis, **settings)
        outputs.append(net.forward(x=x.reshape(shape))["y"].ravel())
    assert_close(*outputs)


def test_qfc_sees_through_flatten(device, plan, rng):
    results = []
    for flatten in (False, True):
        caffe.set_random_seed(1)
        spec = inputs(x=(3, 8, 4, 3))
        spec.gated = L.FQReLU(spec.x)
        spec.flat = (L.Flatten if flatten else L.Split)(spec.gated)
        spec.y = L.QFC(spec.flat, num_output=5, name="layer")
        results.append(run(net_from(spec), np.random.default_rng(2))[2])
    for plain, flattened in zip(*results, strict=True):
        assert_close(flattened, plain)


def test_several_bottoms_share_the_weights(device, rng):
    spec = inputs(a=(2, 4, 5, 5), b=(2, 4, 5, 5))
    spec.y, spec.z = L.QuaternionConvolution(spec.a, spec.b, num_output=2, kernel_size=3, ntop=2)
    net = net_from(spec)
    x, dy = rng.normal(size=(4, 4, 5, 5)), rng.normal(size=(4, 8, 3, 3))
    net.forward(a=x[:2], b=x[2:])
    net.backward(y=dy[:2], z=dy[2:])
    weights, bias = net.params["y"]
    y, _, dw, _ = reference.convolution(
        x, weights.data, bias.data, dy, [1, 1], [0, 0], [1, 1], 1, True
    )
    assert_close(net.blobs["z"].data, y[2:])
    assert_close(weights.diff, dw)
