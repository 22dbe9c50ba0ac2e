"""The forks' layers that have gradients, against float64."""

import numpy as np
import pytest

import caffe
import fork_reference
from caffe import layers as L
from support import GAUSSIAN, assert_close, inputs, net_from, single_layer, solver_from, surrounded

IMAGE = (2, 22, 5, 4)


def check(net, x, y, dy, dx):
    assert_close(net.forward(x=x)["y"], y)
    assert_close(net.backward(y=dy)["x"], dx)


def check_rearrangement(net, rearrange, rng):
    """For a layer whose every output is one of its inputs."""
    x = rng.normal(size=net.blobs["x"].shape)
    sources = rearrange(np.arange(x.size).reshape(x.shape))
    dy = rng.normal(size=sources.shape)
    check(net, x, x.flat[sources], dy, np.bincount(sources.flat, dy.flat).reshape(x.shape))


def differences(function, x, dy, step=1e-6):
    """The gradient of the sum of function(x) * dy."""
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [((function(x + h) - function(x - h)) * dy).sum() / (2 * step) for h in steps]
    return np.reshape(slopes, x.shape)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("slope", [0, 0.1])
def test_relu6(slope, in_place, device, plan, rng):
    x, dy = 5 * rng.normal(size=(2, *IMAGE))
    x.flat[:2] = 0, 6
    net = single_layer("ReLU6", IMAGE, negative_slope=slope, in_place=in_place)
    y = np.minimum(np.where(x > 0, x, slope * x), 6)
    check(net, x, y, dy, dy * np.where(x > 0, x < 6, slope))


@pytest.mark.parametrize("in_place", [False, True])
def test_mish_is_precise_over_its_whole_range(in_place, device):
    x = np.array([[-200, -60, -20, -5, -1e-3, 0, 1e-3, 0.5, 3, 9, 19, 21, 100, 1e30]])
    gate, sigmoid = np.tanh(np.logaddexp(0, x)), np.exp(-np.logaddexp(0, -x))
    net = single_layer("Mish", x.shape, in_place=in_place)
    np.testing.assert_allclose(net.forward(x=x)["y"], x * gate, 1e-5, 1e-37)
    slopes = gate + x * (1 - gate**2) * sigmoid
    np.testing.assert_allclose(net.backward(y=np.ones_like(x))["x"], slopes, 1e-5, 1e-37)


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        (IMAGE, [0, 2, 3, 1]),
        (IMAGE, [0, 3, 1, 2]),
        (IMAGE, [3, 2, 1, 0]),
        (IMAGE, [2]),
        (IMAGE, []),
        ((1, 6, 1, 5), [0, 2, 3, 1]),
        ((3, 5), [1, 0]),
        ((2, 3, 4), [0, 2, 1]),
        ((2, 3, 2, 3, 2, 4), [5, 0, 3, 1, 4, 2]),
    ],
)
def test_permute(shape, order, device, plan, rng):
    axes = order + [axis for axis in range(len(shape)) if axis not in order]
    net = single_layer("Permute", shape, order=order)
    check_rearrangement(net, lambda x: x.transpose(axes), rng)


@pytest.mark.parametrize(("shape", "group"), [(IMAGE, 2), ((1, 39, 2, 3), 3), ((3, 6), 6)])
def test_shuffle_channel(shape, group, device, plan, rng):
    def shuffle(x):
        return x.reshape(len(x), group, -1, *shape[2:]).swapaxes(1, 2).reshape(shape)

    check_rearrangement(single_layer("ShuffleChannel", shape, group=group), shuffle, rng)


@pytest.mark.parametrize("s", [1, 2, 3])
def test_reorg_and_its_reverse(s, device, plan, rng):
    n, c, h, w = shape = (2, 2 * s * s, 2 * s, 3 * s)

    def forth(x):
        return x.reshape(n, 2, h, s, w, s).transpose(0, 3, 5, 1, 2, 4).reshape(n, -1, 2, 3)

    def back(x):
        return x.reshape(n, s, s, 2, h, w).transpose(0, 3, 4, 1, 5, 2).reshape(n, 2, h * s, w * s)

    check_rearrangement(single_layer("Reorg", shape, stride=s), forth, rng)
    check_rearrangement(single_layer("Reorg", (n, c, h, w), stride=s, reverse=True), back, rng)


