"""The plan must be invisible: random nets give the same blobs with it on and off."""

import numpy as np
import pytest

import caffe
from caffe import layers as L
from support import GAUSSIAN, assert_close, give_statistics, inputs, net_from, solver_from


def random_net(rng):
    """Images go through random blocks, with branches and in-place layers, to a loss."""
    items, side = int(rng.choice([1, 3, 14])), int(rng.integers(9, 17))
    spec = caffe.NetSpec()
    shape = [items, int(rng.choice([1, 3])), side, side]
    spec.x = L.DummyData(shape={"dim": shape}, data_filler=GAUSSIAN)
    spec.target = L.Input(shape={"dim": [items, 8]})
    top = spec.q = L.ToQuaternion(spec.x, channel_order=rng.choice(["RGB", "BGR"]))

    def add(kind, *bottoms, **settings):
        spec[name := f"{kind}{len(spec.tops)}"] = getattr(L, kind)(*bottoms, **settings)
        return spec[name]

    def convolve(bottom, kernel, pad, width=0):
        real = rng.random() < 0.4
        settings = {"weight_filler": {"type": "qhe"}, "bias_filler": GAUSSIAN}
        if rng.random() < 0.15:
            settings["param"] = [{"lr_mult": 0}] * 2
        elif width and kernel == 3:  # these all have the same shape, so they can share
            settings["param"] = [{"name": f"shared {real} {width} {rng.integers(2)}"}]
        return add(
            "Convolution" if real else "QuaternionConvolution", bottom,
            num_output=(width or int(rng.integers(1, 7))) * (4 if real else 1), kernel_size=kernel, pad=pad,
            **settings,
        )  # fmt: skip

    def rectify(bottom):
        for _ in range(rng.choice([0, 1, 1, 1, 2])):
            kind = rng.choice(["FQReLU", "SQReLU", "ReLU"])
            settings = {"negative_slope": rng.choice([0.3, -0.5])} if kind == "ReLU" else {}
            bottom = add(kind, bottom, in_place=bool(rng.integers(2)), **settings)
        return bottom

    def normalise(bottom):
        if rng.random() < 0.8:
            bottom = add(
                "BatchNorm",
                bottom,
                in_place=bool(rng.integers(2)),
                eps=1,
                use_global_stats=rng.random() < 0.4,
            )
        if rng.random() < 0.8:
            bottom = add(
                "Scale",
                bottom,
                in_place=bool(rng.integers(2)),
                bias_term=rng.random() < 0.7,
                filler=GAUSSIAN,
                bias_filler=GAUSSIAN,
            )
        return bottom

    def residual(bottom):
        width = int(rng.integers(1, 6))
        bottom = rectify(normalise(convolve(bottom, 1, 0, width)))
        for _ in range(rng.integers(1, 3)):
            branch = bottom
            for _ in range(rng.integers(1, 3)):
                branch = normalise(
                    convolve(rectify(branch) if branch is not bottom else branch, 3, 1, width)
                )
            shortcut = bottom if rng.random() < 0.6 else normalise(convolve(bottom, 1, 0, width))
            if rng.random() < 0.2:
                shortcut = add("Eltwise", shortcut, convolve(bottom, 1, 0, width))
                branch = convolve(branch, 1, 0, width)
            pair = (branch, shortcut)[:: rng.choice([1, -1])]
            bottom = rectify(
                add("Eltwise", *pair, in_place=pair[0] is branch and rng.random() < 0.3)
            )
        return bottom

    for _ in range(rng.integers(1, 4)):
        if rng.random() < 0.4:
            top = residual(top)
        kernel, pad = int(rng.integers(1, min(side, 4) + 1)), int(rng.integers(2))
        side += 2 * pad - kernel + 1
        top = convolve(top, kernel, pad)
        if rng.random() < 0.5:
            top = rectify(top)
        if side > 4 and rng.random() < 0.8:
            window, method = int(rng.integers(2, 4)), rng.choice(["AVE", "AVE", "MAX"])
            mode = rng.choice(["CEIL", "FLOOR"])
            top = rectify(
                add("Pooling", top, pool=method, kernel_size=window, stride=2, round_mode=mode)
            )
            side = (side - window + (mode == "CEIL")) // 2 + 1
        if rng.random() < 0.25:
            top = add("Concat", rectify(convolve(top, 3, 1)), top)
    if rng.random() < 0.4:
        top = add("Flatten", top)
        if rng.random() < 0.4:
            top = add("ReLU", top, in_place=True)
    top = rectify(
        add("QFC", top, num_output=3) if rng.random() < 0.5 else add("QIP", top, num_output=12)
    )
    spec.loss = L.EuclideanLoss(add("QFC", top, num_output=2), spec.target)
    return spec


