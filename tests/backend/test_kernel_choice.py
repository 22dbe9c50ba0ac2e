"""Which kernels and plan passes a net gets, and that the rarely chosen kernels are right."""

import re

import numpy as np
import pytest

import caffe
from caffe import _core, models
from caffe import layers as L
from caffe.engine.device import using
from caffe.engine.selfcheck.cases import Case, record_cases
from cards import CARDS
from support import assert_close, assert_ran, inputs, net_from, shrunk_gpu
from test_attention import attend, attention_net, randomise
from test_products import check_convolution


def recording(card, sources=None):
    """A backend that chooses kernels as the card would, and compiles none."""

    def keep(given):
        (sources if sources is not None else []).extend(given)
        return [b""] * len(given)

    return _core.cuda_backend(-1, CARDS[card], True, keep)


def kernels_for(backend, kind, shape, **settings):
    case = Case(kind, lambda x: getattr(L, kind)(x, **settings), [shape])
    return "\n".join(kernel.name for kernel in record_cases([case], backend).kernels)


WIDE = ("Convolution", (64, 256, 28, 28)), {"num_output": 256, "kernel_size": 1}
NARROW = ("QuaternionConvolution", (100, 64, 14, 14)), {"num_output": 16, "kernel_size": 5}


@pytest.mark.parametrize(("card", "layer", "settings", "expected"), [
    ("H100", *WIDE, ["PipelinedJob<PipelinedCorrelation>, TF32, 128x128", "PipelinedJob<PipelinedWeightGradient>, TF32, 128x128"]),
    ("H100", *NARROW, ["TensorCoreJob<CorrelationProduct>, quaternion, TF32", "TensorCoreJob<WeightGradientProduct>, quaternion, TF32"]),
    ("T4", *WIDE, ["PlainJob<CorrelationProduct>, real, float32", "PlainJob<WeightGradientProduct>, real, float32"]),
    ("T4", *NARROW, ["PlainJob<CorrelationProduct>, quaternion, float32"]),
    ("H100", ("AxialAttention", (64, 128, 28, 28)), {}, ["WorkgroupMap<Attend>, 8 lanes, several turns, on chip"]),
    ("H100", ("AxialAttention", (2, 16, 80, 2)), {}, ["WorkgroupMap<AttendGradient>, 4 lanes, one turn, on chip"]),
    ("L4", ("AxialAttention", (2, 16, 80, 2)), {}, ["WorkgroupMap<AttendGradient>, 4 lanes, one turn, off chip"]),
    ("H100", ("TanH", (1 << 14, 1 << 14)), {}, ["Map<ApplyFunction<TanH> >, 64-bit indices"]),
])  # fmt: skip
def test_a_card_gets_its_kernels(card, layer, settings, expected):
    names = kernels_for(recording(card), *layer, **settings)
    assert [name for name in expected if name not in names] == []


@pytest.mark.parametrize(("card", "blocks"), [("A100", 1), ("L4", 1), ("H100", 2), ("B200", 2)])
def test_registers_are_limited_only_for_blocks_that_shared_memory_has_room_for(card, blocks):
    kernels_for(recording(card, sources := []), *WIDE[0], **WIDE[1])
    squares = [source for source in sources if "PipelinedTile{128, 128}" in source]
    assert {re.search(r"launch_bounds__\(256, (\d)", s)[1] for s in squares} == {str(blocks)}


