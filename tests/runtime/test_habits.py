"""What people do around a forward pass: ranges, reshapes, looks, held views and Python layers."""

import threading

import numpy as np
import pytest

import caffe
import reference
from caffe import _core
from caffe import layers as L
from caffe.engine import positions
from caffe.engine.device import using
from cards import CARDS
from support import GAUSSIAN, assert_close, inputs, net_from, solver_from

CONV = {"kernel_size": 3, "pad": 1, "weight_filler": {"type": "msra"}}
SGD = 'base_lr: 0.05 lr_policy: "fixed"'


def residual(shape=(2, 8, 6, 6)):
    spec = inputs(x=shape)
    spec.first = L.Convolution(spec.x, num_output=8, **CONV)
    spec.gate = L.ReLU(spec.first, in_place=True)
    spec.second = L.Convolution(spec.gate, num_output=8, **CONV)
    spec.norm = L.BatchNorm(spec.second, in_place=True, use_global_stats=False)
    spec.sum = L.Eltwise(spec.gate, spec.norm)
    spec.pool = L.Pooling(spec.sum, pool="AVE", global_pooling=True)
    spec.flat = L.Flatten(spec.pool)
    spec.fc = L.InnerProduct(spec.flat, num_output=3, weight_filler=GAUSSIAN)
    spec.loss = L.Reduction(spec.fc, operation="SUMSQ", loss_weight=0.1)
    return spec


def passes_of(net):
    return set(net.runner.core.explain().passes)


def dense(net, values):
    weights, bias = net.params["fc"]
    return values.reshape(len(values), -1) @ weights.data.T + bias.data


@pytest.mark.parametrize("written", ["pool", "flat"])
def test_the_head_runs_on_a_blob_of_any_batch(written, device, plan, rng):
    net = net_from(residual())
    net.forward(x=rng.normal(size=(2, 8, 6, 6)))
    before = net.blobs["second"].data.copy()
    values = rng.normal(size=(5, *net.blobs[written].shape[1:]))
    net.blobs[written].reshape(*values.shape)
    net.blobs[written].data[...] = values
    assert_close(net.forward(start="flat" if written == "pool" else "fc", end="fc")["fc"], dense(net, values))  # fmt: skip
    np.testing.assert_array_equal(net.blobs["second"].data, before)


def test_flatten_shares_its_bottoms_data_as_in_caffe(device, plan, rng):
    net = net_from(residual())
    values = net.blobs["pool"].data[...] = rng.normal(size=(2, 8, 1, 1))
    assert_close(net.forward(start="fc", end="fc")["fc"], dense(net, values))


def test_a_range_reads_through_an_inserted_split(device, plan, rng):
    spec = inputs(x=(1, 3))
    spec.a = L.Power(spec.x, scale=2)
    spec.b = L.Power(spec.x, scale=3)
    net = net_from(spec)
    net.blobs["x"].reshape(4, 3)
    x = net.blobs["x"].data[...] = rng.normal(size=(4, 3))
    outputs = net.forward(start="a")
    assert_close(outputs["a"] + outputs["b"], 5 * x)
    net.backward(end="a", a=x, b=x)
    assert_close(net.blobs["x"].diff, 5 * x)


def test_layers_after_a_range_need_not_fit(device, plan, rng):
    spec = inputs(x=(1, 4, 3, 3))
    spec.a = L.Power(spec.x, scale=2)
    spec.squash = L.TanH(spec.a, in_place=True)
    spec.later = L.Power(spec.squash, scale=5, in_place=True)
    spec.fc = L.InnerProduct(spec.later, num_output=2, weight_filler=GAUSSIAN)
    net = net_from(spec)
    net.blobs["x"].reshape(1, 4, 5, 7)
    x = net.blobs["x"].data[...] = rng.normal(size=(1, 4, 5, 7))
    net.forward(end="squash")
    net.blobs["a"].diff[...] = 1
    assert_close(net.backward(start="squash")["x"], 2 / np.cosh(2 * x) ** 2)
    with pytest.raises(caffe.Error, match=r'layer "fc": blob "a" has become \(1, 4, 5, 7\)'):
        net.backward()
    with pytest.raises(caffe.Error, match="does not fit weights"):
        net.forward()


def test_backward_can_leave_the_parameters_gradients_alone(device, plan, rng):
    net = net_from(residual())
    net.forward(x=rng.normal(size=(2, 8, 6, 6)))
    lean = net.backward(param_diffs=False)["x"].copy()
    assert not any(blob.diff.any() for blobs in net.params.values() for blob in blobs)
    assert_close(net.backward()["x"], lean)
    assert net.params["first"][0].diff.any()


