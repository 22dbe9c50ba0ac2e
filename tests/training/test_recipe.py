"""AdamW, label smoothing, mixing, jitter, erasing, averaging, validation and early stopping."""

import colorsys
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import caffe
from caffe import layers as L
from support import GAUSSIAN, assert_close, inputs


def source_net(x, *others, batch=None, phase=caffe.TRAIN, seed=0, **transform):
    np.savez("arrays.npz", x, *others)
    spec = caffe.NetSpec()
    tops = L.Data(source="arrays.npz", batch_size=batch or len(x), shuffle=False, transform_param=transform, ntop=1 + len(others))  # fmt: skip
    for name, top in zip("xyz", tops if others else [tops], strict=False):
        spec[name] = top
    caffe.set_random_seed(seed)
    return caffe.Net(spec, phase)


def classifier(source="arrays.npz", batch=16, smoothing=0, **transform):
    spec = caffe.NetSpec()
    spec.x, spec.y = L.Data(source=source, batch_size=batch, transform_param={"scale": 1 / 255} | transform, ntop=2)  # fmt: skip
    spec.conv = L.Convolution(spec.x, num_output=4, kernel_size=3, weight_filler=GAUSSIAN)
    spec.norm = L.BatchNorm(spec.conv, moving_average_fraction=0.9)
    spec.relu = L.ReLU(spec.norm)
    spec.fc = L.InnerProduct(spec.relu, num_output=3, weight_filler={"type": "xavier"})
    spec.accuracy = L.Accuracy(spec.fc, spec.y)
    spec.loss = L.SoftmaxWithLoss(spec.fc, spec.y, loss_param={"label_smoothing": smoothing})
    return spec


@pytest.fixture
def colours(rng):
    """Each class has one bright channel."""
    y = np.arange(103) % 3
    x = rng.integers(0, 200, (103, 3, 8, 8)) + 25 * (np.arange(3) == y[:, None])[..., None, None]
    np.savez("arrays.npz", x=x.astype(np.uint8), y=y)
    return x.astype(np.uint8), y


def linear_solver(rng, **fields):
    spec = inputs(x=(8, 5), y=(8, 3))
    spec.fc = L.InnerProduct(spec.x, num_output=3, weight_filler=GAUSSIAN, param=[{}, {"lr_mult": 2, "decay_mult": 0}])  # fmt: skip
    spec.loss = L.EuclideanLoss(spec.fc, spec.y)
    solver = caffe.get_solver(spec, **fields)
    for name in "xy":
        solver.net.blobs[name].data[...] = rng.normal(size=solver.net.blobs[name].shape)
    return solver


def test_adamw_follows_its_formula_in_float64(device, rng):
    solver = linear_solver(rng, type="AdamW", base_lr=0.05, weight_decay=0.3, delta=1e-2, lr_policy="exp", gamma=0.9)  # fmt: skip
    x, y = (solver.net.blobs[name].data.astype(float) for name in "xy")
    values = [blob.data.astype(float) for blob in solver.net.params["fc"]]
    means, squares = [0, 0], [0, 0]
    for t in range(1, 21):
        error = (x @ values[0].T + values[1] - y) / 8
        for i, gradient in enumerate([error.T @ x, error.sum(0)]):
            rate = 0.05 * 0.9 ** (t - 1) * (1 + i)
            means[i] = 0.9 * means[i] + 0.1 * gradient
            squares[i] = 0.999 * squares[i] + 0.001 * gradient**2
            step = means[i] / (1 - 0.9**t) / (np.sqrt(squares[i] / (1 - 0.999**t)) + 1e-2)
            values[i] = values[i] * (1 - rate * 0.3 * (1 - i)) - rate * step
    solver.step(20)
    for blob, expected in zip(solver.net.params["fc"], values, strict=True):
        assert_close(blob.data, expected, 2e-5)


def test_the_average_weighs_each_iteration_by_the_decay(device, rng):
    solver, seen = linear_solver(rng, base_lr=0.1, ema_decay=0.8), []
    for _ in range(7):
        solver.step(1)
        seen.append(solver.net.params["fc"][0].data.astype(float))
    expected = np.average(seen, 0, 0.8 ** np.arange(7)[::-1])
    assert_close(solver.averages[0].data, expected, 1e-6)
    with solver.averaged():
        assert_close(solver.net.params["fc"][0].data, expected, 1e-6)
    assert (solver.net.params["fc"][0].data == seen[-1]).all()


