"""The solver's update, schedule, log and snapshots."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe import layers as L
from caffe import models
from support import GAUSSIAN, ROOT, assert_close, inputs, solver_from

FIXED = 'base_lr: 0.05 lr_policy: "fixed"'


def regression(settings):
    spec = inputs(x=(4, 3), target=(4, 2))
    spec.fc = L.InnerProduct(
        spec.x, num_output=2, weight_filler=GAUSSIAN, param=[{"decay_mult": 3}, {"lr_mult": 2}]
    )
    spec.loss = L.EuclideanLoss(spec.fc, spec.target, loss_weight=1.5)
    solver = solver_from(spec, settings)
    for name in ("x", "target"):
        solver.net.blobs[name].data.flat = np.random.default_rng(0).normal(size=12)
    return solver


@pytest.mark.parametrize(
    "extra", ["", "iter_size: 3", 'regularization_type: "L1"', "clip_gradients: 0.7 iter_size: 2"]
)
def test_sgd_follows_its_definition(extra, device, plan):
    solver = regression(
        f'base_lr: 0.05 lr_policy: "exp" gamma: 0.9 momentum: 0.8 weight_decay: 0.02 {extra}'
    )
    net, param = solver.net, solver.param
    x, target = net.blobs["x"].data, net.blobs["target"].data
    values = [blob.data.astype(float) for blob in net.params["fc"]]
    history = [0, 0]
    for i in range(20):
        error = 1.5 * (x @ values[0].T + values[1] - target) / 4 * param.iter_size
        gradients = [error.T @ x, error.sum(0)]
        norm = np.sqrt(sum((g**2).sum() for g in gradients))
        scale = (min(0.7 / norm, 1) if "clip" in extra else 1) / param.iter_size
        for k, (lr_mult, decay_mult) in enumerate([(1, 3), (2, 1)]):
            decay = 0.02 * decay_mult * (np.sign(values[k]) if "L1" in extra else values[k])
            history[k] = 0.8 * history[k] + 0.05 * 0.9**i * lr_mult * (scale * gradients[k] + decay)
            values[k] = values[k] - history[k]
    solver.step(7)
    solver.step(13)
    for blob, value, step in zip(net.params["fc"], values, history, strict=True):
        assert_close(blob.data, value, 1e-5)
        assert_close(blob.diff, step)


@pytest.mark.parametrize(
    ("policy", "factor"),
    [
        ('"fixed"', lambda i: 1),
        ('"step" gamma: 0.5 stepsize: 3', lambda i: 0.5 ** (i // 3)),
        ('"exp" gamma: 0.9', lambda i: 0.9**i),
        ('"inv" gamma: 0.1 power: 0.75', lambda i: (1 + 0.1 * i) ** -0.75),
        ('"poly" power: 2 max_iter: 10', lambda i: (1 - i / 10) ** 2),
        ('"sigmoid" gamma: -1 stepsize: 4', lambda i: 1 / (1 + np.exp(i - 4))),
        ('"cosine" max_iter: 10', lambda i: np.cos(np.pi * i / 20) ** 2),
        (
            '"cosine" max_iter: 8 warmup_iter: 4',
            lambda i: [0.25, 0.5, 0.75, 1, 1, 0.853553, 0.5, 0.146447][i],
        ),
        (
            '"multistep" gamma: 0.1 stepvalue: 5 warmup_iter: 2',
            lambda i: [0.5, 1, 1, 1, 1, 0.1, 0.1, 0.1][i],
        ),
        (
            '"multistep" gamma: 0.5 stepvalue: [2, 2, 6]',
            lambda i: 0.5 ** sum(i >= s for s in (2, 3, 6)),
        ),
    ],
)
def test_rate_policy(policy, factor, capsys):
    regression(f"base_lr: 0.05 display: 1 lr_policy: {policy}").step(8)
    logged = re.findall(r"lr = (\S+)", capsys.readouterr().err)
    np.testing.assert_allclose(np.array(logged, float), [0.05 * factor(i) for i in range(8)], 1e-5)


def test_log_has_caffes_lines(capsys):
    regression(f"{FIXED} max_iter: 4 display: 2 test_iter: 1 test_interval: 4 snapshot: 3").solve()
    lines = capsys.readouterr().err.splitlines()
    prefix = r"I\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ \w+\.py:\d+\] "
    assert all(re.match(prefix, line) for line in lines)
    test = ["Testing net (#0)", "    Test net output #0: loss = N (* N = N loss)"]
    train = [
        "Iteration N (N iter/s, Ns/N iters), loss = N",
        test[1].replace("Test", "Train"),
        "Iteration N, lr = N",
    ]
    test[0] = f"Iteration N, {test[0]}"
    saved = [
        "Snapshotting to binary proto file solver_iter_N.caffemodel",
        "Snapshotting solver state to binary proto file solver_iter_N.solverstate",
    ]
    messages = [
        re.sub(r"(?<!#)\d+(\.\d+)?(e.\d+)?", "N", re.sub(prefix, "", line)) for line in lines
    ]
    assert messages[1:] == [
        "Solving ", "Learning Rate Policy: fixed", *test, *train, *train, *saved, *saved,
        "Iteration N, loss = N", *test, "Optimization Done.",
    ]  # fmt: skip


def test_average_loss_smooths_the_iteration_line(capsys):
    regression(f"{FIXED} display: 1 average_loss: 3").step(6)
    log = capsys.readouterr().err
    smoothed, each = (
        np.array(re.findall(p, log), float) for p in (r"\), loss = (\S+)", r"= (\S+) loss\)")
    )
    assert_close(smoothed, [each[max(i - 2, 0) : i + 1].mean() for i in range(6)])


def digits_solver(folder="run", **changes):
    project = models.build("mnist/FQReLU-QFC-1-4", data="mnist-sample", epochs=1)
    project.train_test.layer[0].transform_param.pad = 2
    for field, value in changes.items():
        setattr(project.solver, field, value)
    return caffe.get_solver(project.write(folder, overwrite=True))


def all_weights(solver):
    return np.concatenate([b.data.ravel() for blobs in solver.net.params.values() for b in blobs])


def test_learns_digits(tolerance):
    solver = digits_solver()
    solver.solve()
    assert solver.test()["accuracy"] > 0.75
    # The test net has the training weights without being told.
    assert solver.test_nets[0].forward()["accuracy"] > 0.6


def test_a_resumed_run_ends_with_the_same_bits(device):
    whole = digits_solver(random_seed=3, max_iter=200, snapshot=120, test_interval=50)
    whole.solve()
    shutil.move("run", "moved")
    resumed = digits_solver(random_seed=4, max_iter=200, test_interval=50)
    resumed.solve("moved/snapshots/model_iter_120.solverstate")
    np.testing.assert_array_equal(all_weights(resumed), all_weights(whole))


def test_how_steps_are_grouped_changes_nothing(device):
    together, apart = digits_solver(random_seed=3), digits_solver(random_seed=3)
    together.step(12)
    for _ in range(12):
        apart.step(1)
    np.testing.assert_array_equal(all_weights(apart), all_weights(together))


def test_snapshots_of_format_1_still_resume():
    solver = regression(f"{FIXED} momentum: 0.9")
    solver.restore(ROOT / "tests" / "stored" / "format_1_iter_3.solverstate")
    assert solver.iter == 3
    solver.step(1)
    assert_close(solver.net.params["fc"][1].data, [0.454608, 0.1953967], 1e-5)


def test_another_runs_snapshots_are_kept():
    regression(f"{FIXED} max_iter: 2").solve()
    first = Path("solver_iter_2.caffemodel").read_bytes()
    regression(f"{FIXED} max_iter: 2").solve()
    assert Path("solver_iter_2.caffemodel").read_bytes() != first
    assert [path.read_bytes() for path in Path().glob("before-*/*.caffemodel")] == [first]


def test_an_unwritable_folder_is_found_before_training():
    solver = regression(f'{FIXED} max_iter: 5 snapshot_prefix: "net.prototxt/run"')
    with pytest.raises(caffe.Error, match=r"cannot write snapshots to net\.prototxt"):
        solver.solve()
    assert solver.iter == 0


def test_divergence_stops_training():
    with pytest.raises(caffe.Error, match=r"loss is (inf|nan) at iteration \d+"):
        regression('base_lr: 1e6 lr_policy: "fixed" max_iter: 100').solve()
    assert not list(Path().glob("*.caffemodel"))


def test_a_stop_from_a_test_keeps_the_weights_that_were_tested():
    spec = inputs(x=(2, 4))
    spec.loss = L.Reduction(L.InnerProduct(spec.x, num_output=1), loss_weight=1)
    solver = solver_from(spec, 'base_lr: 1 lr_policy: "fixed" test_iter: 1 test_interval: 5')

    class Stopper(caffe.Monitor):
        def tested(self, solver, net_index, scores):
            if solver.iter == 10:
                solver.stop()

    solver.monitors.append(Stopper())
    solver.step(50)
    assert solver.iter == 10