def test_no_habit_turns_the_plan_off(rng):
    net, fused = net_from(residual()), {"fuse_rectifiers", "fuse_sums", "skip_flatten"}
    net.forward(end="fc")
    assert fused <= passes_of(net)
    for blob in net.blobs.values():
        blob.data.sum()
    net.forward()
    assert fused <= passes_of(net)

    # A blob that is looked at after each pass is stored by it, until that stops.
    for _ in range(3):
        net.forward()
        net.blobs["second"].data.sum()
    assert "fuse_sums" not in passes_of(net)
    for _ in range(4):
        net.forward()
    assert fused <= passes_of(net)


def test_the_plan_stays_on_both_sides_of_a_python_layer():
    spec = inputs(x=(1, 4, 5, 5))
    spec.before = L.ReLU(L.Convolution(spec.x, num_output=4, **CONV))
    spec.python = L.Python(spec.before, module="python_layers", layer="Squash")
    spec.after = L.ReLU(L.Convolution(spec.python, num_output=4, **CONV))
    net = net_from(spec)
    for end in ("python", "after"):
        net.forward(end=end)
        assert "fuse_rectifiers" in passes_of(net)


def test_looks_do_not_change_the_bits_of_training(device, rng):
    x, weights = rng.normal(size=(2, 8, 6, 6)), []
    for looks in (False, True):
        caffe.set_random_seed(1)
        net = (solver := solver_from(residual(), SGD)).net
        net.blobs["x"].data[...] = x
        held = net.blobs["second"].data if looks else None
        for _ in range(4):
            solver.step(1)
            if looks:
                assert_close(net.blobs["sum"].data, held + net.blobs["first"].data)
        weights.append(net.params["first"][0].data)
    np.testing.assert_array_equal(*weights)


def test_a_look_races_with_nobody(device, rng):
    x, solvers = rng.normal(size=(2, 8, 6, 6)), []
    for _ in range(2):
        caffe.set_random_seed(1)
        solvers.append(solver_from(residual(), SGD))
        solvers[-1].net.blobs["x"].data[...] = x
    watchers = [caffe.Net("net.prototxt", caffe.TEST) for _ in range(6)]
    for net in watchers:
        net.share_with(solvers[0].net)
        net.blobs["x"].data[...] = x
        net.forward(end="gate")
    weights, bias = (blob.data.copy() for blob in solvers[0].net.params["first"])
    expected = reference.convolution(x, weights, bias, x, [1, 1], [1, 1], [1, 1], 1, False)[0]
    for net in watchers:
        net.forward(start="second", end="fc")
        net.forward(end="second")
    steps = 300 if device == "cpu" else 5
    (trainer := threading.Thread(target=solvers[0].step, args=(steps,))).start()
    for net in watchers:
        assert_close(net.blobs["first"].data, np.maximum(expected, 0))
    trainer.join()
    solvers[1].step(steps)
    np.testing.assert_array_equal(*(solver.net.params["first"][0].data for solver in solvers))


def test_a_look_that_runs_out_of_memory_can_be_repeated(rng):
    (net := (solver := solver_from(residual(), SGD)).net).blobs["x"].data[...] = 1
    solver.step(2)
    before, failures = net.params["first"][0].data.copy(), 0
    for room in range(0, 1 << 20, 512):
        _core.limit_host_memory(room)
        try:
            gradient = net.blobs["sum"].diff
            break
        except caffe.Error:
            failures += 1
        finally:
            _core.limit_host_memory(-1)
    assert failures > 5
    assert_close(gradient.sum((2, 3), keepdims=True), net.blobs["pool"].diff)
    np.testing.assert_array_equal(net.params["first"][0].data, before)


@pytest.mark.parametrize("kernel", range(2, 8))
@pytest.mark.parametrize("kind", ["Convolution", "QuaternionConvolution"])
def test_black_pixels_give_exact_zeros(kind, kernel, rng):
    spec = inputs(x=(2, 96, 20, 40))
    spec.y = getattr(L, kind)(spec.x, num_output=46, kernel_size=kernel, weight_filler=GAUSSIAN)
    net, lit = net_from(spec), rng.random((2, 1, 20, 40)) < 0.01
    y = net.forward(x=lit * rng.normal(size=(2, 96, 20, 40)) * 100)["y"]
    reached = np.lib.stride_tricks.sliding_window_view(lit, (kernel, kernel), (2, 3)).any((4, 5))
    assert any("Winograd" in kernel.name for kernel in net.runner.core.explain().kernels)
    np.testing.assert_array_equal(y != 0, np.broadcast_to(reached, y.shape))