@pytest.mark.parametrize(("smoothing", "mixes"), [(0.1, False), (0, True), (0.3, True), (1, False)])
def test_soft_targets_give_the_cross_entropy_and_its_gradient(device, rng, smoothing, mixes):
    spec = inputs(x=(6, 5), y=(6,), **({"m": (6, 2)} if mixes else {}))
    spec.loss = L.SoftmaxWithLoss(*spec.tops.values(), loss_param={"label_smoothing": smoothing, "ignore_label": 4})  # fmt: skip
    (param := spec.to_proto()).force_backward = True
    x, y = rng.normal(0, 30, (6, 5)), np.array([0, 1, 4, 2, 3, 0])
    other, share = np.array([1, 1, 0, 4, 2, 3]), rng.random(6) if mixes else np.ones(6)
    net = caffe.Net(param, caffe.TRAIN)
    loss = net.forward(x=x, y=y, **({"m": np.c_[other, share]} if mixes else {}))["loss"]
    share = np.where(other == 4, 1, share)[:, None]
    targets = (np.eye(5)[y] * share + np.eye(5)[other] * (1 - share)) * (
        1 - smoothing
    ) + smoothing / 5
    counted = (y != 4)[:, None] / 5
    assert_close(loss, -(targets * special.log_softmax(x, 1) * counted).sum(), 1e-5)
    assert_close(net.backward()["x"], (special.softmax(x, 1) - targets) * counted, 1e-5)


@pytest.mark.parametrize("alpha", [0.2, 1, 4])
def test_mixup_blends_neighbours_by_a_beta_share(device, rng, alpha):
    x, y = rng.normal(size=(1001, 2, 3)).astype("f4"), rng.integers(9, size=1001)
    out = source_net(x, y, mixup_alpha=alpha).forward()
    partner, share = np.r_[np.arange(1000) ^ 1, 999], out["y_mixture"][:, 1, None, None]
    assert (out["y"] == y).all() and (out["y_mixture"][:, 0] == y[partner]).all()
    assert_close(out["x"], x * share + x[partner] * (1 - share), 1e-6)
    assert stats.kstest(share.ravel(), stats.beta(alpha, alpha).cdf).statistic < 0.05


def test_cutmix_pastes_a_box_and_reports_its_area(device):
    x = np.broadcast_to(np.arange(200, dtype="u1")[:, None, None, None], (200, 3, 12, 20))
    out = source_net(x, np.arange(200), cutmix_alpha=1).forward()
    pasted = out["x"] != x
    assert (out["x"][pasted] == (x ^ 1)[pasted]).all()
    assert (pasted == pasted.any(2, keepdims=True) & pasted.any(3, keepdims=True)).all()
    assert_close(out["y_mixture"][:, 1], 1 - pasted.mean((1, 2, 3)), 1e-6)
    assert 0.2 < pasted.mean() < 0.35  # a half, less what falls outside


def test_erasing_zeroes_one_box_after_the_mean(device):
    x = np.full((400, 3, 32, 32), 9, "u1")
    out = source_net(x, erase_probability=0.5, mean_value=2).forward()["x"]
    erased = out == 0
    assert (out[~erased] == 7).all()
    assert (erased == erased.any(2, keepdims=True) & erased.any(3, keepdims=True)).all()
    areas = erased.mean((1, 2, 3))
    assert 0.4 < (areas > 0).mean() < 0.6
    assert 0.015 < areas[areas > 0].min() < 0.04 and 0.3 < areas.max() < 0.36


def grey(x):
    return np.einsum("nchw,c->nhw", x, [0.2989, 0.587, 0.114])[:, None]


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_jitter_moves_away_from_a_grey_by_one_factor(device, rng, name):
    x = rng.integers(256, size=(60, 3, 33, 35)).astype("u1")
    x[:, :, 0, 0] = 90, 160, 100  # this pixel is never clipped, and so shows the factor
    out = source_net(x, **{name: 0.4}).forward()["x"]
    base = {"brightness": 0, "contrast": grey(x).mean((2, 3), keepdims=True), "saturation": grey(x)}[name]  # fmt: skip
    factors = ((out - base) / (x - base + 1e-9))[:, :1, :1, :1]
    assert 0.6 <= factors.min() < 0.7 and 1.3 < factors.max() <= 1.4
    assert_close(out, (base + factors * (x - base)).clip(0, 255), 1e-5)