@pytest.mark.parametrize("settings", [{}, {"scale": 2}, {"scale": 3}])
def test_nearest_upsampling(settings, device, plan, rng):
    scale, net = settings.get("scale", 1), single_layer("Upsample", IMAGE, **settings)
    check_rearrangement(net, lambda x: x.repeat(scale, 2).repeat(scale, 3), rng)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, (10, 8)),
        ({"pad_out_h": True}, (9, 8)),
        ({"scale_h": 1, "scale_w": 3}, (5, 12)),
        ({"scale": 2, "upsample_h": 3, "upsample_w": 7}, (3, 7)),
    ],
)
def test_unpooling_lets_the_last_write_win(settings, size, device, plan, rng):
    x, dy = rng.normal(size=IMAGE), rng.normal(size=(*IMAGE[:2], *size))
    mask, y = rng.integers(np.prod(size), size=IMAGE), np.zeros_like(dy)
    for n, c, i, j in np.ndindex(IMAGE):
        y[n, c].flat[mask[n, c, i, j]] = x[n, c, i, j]
    net = surrounded("Upsample", {"x": IMAGE, "mask": IMAGE}, **settings)
    assert_close(net.forward(x=x, mask=mask)["y"], y)
    dx = np.take_along_axis(dy.reshape(*IMAGE[:2], -1), mask.reshape(*IMAGE[:2], -1), 2)
    assert_close(net.backward(y=dy)["x"], dx.reshape(IMAGE))
    mask[1, 3, 2, 1] = np.prod(size)
    with pytest.raises(caffe.Error, match=f"index {np.prod(size)}, which lies outside"):
        net.forward(x=x, mask=mask)


def test_unpooling_puts_maxima_back(device, plan, rng):
    spec = inputs(x=(2, 5, 4, 6))
    spec.y = L.Upsample(*L.Pooling(L.AbsVal(spec.x), kernel_size=2, stride=2, ntop=2))
    x = rng.uniform(size=(2, 5, 4, 6))
    maxima = x.reshape(2, 5, 2, 2, 3, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)
    assert_close(net_from(spec).forward(x=x)["y"], x * (x == maxima))


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"zoom_factor": 3}, (19, 16)),
        ({"shrink_factor": 2}, (4, 3)),
        ({"shrink_factor": 3, "zoom_factor": 2}, (5, 3)),
        ({"height": 9, "width": 1}, (9, 1)),
        ({"height": 9, "width": 4, "zoom_factor": 2}, (13, 11)),
        ({"height": 9, "width": 4, "zoom_factor": 2, "shrink_factor": 2}, (9, 4)),
        ({"zoom_factor": 2, "pad_beg": -1, "pad_end": -2}, (7, 5)),
        ({"height": 3, "width": 4, "pad_beg": -5}, (3, 4)),
    ],
)
def test_interp(settings, size, device, plan, rng):
    x, dy = rng.normal(size=(2, 19, 7, 6)), rng.normal(size=(2, 19, *size))
    pads = settings.get("pad_beg", 0), settings.get("pad_end", 0)
    rows, columns = (
        fork_reference.resizing_matrix(n, m, *pads) for n, m in zip(x.shape[2:], size, strict=True)
    )
    net = single_layer("Interp", x.shape, **settings)
    check(net, x, rows @ x @ columns.T, dy, rows.T @ dy @ columns)


def test_interp_into_an_output(device, rng):
    spec, x = inputs(x=IMAGE), rng.normal(size=IMAGE)
    spec.y = L.Interp(L.ReLU(spec.x), height=11, width=37)
    rows, columns = fork_reference.resizing_matrix(5, 11), fork_reference.resizing_matrix(4, 37)
    assert_close(net_from(spec).forward(x=x)["y"], rows @ np.maximum(x, 0) @ columns.T)


@pytest.mark.parametrize("shape", [(2, 22, 3, 2), (3, 5)])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("spatial", [False, True])
def test_normalize(spatial, shared, shape, device, plan, rng):
    settings = {"across_spatial": spatial, "channel_shared": shared, "in_place": spatial}
    net = single_layer("Normalize", shape, eps=0.5, scale_filler=GAUSSIAN, **settings)
    blob = net.params["layer"][0]
    assert blob.shape == (() if shared else shape[1:2])

    def normalize(x, scale):
        squares = (x**2).sum(tuple(range(1, x.ndim)) if spatial else 1, keepdims=True)
        return scale.reshape(-1, *[1] * (x.ndim - 2)) * x / np.sqrt(squares + 0.5)

    (x, dy), scale = rng.normal(size=(2, *shape)), blob.data.astype(float)
    check(net, x, normalize(x, scale), dy, differences(lambda x: normalize(x, scale), x, dy))
    assert_close(blob.diff, differences(lambda scale: normalize(x, scale), scale, dy))