def segmenter():
    spec = inputs(x=(1, 3, 40, 40))
    top = L.FQReLU(L.QuaternionConvolution(L.ToQuaternion(spec.x), num_output=8, kernel_size=3))
    top = L.Pooling(top, pool="AVE", kernel_size=2, stride=2)
    wide = L.ReLU(L.Scale(L.BatchNorm(L.Convolution(top, num_output=64, stride=2, **CONV))))
    deep = L.Convolution(L.LRN(wide), num_output=64, group=64, **CONV)
    top = L.Pooling(L.Concat(L.Eltwise(wide, deep), wide), pool="MAX", kernel_size=2)
    spec.scores = L.InnerProduct(L.Pooling(top, pool="AVE", global_pooling=True), num_output=5)
    top = L.Deconvolution(top, num_output=4, kernel_size=24, stride=4)
    spec.mask = L.Softmax(L.Crop(top, spec.x))
    spec.loss = L.Reduction(spec.mask, loss_weight=1)
    return spec


@pytest.mark.parametrize("card", ["T4", "H100"])
def test_a_gpu_compiles_nothing_after_the_second_size(card, rng):
    sources = set()
    keep = lambda given: sources.update(given) or [b""] * len(given)  # noqa: E731
    with using(_core.cuda_backend(-1, CARDS[card], True, keep)):
        net = net_from(segmenter())
    counts = []
    for shape in rng.integers((1, 3, 24, 24), (9, 4, 300, 300), (30, 4)):
        net.blobs["x"].reshape(*shape)
        net.forward()
        net.backward()
        counts.append(len(sources))
    assert counts[0] < counts[1] == counts[-1]

    # A size that stays gets kernels of its own in the end.
    for _ in range(101):
        net.forward()
    assert not any("any size" in kernel.name for kernel in net.runner.core.explain().kernels)


def test_a_second_size_gives_what_it_would_as_the_first(device, rng):
    x, results = rng.normal(size=(2, 3, 17, 22)), []
    for backend, warms_up in (
        (caffe.engine.device.backend(), True),
        (_core.plain_backend(), False),
    ):
        caffe.set_random_seed(1)
        with using(backend):
            net = net_from(segmenter())
        for blobs in net.params.values():
            blobs[0].data[...] += np.sin(np.arange(blobs[0].count)).reshape(blobs[0].shape) / 30
        if warms_up:
            net.blobs["x"].reshape(1, 3, 14, 14)
            net.forward(end="scores")
        net.blobs["x"].reshape(*x.shape)
        net.blobs["x"].data[...] = x
        net.forward(end="scores")
        net.blobs["scores"].diff[...] = 1
        results.append((net.blobs["scores"].data, net.backward(start="scores")["x"]))
    for ours, plain in zip(*results, strict=True):
        assert_close(ours, plain)


def test_a_pass_that_a_habit_has_cut_runs_whole_or_not_at_all():
    spec = inputs(x=(2, 8, 6, 4))
    spec.dropped = L.Dropout(spec.x)
    spec.conv = L.QuaternionConvolution(spec.dropped, num_output=64, kernel_size=3)
    spec.y = L.QFC(L.TanH(spec.conv), num_output=2)
    refusals = 0
    for room in range(0, 40000, 2000):
        net = net_from(spec, caffe.TRAIN, force_backward=True)
        for _ in range(2):
            net.forward()
            net.backward(start="dropped")
        before = positions.cursors(net.runner)
        _core.limit_host_memory(room)
        try:
            net.runner.forward()
        except caffe.Error:
            refusals += 1
            _core.limit_host_memory(-1)
            assert positions.cursors(net.runner) == before
        finally:
            _core.limit_host_memory(-1)
    assert refusals


def test_a_look_at_a_top_with_an_earlier_larger_shape_keeps_the_data_that_it_shares():
    spec = inputs(x=(4, 3, 2))
    spec.doubled = L.Power(spec.x, scale=2)
    spec.flat = L.Flatten(spec.doubled)
    spec.y = L.TanH(spec.flat)
    net = net_from(spec, caffe.TEST)
    net.forward()
    net.blobs["x"].reshape(1, 3, 2)
    net.forward(x=np.ones((1, 3, 2)), end="doubled")
    assert (net.blobs["flat"].data[0] == 2).all()
    assert (net.blobs["doubled"].data == 2).all()


@pytest.mark.parametrize("in_place", [False, True])
def test_backward_refuses_a_python_layer_that_was_reshaped_since_it_ran(in_place):
    spec = inputs(x=(2, 3))
    spec.y = L.Python(L.TanH(spec.x), module="python_layers", layer="Squash", in_place=in_place)
    net = net_from(spec, caffe.TRAIN, force_backward=True)
    net.forward()
    net.blobs["x"].reshape(4, 3)
    net.reshape()
    with pytest.raises(caffe.Error, match=r"has become \(4, 3\) since this layer ran forward"):
        net.backward()
    net.forward()
    assert net.backward(**{net.outputs[0]: np.ones((4, 3))})["x"] == pytest.approx(1)