def test_hue_turns_all_pixels_alike(device, rng):
    x = rng.random((20, 3, 4, 5)).astype("f4")
    x[:, :, 0, 0], x[:, :, 0, 1] = (1, 0, 0), 0.5
    out, turns = source_net(x, hue=0.3).forward()["x"], []
    for before, after in zip(x.reshape(20, 3, -1), out.reshape(20, 3, -1), strict=True):
        turns.append(turn := (colorsys.rgb_to_hsv(*after[:, 0])[0] + 0.5) % 1 - 0.5)
        hsv = [colorsys.rgb_to_hsv(*pixel.astype(float)) for pixel in before.T]
        assert_close(after.T, [colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv], 1e-5)
    assert -0.3 <= min(turns) < -0.15 and 0.15 < max(turns) <= 0.3


EVERYTHING = {
    "brightness": 0.2, "contrast": 0.2, "saturation": 0.2, "hue": 0.1, "erase_probability": 0.3,
    "mixup_alpha": 0.3, "cutmix_alpha": 1, "mirror": True, "pad": 1, "crop_size": 8,
}  # fmt: skip


def test_a_test_net_is_not_augmented(colours):
    x, y = colours
    random_parts = {name: value for name, value in EVERYTHING.items() if name != "mirror"}
    out = source_net(x, y, phase=caffe.TEST, **random_parts).forward()
    assert out.keys() == {"x", "y"} and (out["x"] == x).all()


def test_augmentation_is_the_same_layer_by_layer(device, colours, monkeypatch):
    losses = []
    for plan in ("on", "off"):
        monkeypatch.setenv("CAFFE_PLAN", plan)
        solver = caffe.get_solver(classifier(**EVERYTHING), base_lr=0.01, random_seed=1)
        solver.step(3)
        losses.append(solver.net.blobs["loss"].data.copy())
    assert_close(*losses)


@pytest.mark.parametrize(
    ("transform", "others", "cause"),
    [
        ({"hue": 0.7}, [np.zeros(4)], "hue must be 0 to 0.5"),
        ({"mixup_alpha": 1}, [np.zeros((4, 2))], "one class label"),
        ({"mixup_alpha": 1}, [], "two tops"),
        ({"mixup_alpha": 1, "batch": 1}, [np.zeros(4)], "batch_size of at least 2"),
        ({"mirror": True}, [np.zeros((4, 3, 16, 16))], "cannot be cropped or mirrored"),
    ],
)
def test_augmentation_that_cannot_apply_is_refused(transform, others, cause):
    with pytest.raises(caffe.Error, match=cause):
        source_net(np.zeros((4, 3, 8, 8), "u1"), *others, **transform)


def test_only_softmax_can_learn_from_mixed_labels(colours):
    spec = classifier(mixup_alpha=1)
    spec.hinge = L.HingeLoss(spec.fc, spec.y)
    with pytest.raises(caffe.Error, match="HingeLoss cannot read labels that mixup"):
        caffe.Net(spec, caffe.TRAIN)


def full_recipe(prefix, **fields):
    settings = {
        "type": "AdamW", "base_lr": 0.02, "weight_decay": 0.05, "ema_decay": 0.7, "max_iter": 200,
        "validation": 0.25, "test_interval": 4, "keep_best": "loss", "patience": 3, "snapshot": 6,
        "random_seed": 3, "snapshot_prefix": prefix, "display": 2,
    }  # fmt: skip
    return caffe.get_solver(classifier(smoothing=0.1, **EVERYTHING), **settings | fields)


class StopAt(caffe.Monitor):
    def __init__(self, iteration):
        self.iteration = iteration

    def trained(self, solver, losses):
        if solver.iter >= self.iteration:
            solver.stop()