@pytest.mark.parametrize("factors", [IMAGE[:2], (*IMAGE[:2], 1, 1)])
def test_axpy_between_rectifiers(factors, device, plan, rng):
    spec = inputs(a=factors, x=IMAGE, z=IMAGE)
    spec.y = L.Power(L.ReLU(L.Axpy(L.ReLU(spec.a), L.ReLU(spec.x), L.Power(spec.z))))
    net, a, (x, z, dy) = net_from(spec), rng.normal(size=factors), rng.normal(size=(3, *IMAGE))
    gain = np.maximum(a, 0).reshape(*IMAGE[:2], 1, 1)
    y = np.maximum(gain * np.maximum(x, 0) + z, 0)
    assert_close(net.forward(a=a, x=x, z=z)["y"], y)
    gradients, dy = net.backward(y=dy), dy * (y > 0)
    assert_close(gradients["a"], (dy * np.maximum(x, 0)).sum((2, 3)).reshape(factors) * (a > 0))
    assert_close(gradients["x"], dy * gain * (x > 0))
    assert_close(gradients["z"], dy)


@pytest.mark.parametrize(
    ("kind", "settings", "multiplier"),
    [
        ("ConvolutionDepthwise", {}, 1),
        ("ConvolutionDepthwise", {"num_output": 7, "group": 3}, 1),
        ("DepthwiseConvolution", {"num_output": 22}, 1),
        ("DepthwiseConvolution", {"num_output": 44, "group": 22}, 2),
        ("Convolution", {"num_output": 22, "group": 22, "engine": "DEPTHWISE"}, 1),
    ],
)
def test_depthwise_spellings(kind, settings, multiplier, device, rng):
    fillers = {"weight_filler": GAUSSIAN, "bias_filler": GAUSSIAN}
    net, x = single_layer(kind, IMAGE, kernel_size=3, **fillers, **settings), rng.normal(size=IMAGE)
    weights, bias = (blob.data for blob in net.params["layer"])
    assert weights.shape == (22 * multiplier, 1, 3, 3)
    windows = np.lib.stride_tricks.sliding_window_view(x.repeat(multiplier, 1), (3, 3), (2, 3))
    y = np.einsum("ncyxij,cij->ncyx", windows, weights[:, 0]) + bias[:, None, None]
    assert_close(net.forward(x=x)["y"], y)


def test_dropout_that_scales_in_test(device, plan, rng):
    x, dy = rng.normal(size=(2, *IMAGE))
    settings = {"dropout_ratio": 0.25, "scale_train": False, "in_place": True}
    check(single_layer("Dropout", IMAGE, phase="TEST", **settings), x, 0.75 * x, dy, 0.75 * dy)
    net = single_layer("Dropout", IMAGE, **settings)
    kept = (y := net.forward(x=x)["y"]) != 0
    assert 0.7 < kept.mean() < 0.8
    assert_close(y, x * kept)
    assert_close(net.backward(y=dy)["x"], dy * kept)


# The type, its settings, its phase, the roles of its blobs, its eps and whether it uses the batch's.
BATCH_NORMS = {
    "SegNet inference": ("BN", {"bn_mode": "INFERENCE"}, "TRAIN", "ab", 0, False),
    "SegNet learn": ("BN", {"shift_filler": GAUSSIAN}, "TEST", "ab", 1e-9, True),
    "PSPNet test": ("BN", {"eps": 0.1}, "TEST", "abmv", 0.1, False),
    "PSPNet by its params": ("BN", {"param": [{}] * 4}, "TEST", "abmv", 1e-5, False),
    "PSPNet frozen": ("BN", {"frozen": True}, "TRAIN", "abmv", 1e-5, False),
    "PSPNet train": ("BN", {"momentum": 0.75}, "TRAIN", "abmv", 1e-5, True),
    "NVCaffe test": ("BatchNorm", {"bias_filler": GAUSSIAN, "eps": 0.1}, "TEST", "mv-ab", 0.1, False),
    "NVCaffe train": ("BatchNorm", {"scale_bias": True, "moving_average_fraction": 0.75, "use_global_stats": True}, "TRAIN", "mv-ab", 1e-5, True),
}  # fmt: skip


def fill_batch_norm(net, roles, rng):
    values = {"m": 0, "v": 1}
    for role, blob in zip(roles, net.params["layer"], strict=True):
        blob.data[...] = rng.uniform(0.5, 2, blob.shape)
        values[role] = blob.data.astype(float).reshape(-1, 1, 1)
    return values