def both(monkeypatch, create):
    made = []
    for mode in ("on", "off"):
        monkeypatch.setenv("CAFFE_PLAN", mode)
        # With this seed no gate's input is within rounding of zero, where gradients jump.
        caffe.set_random_seed(6)
        made.append(create())
    return made


def compare(planned, literal, rng, count=None):
    """Compare the parameters, and some blobs in random order."""
    # A bias before a batch norm has no gradient but the rounding of the others.
    scale = max(
        1e-4, *(np.linalg.norm(b.diff) / 100 for blobs in literal.params.values() for b in blobs)
    )
    for name, blobs in literal.params.items():
        for ours, theirs in zip(planned.params[name], blobs, strict=True):
            assert_close(ours.data, theirs.data)
            assert_close(ours.diff, theirs.diff, floor=scale)
    views = [(name, side) for name in literal.blobs for side in ("data", "diff")]
    for name, side in rng.permutation(views)[:count]:
        assert_close(
            getattr(planned.blobs[name], side), getattr(literal.blobs[name], side), floor=1e-4
        )


def looks(device, seed):
    """How many blobs to look at. On a GPU each first look compiles kernels."""
    return None if device == "cpu" and seed % 2 else 2


@pytest.mark.parametrize("seed", range(48))
def test_passes_and_writes(seed, device, monkeypatch):
    rng = np.random.default_rng(seed)
    spec = random_net(rng)
    nets = both(monkeypatch, lambda: net_from(spec, force_backward=seed % 3 == 0))
    first_layer = next(iter(nets[0].params))
    for _ in range(2):
        for net in nets:
            net.forward()
            net.backward()
            if seed % 4 == 0:
                net.forward()
            # None of this may show in the blobs of the passes that have already run.
            net.blobs["target"].data[...] += 1
            net.params[first_layer][0].data[...] *= 0.9
        compare(*nets, rng, looks(device, seed))


@pytest.mark.parametrize("seed", range(100, 124))
def test_training(seed, device, monkeypatch):
    rng = np.random.default_rng(seed)
    spec = random_net(rng)
    settings = f'base_lr: 0.002 momentum: 0.9 lr_policy: "fixed" clip_gradients: 10 iter_size: {1 + seed % 3 // 2}'
    solvers = both(monkeypatch, lambda: solver_from(spec, settings))
    for solver in solvers:
        give_statistics(solver.net)
    for _ in range(2):
        for solver in solvers:
            solver.step(3)
            if seed % 2:  # which needs the activations that training has let go
                solver.net.backward()
        compare(*(solver.net for solver in solvers), rng, looks(device, seed))


def any_layers(rng, items):
    """A chain of layers that keep the shape, with branches, between an input and an output."""
    spec = inputs(x=(items, 8, 5, 4))
    product = {"num_output": 2, "kernel_size": 3, "pad": 1}
    choices = [
        ("QuaternionConvolution", product | {"param": {"name": "shared"}}), ("QuaternionDeconvolution", product),
        ("PHMConvolution", product | {"num_output": 8}), ("AxialAttention", {"heads": 2, "eps": 1}),
        ("Pooling", {"kernel_size": 3, "pad": 1, "pool": "AVE"}), ("Softmax", {}),
    ]  # fmt: skip
    in_place = [
        ("BatchNorm", {"eps": 1}), ("QuaternionBatchNorm", {"eps": 1}), ("Scale", {"filler": GAUSSIAN}), ("PReLU", {}),
        ("ModReLU", {"bias_filler": GAUSSIAN}), ("Dropout", {}), ("QuaternionDropout", {}), ("TanH", {}), ("LRN", {}),
        ("Sigmoid", {}), ("ReLU", {}), ("Power", {"power": 2}), ("Bias", {"filler": GAUSSIAN}), ("ELU", {}),
    ]  # fmt: skip
    top, earlier = spec.x, []
    for index in range(rng.integers(3, 12)):
        kind, settings = (choices + in_place)[pick := rng.integers(len(choices + in_place))]
        overwrites = (
            pick >= len(choices) and index > 0 and top not in earlier and rng.random() < 0.7
        )
        top = spec[f"{kind}{index}"] = getattr(L, kind)(top, in_place=bool(overwrites), **settings)
        if earlier and rng.random() < 0.3:
            top = spec[f"join{index}"] = L.Eltwise(
                top,
                earlier[rng.integers(len(earlier))],
                operation=rng.choice(["SUM", "SUM", "PROD"]),
            )
        if rng.random() < 0.3:
            earlier.append(top)
    spec.y = L.QFC(top, num_output=2)
    return spec