@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_the_whole_recipe_resumes_to_the_same_bits(colours, form):
    whole = full_recipe("a/m", snapshot_format=form)
    whole.solve()
    assert whole.iter == whole.best.state.iter + 3 * 4 < 200
    for stop in (5, 8, 12, whole.iter - 3, 1000, 1000):
        broken = full_recipe("b/m", snapshot_format=form)
        broken.resume()
        broken.monitors.append(StopAt(stop))
        broken.solve()
    assert broken.best.state == whole.best.state and broken.iter == whole.iter
    for ours, theirs in zip(*([*s.learnables, *s.averages] for s in (whole, broken)), strict=True):
        assert (ours.data == theirs.data).all()
    x = colours[0]
    best = [caffe.load(solver.snapshots.best_file).predict(x) for solver in (whole, broken)]
    assert (best[0] == best[1]).all() and not list(Path().glob("*/before-*"))
    tests = [[row for row in Path(f"{f}/m_metrics.csv").read_text().split() if "solver" not in row] for f in "ab"]  # fmt: skip
    assert tests[0] == tests[1]


class Tests(caffe.Monitor):
    __test__ = False

    def __init__(self):
        self.scores = {}

    def tested(self, solver, net_index, scores):
        self.scores[solver.iter, net_index] = scores


def test_the_best_file_has_the_averaged_weights_of_the_best_test(device, colours):
    solver = full_recipe("m", patience=0, max_iter=22, snapshot=0)
    solver.monitors.append(tests := Tests())
    solver.solve()
    (iteration, _), best = min(tests.scores.items(), key=lambda item: item[1]["loss"])
    assert solver.best.state.iter == iteration and (22, 0) in tests.scores
    held = solver.test_nets[0].runner.record_counts[0]
    rows = caffe.data.holding_out.held_out(103, 0.25, colours[1])
    assert held == rows.sum() == 26 and solver.net.runner.record_counts[0] == 77
    assert np.ptp(np.bincount(colours[1][rows])) <= 1
    scores = caffe.load("m_best.caffemodel").evaluate(*(array[rows] for array in colours))
    for name in ("loss", "accuracy"):
        assert scores[name] == pytest.approx(best[name], rel=1e-6)


def test_training_never_sees_the_held_out_records():
    np.savez("arrays.npz", x=np.arange(50.0)[:, None], y=np.zeros(50))
    spec = caffe.NetSpec()
    spec.x, spec.y = L.Data(source="arrays.npz", batch_size=10, ntop=2)
    solver = caffe.get_solver(spec, base_lr=0, validation=0.2, test_interval=9)
    trained = {v for _ in range(12) for v in solver.net.forward()["x"].flat}
    tested = set(solver.test_nets[0].forward()["x"].flat)
    assert len(trained) == 40 and trained | tested == set(range(50))


def test_a_test_on_training_records_is_refused(colours):
    (net := classifier().to_proto()).layer.insert(1, net.layer[0])
    for layer, phase in zip(net.layer, (caffe.TRAIN, caffe.TEST), strict=False):
        layer.include.add(phase=phase)
    net.layer[1].data_param.validation = 0.2
    with pytest.raises(caffe.Error, match="training would see the records that it tests on"):
        caffe.get_solver(net, base_lr=0.1, test_iter=0, test_interval=1)


@pytest.mark.parametrize("batch", [1, 16, 103, 200])
def test_a_test_iter_of_zero_scores_each_record_once(device, colours, batch):
    solver = caffe.get_solver(classifier(batch=batch), base_lr=0.01, test_iter=0, test_interval=99)
    solver.step(2)
    solver.net.save("w.caffemodel")
    chances = caffe.load("w.caffemodel").predict(colours[0])
    for _ in range(2):
        scores = solver.test()
        assert scores["accuracy"] == pytest.approx((chances.argmax(1) == colours[1]).mean())
        assert scores["loss"] == pytest.approx(
            -np.log(chances[range(103), colours[1]]).mean(), 1e-4
        )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"ema_decay": 1}, "ema_decay must be"),
        ({"validation": 10}, "validation must be"),
        ({"validation": 0.001}, "too few"),
        ({"keep_best": "acuracy"}, 'Did you mean "accuracy"'),
        ({"validation": 0}, "need a test net"),
        ({"learning_rate": 1}, 'no field "learning_rate"'),
    ],
)
def test_bad_settings_are_named(colours, fields, cause):
    with pytest.raises(caffe.Error, match=cause):
        full_recipe("m", **fields)


def test_a_snapshot_says_when_averaging_has_changed(colours):
    full_recipe("m", max_iter=6).solve()
    with pytest.raises(caffe.Error, match="saved with an ema_decay"):
        full_recipe("m", ema_decay=0).restore("m_iter_6.solverstate")
