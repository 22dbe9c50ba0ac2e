"""Images in and out: output padding, FromQuaternion, L1Loss, PSNR and IoU."""

import numpy as np
import pytest

import caffe
from caffe import layers as L
from caffe.engine.scoring import score_each_record
from sequence_reference import assert_follows, left_matrix, net_of, randomise
from support import assert_close, inputs, net_from, single_layer, solver_from


@pytest.mark.parametrize("kind", ["Deconvolution", "QuaternionDeconvolution"])
@pytest.mark.parametrize(("stride", "dilation", "pad", "extra"), [
    (2, 1, 1, [1, 1]), (3, 1, 0, [2, 0]), (1, 3, 0, [1, 2]), (2, 3, 2, [2, 1]),
])  # fmt: skip
def test_output_padding(kind, stride, dilation, pad, extra, tolerance, plan, rng):
    arrays, outputs = [rng.normal(size=(2, 8, 3, 4))], 12 if kind == "Deconvolution" else 3
    window = {"kernel_size": 3, "stride": stride, "dilation": dilation, "pad": pad}
    randomise(net := net_of(kind, arrays, num_output=outputs, output_padding=extra, **window), rng)

    def define(arrays, blobs):
        sizes = (np.array([3, 4]) - 1) * stride + 2 * dilation + 1 + extra
        y = np.zeros((2, 12, *sizes)) + blobs[1][:, None, None]
        for i, j in np.ndindex(3, 3):
            w = blobs[0][..., i, j]
            w = w.T if outputs == 12 else left_matrix(np.hstack(w.reshape(2, 3, 4)))
            reached = y[..., i * dilation :: stride, j * dilation :: stride]
            reached[..., :3, :4] += np.einsum("oc,nchw->nohw", w, arrays[0])
        return [y[..., pad : sizes[0] - pad, pad : sizes[1] - pad]]

    assert_follows(net, arrays, define, rng, tolerance)


@pytest.mark.parametrize(("kind", "message"), [
    ("Convolution", "output_padding is for Deconvolution"),
    ("Deconvolution", "must be less than the stride"),
])  # fmt: skip
def test_output_padding_is_refused(kind, message):
    with pytest.raises(caffe.Error, match=message):
        single_layer(kind, (1, 1, 4, 4), num_output=1, kernel_size=2, stride=2, output_padding=2)


@pytest.mark.parametrize(("settings", "picked"), [
    ({}, [1, 2, 3]), ({"channel_order": "BGR"}, [3, 2, 1]), ({"grey": True}, [0]),
])  # fmt: skip
def test_from_quaternion_undoes_to_quaternion(settings, picked, device, plan, rng):
    net = net_of("FromQuaternion", arrays := [rng.normal(size=(2, 4, 3, 5))], **settings)
    assert_follows(net, arrays, lambda x, _: [x[0][:, picked]], rng)
    spec = inputs(x=(image := arrays[0][:, picked]).shape)
    order = settings.get("channel_order", "RGB")
    spec.y = L.FromQuaternion(L.ToQuaternion(spec.x, channel_order=order), **settings)
    assert_close(net_from(spec).forward(x=image)["y"], image)


@pytest.mark.parametrize(("mode", "divisor"), [(None, 3), ("FULL", 3 * 700), ("NONE", 1)])
def test_l1_loss(mode, divisor, device, rng):
    arrays = list(rng.normal(size=(2, 3, 700)))
    net = net_of("L1Loss", arrays, **{"loss_param": {"normalization": mode}} if mode else {})
    assert_follows(net, arrays, lambda x, _: [abs(x[0] - x[1]).sum() / divisor], rng)


def psnr(a, b, peak=1):
    errors = np.square((a - b).astype(float)).reshape(len(a), -1).mean(1)
    return np.minimum(10 * np.log10(peak**2 / (errors + 1e-99)), 100).mean()


def iou(predicted, labels, classes):
    """The mean, and each class's. Label 255 is ignored."""
    predicted, labels = predicted[labels != 255], labels[labels != 255]
    both, either = (
        np.array([combine(predicted == c, labels == c).sum() for c in classes])
        for combine in (np.logical_and, np.logical_or)
    )
    return np.mean(both[either > 0] / either[either > 0]), both / np.maximum(either, 1)