@pytest.mark.parametrize("name", BATCH_NORMS)
def test_batch_norms(name, device, plan, rng):
    kind, settings, phase, roles, eps, measures = BATCH_NORMS[name]
    net = single_layer(kind, (2, 6, 3, 2), phase=phase, in_place=True, **settings)
    (x, dy), old = rng.normal(size=(2, 2, 6, 3, 2)), fill_batch_norm(net, roles, rng)

    def statistics(x):
        if not measures:
            return old["m"], old["v"]
        return x.mean((0, 2, 3), keepdims=True)[0], x.var((0, 2, 3), keepdims=True)[0]

    def standardise(x):
        mean, variance = statistics(x)
        return (x - mean) / np.sqrt(variance + eps)

    y = old["a"] * standardise(x) + old["b"]
    check(net, x, y, dy, differences(standardise, x, dy * old["a"]))
    blobs = dict(zip(roles, net.params["layer"], strict=True))
    assert_close(blobs["a"].diff.ravel(), (dy * standardise(x)).sum((0, 2, 3)))
    assert_close(blobs["b"].diff.ravel(), dy.sum((0, 2, 3)))
    for role, batch in zip("mv", statistics(x), strict=True):
        if role in roles:
            assert_close(blobs[role].data.ravel(), (0.75 * old[role] + 0.25 * batch).ravel())
    learns = [role in "ab" and "frozen" not in name for role in roles]
    assert net.graph.nodes[2].learns == learns


@pytest.mark.parametrize("name", [name for name, row in BATCH_NORMS.items() if not row[-1]])
def test_stored_batch_norms_fold_into_the_convolution(name, device, rng):
    kind, settings, _, roles, eps, _ = BATCH_NORMS[name]
    spec = inputs(x=IMAGE)
    spec.conv = L.ConvolutionDepthwise(spec.x, kernel_size=1, weight_filler={"value": 2})
    spec.layer = getattr(L, kind)(spec.conv, **settings)
    spec.y = L.Scale(spec.layer, filler={"value": 3})
    net, x = net_from(spec, caffe.TEST, force_backward=False), rng.normal(size=IMAGE)
    old = fill_batch_norm(net, roles, rng)
    y = 3 * (old["a"] * (2 * x - old["m"]) / np.sqrt(old["v"] + eps) + old["b"])
    assert_close(net.forward(x=x)["y"], y)
    assert "fold_for_inference" in net.runner.core.explain().passes


def test_nvcaffe_has_a_least_eps(device):
    net = single_layer("BatchNorm", (1, 1), scale_bias=True, eps=1e-9, phase="TEST")
    net.params["layer"][1].data[...] = 3e-5
    assert_close(net.forward(x=[[1]])["y"], [[4e-5**-0.5]])


def test_segnet_gives_its_statistics_as_tops(device, plan, rng):
    spec, x = inputs(x=IMAGE), rng.normal(2, 3, IMAGE)
    spec.y, mean, variance = L.BN(spec.x, ntop=3)
    spec.mean, spec.variance = L.Power(mean), L.Power(variance)
    outputs = net_from(spec, caffe.TEST).forward(x=x)
    assert_close(outputs["mean"], x.mean((0, 2, 3), keepdims=True))
    assert_close(outputs["variance"], x.var((0, 2, 3), keepdims=True))


@pytest.mark.parametrize("name", ["SegNet learn", "PSPNet train", "NVCaffe train"])
def test_a_solver_learns_the_scale_and_decays_no_statistics(name, device):
    kind, settings, _, roles, _, _ = BATCH_NORMS[name]
    spec = caffe.NetSpec()
    spec.x = L.DummyData(shape={"dim": [400, 2]}, data_filler={"type": "gaussian", "mean": 5})
    spec.layer = getattr(L, kind)(spec.x, **settings)
    spec.loss = L.EuclideanLoss(spec.layer, L.Power(spec.x, scale=3))
    solver = solver_from(spec, 'base_lr: 0.2 lr_policy: "fixed" weight_decay: 0.01')
    solver.step(60)
    for role, blob in zip(roles, solver.net.params["layer"], strict=True):
        if expected := {"a": 3, "b": 15, "m": 5, "v": 1}.get(role):
            np.testing.assert_allclose(blob.data, expected, rtol=0.1)