@pytest.mark.parametrize("card", CARDS)
def test_any_shape_fits_a_cards_shared_memory(card, rng):
    """A launch that does not fit is refused as it is made."""
    for _ in range(12):
        items, side, inputs, outputs = (int(n) for n in 2 ** rng.uniform(0, (7, 6, 7, 7)))
        shape, kernel = (items, 4 * inputs, side, side), int(rng.integers(1, min(side, 5) + 1))
        for kind in ("Convolution", "QuaternionConvolution"):
            names = kernels_for(
                recording(card), kind, shape, num_output=outputs, kernel_size=kernel
            )
            assert ("PlainJob" in names) == (card == "T4")
        assert "Attend" in kernels_for(recording(card), "AxialAttention", shape, num_output=16 * (1 + outputs // 8))  # fmt: skip


def test_both_axes_of_attention_share_their_kernels():
    sources = {"HEIGHT": [], "WIDTH": []}
    for axis, made in sources.items():
        kernels_for(recording("H100", made), "AxialAttention", (4, 32, 14, 14), axis=axis)
    assert sources["HEIGHT"] == sources["WIDTH"]


@pytest.mark.parametrize(("kind", "shape", "kernel", "expected"), [
    ("QuaternionConvolution", (8, 128, 20, 20), 3, ["CorrelationJob, quaternion, Winograd", "WeightGradientJob, quaternion, Winograd"]),
    ("Convolution", (1, 64, 100, 100), 3, ["CorrelationJob, real, Winograd, in bands"]),
    ("Convolution", (8, 64, 20, 20), 1, ["CorrelationJob, real, direct", "WeightGradientJob, real, direct"]),
])  # fmt: skip
def test_the_cpu_gets_its_kernels(kind, shape, kernel, expected):
    names = kernels_for(_core.cpu_backend(2), kind, shape, num_output=64, kernel_size=kernel)
    assert [name for name in expected if name not in names] == []


@pytest.mark.parametrize(("settings", "expected"), [
    ({"kernel_size": 1}, "DirectJob"),
    ({"kernel_size": 3, "pad": 1}, "SquaresJob, 4 x 4"),
    ({"kernel_size": 3, "pad": 1, "group": 64}, "DepthwiseJob"),
])  # fmt: skip
def test_real_inference_between_hidden_blobs_gets_its_kernels(settings, expected):
    spec = inputs(x=(1, 3, 56, 56))
    hidden = L.Convolution(spec.x, num_output=64, kernel_size=1)
    spec.y = L.Pooling(L.Convolution(hidden, num_output=64, **settings), global_pooling=True)
    with using(_core.cpu_backend(2)):
        net = caffe.Net(spec, caffe.TEST)
    net.runner.forward()
    assert expected in "\n".join(kernel.name for kernel in net.runner.core.explain().kernels)


@pytest.mark.parametrize("card", [None, "H100"])
@pytest.mark.parametrize(("model", "phase", "expected"), [
    ("mnist/FQReLU-QIP-1", caffe.TEST, "skip_zero_components commute_average_pooling fuse_rectifiers choose_layouts"),
    ("imagenet/resnet-26", caffe.TEST, "separate_versions fuse_scales fold_for_inference fuse_sums fuse_rectifiers choose_layouts"),
    ("imagenet/resnet-26", caffe.TRAIN, "fuse_scales fuse_sums fuse_gradient_sums fuse_rectifiers"),
])  # fmt: skip
def test_a_model_gets_its_passes(card, model, phase, expected):
    deploy = models.build(model).deploy
    deploy.force_backward = phase == caffe.TRAIN
    deploy.layer[0].input_param.shape[0].dim[0] = 1
    with using(recording(card) if card else _core.cpu_backend()):
        net = net_from(str(deploy), phase)
    net.runner.forward()
    assert set(expected.split()) <= set(net.runner.core.explain().passes)


def test_flatten_is_skipped_unless_the_plan_is_off(monkeypatch):
    spec = inputs(x=(2, 8, 3, 3))
    spec.y = L.QFC(L.Flatten(L.TanH(spec.x)), num_output=2)
    for mode, expected in (("on", ["skip_flatten"]), ("off", [])):
        monkeypatch.setenv("CAFFE_PLAN", mode)
        (net := net_from(spec)).forward()
        assert net.runner.core.explain().passes == expected


def test_the_largest_tile(tolerance, rng):
    with shrunk_gpu():
        net = check_convolution("Convolution", rng, tolerance, 2, 100, 124, [19, 17], [2, 1], pad=[1, 0])  # fmt: skip
    pipelined = r"PipelinedCorrelation>, \w+, 128x128", r"PipelinedWeightGradient>, \w+, 128x128"
    assert_ran(net, cpu=["CorrelationJob, real"], gpu=pipelined, turing=["PlainJob.*real"])


@pytest.mark.parametrize("kind", ["Convolution", "QuaternionConvolution"])
def test_wide_indices(kind, tolerance, rng):
    with shrunk_gpu(wide_indices=True):
        net = check_convolution(kind, rng, tolerance, 3, 32, 36 if kind == "Convolution" else 5, [15, 14], [2, 3], stride=[1, 1], pad=[1, 1])  # fmt: skip
    assert_ran(net, cpu=["CorrelationJob"], gpu=["Correlation.*64-bit", "Gradient.*64-bit"])


@pytest.mark.parametrize(("items", "lanes"), [(1, 8), (5, 32)])
def test_attention_with_wide_workgroups_and_several_turns(items, lanes, device, rng):
    shape = (items, 6, 5, 7)
    made = []
    for backend in (shrunk_gpu(), using(_core.plain_backend())):
        caffe.set_random_seed(1)
        with backend:
            made.append(net := attention_net(shape, caffe.TRAIN, heads=8, num_output=16))
        blobs = randomise(net, np.random.default_rng(0))
    x, dy = rng.normal(size=shape), rng.normal(size=(items, 16, 5, 7))
    for net in made:
        assert_close(net.forward(x=x)["y"], attend(x, blobs, 8, "HEIGHT", True, False)[0])
    assert_close(*(net.backward(y=dy)["x"] for net in made))
    for ours, plain in zip(*(net.params["layer"][:3] for net in made), strict=True):
        assert_close(ours.diff, plain.diff)
    assert_ran(made[0], cpu=["Attend"], gpu=[f"AttendGradient>, {lanes} lanes, several turns"])