def test_psnr(device, plan, rng):
    a, b = rng.uniform(0, 255, (2, 3, 3, 29, 31))
    b[0], b[1] = a[0], a[1] + 1
    assert_close(net_of("PSNR", [a, b], peak=255).forward(x0=a, x1=b)["y0"], psnr(a, b, 255), 1e-5)


@pytest.mark.parametrize("channels", [1, 19])
def test_iou(channels, device, plan, rng):
    scores = rng.normal(size=(3, channels, 9, 11))
    scores[:, 2:3] = -9  # a class that is nowhere
    labels = rng.choice([0, 1, 255, *range(3, channels)], (3, 9, 11))
    settings = {"threshold": 0.5} if channels == 1 else {}
    net = net_of("IoU", [scores, labels], 2, [1], ignore_label=255, **settings)
    predicted = scores.argmax(1) if channels > 1 else scores[:, 0] > 0.5
    expected = iou(predicted, labels, range(channels) if channels > 1 else [1])
    for actual, wanted in zip(net.forward(x0=scores, x1=labels).values(), expected, strict=True):
        assert_close(actual, wanted, 1e-6)
    with pytest.raises(caffe.Error, match="label 20 is out of range"):
        net.forward(x0=scores, x1=np.full(labels.shape, 20))


def judged_net(batch):
    spec = caffe.NetSpec()
    spec.x, spec.target, spec.mask = L.Data(source="set.npz", batch_size=batch, ntop=3)
    spec.y = L.Scale(spec.x)
    spec.loss = L.L1Loss(spec.y, spec.target)
    spec.psnr = L.PSNR(spec.y, spec.target)
    spec.iou, spec.each = L.IoU(spec.y, spec.mask, ignore_label=255, ntop=2)
    return spec


@pytest.fixture
def whole_set(rng):
    """Its images differ in their noise and their classes. Gives the scores of leaving them alone."""
    x = rng.normal(size=(11, 4, 5, 6)).astype("f")
    target = x * (1 + rng.normal(size=x.shape) * np.geomspace(0.01, 1, 11)[:, None, None, None])
    mask = np.where(rng.random((11, 5, 6)) < np.linspace(0, 1, 11)[:, None, None], 1, x.argmax(1))
    mask[::3, :4] = 255
    np.savez("set.npz", x=x, target=target, mask=mask.astype("f"))
    mean, each = iou(x.argmax(1), mask, range(4))
    return {"psnr": psnr(x, target), "iou": mean, "each": each}


@pytest.mark.parametrize("batch", [1, 4, 11, 16])
def test_a_test_scores_the_whole_set_at_any_batch_size(batch, whole_set, device):
    net = net_from(judged_net(batch), caffe.TEST, force_backward=False)
    scores = score_each_record(net.runner, lambda: None).means()
    for name, expected in whole_set.items():
        assert_close(scores[name], expected, 1e-5)


@pytest.mark.parametrize("name", ["psnr", "iou"])
def test_keep_best_keeps_the_highest(name, whole_set):
    settings = 'base_lr: -0.002 lr_policy: "fixed" max_iter: 6 test_iter: 0 test_interval: 2'
    solver = solver_from(judged_net(4), f'{settings} keep_best: "{name}" snapshot_prefix: "run"')
    solver.solve()
    with np.load("set.npz") as arrays:
        kept, last = (
            caffe.load(file).evaluate(dict(arrays))[name]
            for file in (solver.snapshots.best_file, solver.snapshots.last_weights)
        )
    assert kept == pytest.approx(whole_set[name], rel=1e-5)  # it learns the wrong way
    assert kept > last


@pytest.mark.parametrize(("kind", "settings", "message"), [
    ("L1Loss", {"loss_param": {"ignore_label": 1}}, "cannot apply ignore_label"),
    ("IoU", {"accuracy_param": {"ignore_label": 1}}, "cannot apply ignore_label"),
    ("PSNR", {"peak": 0}, "peak must be positive"),
])  # fmt: skip
def test_refuses(kind, settings, message):
    with pytest.raises(caffe.Error, match=message):
        net_of(kind, [np.ones((2, 1))] * 2, **settings)