@pytest.mark.parametrize("weights", [0, 1, 2])
def test_smooth_l1_loss(weights, device, rng):
    arrays = dict(zip("abuv"[: 2 + weights], rng.normal(size=(4, 3, 5, 2)), strict=False))
    a, b, u, v = (arrays.get(name, 1) for name in "abuv")

    def loss(a):
        d = np.abs(u * (a - b))
        return (v * np.where(d < 1 / 2.25, 2.25 * d**2 / 2, d - 0.5 / 2.25)).sum() / 3

    net = surrounded("SmoothL1Loss", dict.fromkeys(arrays, a.shape), sigma=1.5, loss_weight=0)
    assert_close(net.forward(**arrays)["y"], loss(a))
    net.blobs["y"].diff[...] = 2
    gradients = net.backward()
    assert_close(gradients["a"], differences(loss, a, 2))
    assert_close(gradients["b"], differences(loss, a, -2))


def test_center_loss_moves_its_centres_whatever_its_weight(device, plan, rng):
    spec, x, labels = (
        inputs(x=(6, 5, 8), labels=(6,)),
        rng.normal(size=(6, 5, 8)),
        [3, 0, 3, 1, 3, 0],
    )
    spec.y = L.CenterLoss(
        spec.x, spec.labels, num_output=4, center_filler=GAUSSIAN, loss_weight=0.5
    )
    net = net_from(spec)
    centres = net.params["y"][0]
    offsets = x.reshape(6, 40) - centres.data[labels]
    assert_close(net.forward(x=x, labels=labels)["y"], (offsets**2).sum() / 12)
    centres.diff[...] = 1
    assert_close(net.backward()["x"], offsets.reshape(x.shape) * 0.5 / 6)
    members = np.arange(4)[:, None] == labels
    assert_close(centres.diff, 1 - members @ offsets / (1 + members.sum(1, keepdims=True)))
    with pytest.raises(caffe.Error, match="label 4 is out of range"):
        net.forward(x=x, labels=[4] * 6)


@pytest.mark.parametrize(("kind", "bottoms", "settings", "message"), [
    ("Permute", [IMAGE], {"order": [0, 4]}, "order 4 is no axis"),
    ("Permute", [IMAGE], {"order": [1, 1]}, "axis 1 more than once"),
    ("ShuffleChannel", [IMAGE], {"group": 4}, "group 4 must divide"),
    ("ShuffleChannel", [IMAGE], {"group": 0}, "group 0 must divide"),
    ("Reorg", [IMAGE], {}, "stride is missing"),
    ("Reorg", [IMAGE], {"stride": 2}, "must divide the bottom's 22 channels"),
    ("Reorg", [(1, 4, 3, 2)], {"stride": 2}, "must divide the height and width"),
    ("Upsample", [IMAGE], {"scale": -2}, "scale must be 1 to"),
    ("Upsample", [IMAGE], {"upsample_h": 9, "upsample_w": 9}, "are for unpooling"),
    ("Upsample", [IMAGE, (2, 22, 5, 5)], {}, "the mask, of shape"),
    ("Upsample", [IMAGE, IMAGE], {"scale": 3, "pad_out_w": True}, "needs a scale of 2"),
    ("Upsample", [IMAGE, IMAGE], {"scale_h": 3}, "give both scale_h and scale_w"),
    ("Interp", [IMAGE], {"height": 3}, "give zoom_factor"),
    ("Interp", [IMAGE], {"zoom_factor": 0}, "must be positive"),
    ("Interp", [IMAGE], {"height": 0, "width": 2}, "height must be 1 to"),
    ("Interp", [IMAGE], {"zoom_factor": 2, "pad_end": 1}, "can only crop"),
    ("Interp", [IMAGE], {"zoom_factor": 2, "pad_end": -4}, "leave nothing"),
    ("Axpy", [(2, 21), IMAGE, IMAGE], {}, "one value for each item and channel"),
    ("Axpy", [(2, 22), IMAGE, (2, 22)], {}, "different shapes"),
    ("BN", [IMAGE], {"bn_mode": "LEARN", "frozen": True}, "mixes SegNet's fields"),
    ("Normalize", [(5,)], {}, "must have items and channels"),
    ("SmoothL1Loss", [IMAGE, IMAGE, (2, 3)], {}, "same items and size"),
    ("CenterLoss", [IMAGE, (2,)], {}, "num_output is missing"),
    ("CenterLoss", [IMAGE, (3,)], {"num_output": 2}, "need 2 labels"),
])  # fmt: skip
def test_bad_settings_are_named(kind, bottoms, settings, message):
    with pytest.raises(caffe.Error, match=message):
        surrounded(kind, dict(zip("abc", bottoms, strict=False)), **settings)