@pytest.mark.parametrize("seed", range(40))
def test_any_sequence_of_uses(seed, device, monkeypatch):
    rng = np.random.default_rng(seed)
    spec, phase = any_layers(rng, 3), caffe.TEST if seed % 4 == 0 else caffe.TRAIN
    nets = both(monkeypatch, lambda: net_from(spec, phase, force_backward=seed % 8 != 0))
    for _ in range(2 if device != "cpu" else 5):
        shape = (rng.integers(2, 5), 8, 5, 4) if rng.random() < 0.3 else nets[0].blobs["x"].shape
        x, dy, gain = rng.normal(size=shape), rng.normal(size=(shape[0], 8)), rng.uniform(0.8, 1.2)
        backward, layer = rng.random() < 0.7, rng.choice(list(nets[0].params))
        for net in nets:
            net.blobs["x"].reshape(*shape)
            net.forward(x=x)
            if backward:
                net.backward(y=dy)
            net.params[layer][0].data[...] *= gain
        assert_close(*(net.blobs["y"].data for net in nets))
        if backward:
            compare(*nets, rng, rng.integers(4))


def small_net():
    spec = inputs(x=(2, 1, 6, 6))
    spec.q = L.ToQuaternion(spec.x)
    spec.conv = L.QuaternionConvolution(spec.q, num_output=2, kernel_size=3)
    spec.pool = L.QuaternionPooling(spec.conv, pool="AVE", kernel_size=2, stride=2)
    spec.gate = L.FQReLU(spec.pool, in_place=True)
    spec.y = L.QFC(spec.gate, num_output=1)
    return net_from(spec)


def test_writes_to_a_fused_blob_take_effect(device, monkeypatch, rng):
    x, written = rng.normal(size=(2, 1, 6, 6)), rng.normal(size=(2, 8, 4, 4))
    results = []
    for net in both(monkeypatch, small_net):
        whole = net.forward(x=x)["y"].copy()
        net.blobs["conv"].data[...] = written
        assert not np.allclose(net.forward(start="pool")["y"], whole)
        net.blobs["pool"].diff[...] = 1
        results.append((net.blobs["y"].data, net.backward(start="gate")["x"]))
    for planned, literal in zip(*results, strict=True):
        assert_close(planned, literal)


def test_a_held_view_stays_connected(device, monkeypatch, rng):
    planned, literal = both(monkeypatch, small_net)
    x = planned.blobs["x"].data
    weights = planned.params["conv"][0].data
    hidden = planned.blobs["q"].data
    for _ in range(2):
        x[...] = literal.blobs["x"].data[...] = rng.normal(size=x.shape)
        weights[...] = literal.params["conv"][0].data[...] = rng.normal(size=weights.shape)
        assert_close(planned.forward()["y"], literal.forward()["y"])
        assert_close(hidden, literal.blobs["q"].data)
    x[...] = 0
    assert_close(planned.blobs["conv"].data, literal.blobs["conv"].data)


def test_the_plan_fuses(device):
    spec = inputs(x=(2, 1, 12, 12), target=(2, 4))
    spec.conv = L.QuaternionConvolution(L.ToQuaternion(spec.x), num_output=2, kernel_size=3)
    spec.pool = L.QuaternionPooling(spec.conv, pool="AVE", kernel_size=2, stride=2)
    spec.gate = L.FQReLU(spec.pool)
    spec.fc = L.QFC(L.Flatten(spec.gate), num_output=1)
    spec.loss = L.EuclideanLoss(spec.fc, spec.target)
    stages = solver_from(spec, 'base_lr: 0.1 lr_policy: "fixed"')._core.profile()
    steps = {step for names, _ in stages for step in names.split(", ")}
    assert {"conv box filter", "conv+pool+gate"} <= steps
    assert not any(step.startswith(("ToQuaternion", "Flatten")) for step in steps)


def test_prepared_weights_follow_every_kind_of_change(device, rng):
    spec = inputs(x=(2, 8), target=(2, 4))
    spec.y = L.QFC(spec.x, num_output=1)
    spec.loss = L.EuclideanLoss(spec.y, spec.target)
    solver = solver_from(spec, 'base_lr: 0.1 lr_policy: "fixed"')
    net = caffe.Net("net.prototxt", caffe.TEST)
    net.share_with(solver.net)
    net.blobs["x"].data[...] = solver.net.blobs["x"].data[...] = rng.normal(size=(2, 8))
    net.save("first.caffemodel")
    first = float(net.forward()["loss"])
    solver.step(1)
    assert net.forward()["loss"] < first
    net.copy_from("first.caffemodel")
    assert net.forward()["loss"] == first
    held = net.params["y"][0].data
    for factor in (4, 16):
        held *= 2
        assert_close(net.forward()["loss"], factor * first)
