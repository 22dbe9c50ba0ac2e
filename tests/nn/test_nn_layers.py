"""Each module of caffe.nn against PyTorch's own operations."""

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402

import caffe  # noqa: E402
from caffe import nn  # noqa: E402
from expanding import close, compare, convolution, linear, parts, randomised  # noqa: E402
from peers import layers as peer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(("kind", "arguments", "keywords", "shape"), [
    ("QuaternionConv2d", (12, 20, 3), {"padding": 1}, (3, 12, 13, 11)),
    ("QuaternionConv2d", (68, 36, 1), {"bias": False}, (2, 68, 5, 3)),
    ("QuaternionConv2d", (8, 8, (2, 1)), {}, (2, 8, 3, 1)),
    ("QuaternionConv2d", (24, 48, (3, 2), (2, 1), (0, 2), (1, 2), 3), {}, (2, 24, 7, 6)),
    ("QuaternionConv2d", (16, 16, 3), {"groups": 4}, (2, 16, 5, 5)),
    ("QuaternionConv2d", (4, 8, (4, 3)), {"padding": "same"}, (4, 6, 5)),
    ("QuaternionConv2d", (4, 8, 4), {"padding": "same", "padding_mode": "reflect"}, (1, 4, 6, 5)),
    ("QuaternionConv2d", (4, 8, 3), {"padding": (2, 1), "padding_mode": "circular"}, (1, 4, 6, 5)),
    ("QuaternionConv2d", (8, 4, 3), {"padding": "valid"}, (5, 8, 3, 3)),
    ("QuaternionConv1d", (8, 12, 5, 2, 3), {"padding_mode": "replicate"}, (3, 8, 150)),
    ("QuaternionConv3d", (8, 12, (2, 3, 1), 1, 1), {}, (2, 8, 3, 4, 5)),
    ("QuaternionConvTranspose1d", (8, 12, 3, 2), {"dilation": 2}, (2, 8, 9)),
    ("QuaternionConvTranspose2d", (16, 24, 4, 2, 1), {"groups": 2}, (2, 16, 5, 4)),
    ("QuaternionConvTranspose2d", (40, 44, 1), {}, (2, 40, 5, 4)),
    ("QuaternionConvTranspose2d", (8, 4, 3, (2, 3), 1, (1, 2)), {}, (2, 8, 5, 4)),
    ("QuaternionConvTranspose3d", (4, 8, 2, 2), {"bias": False}, (4, 2, 3, 2)),
    ("QuaternionConv", (8, 12, 3, 1, 2, 1), {"operation": "convolution1d"}, (2, 8, 9)),
    ("QuaternionTransposeConv", (8, 12, 3, 2, 1, 1, 1), {}, (2, 8, 4, 5)),
    ("PHMConv2d", (3, 9, 15, 3), {"padding": 1}, (2, 9, 6, 5)),
    ("PHMConv2d", (2, 8, 12, 2), {"groups": 2}, (2, 8, 6, 5)),
])  # fmt: skip
def test_a_convolution_in_each_layout(kind, arguments, keywords, shape):
    layer, x = randomised(getattr(nn, kind)(*arguments, **keywords)), torch.randn(shape)
    assert compare(layer, convolution, x).is_contiguous()
    compare(layer, convolution, torch.randn(*shape, 2)[..., 1])
    if len(shape) == layer.axes + 2 > 3:
        last = torch.channels_last if layer.axes == 2 else torch.channels_last_3d
        layer = layer if kind == "PHMConv2d" else layer.to(memory_format=last)  # its F has 5 axes
        y = compare(layer, convolution, x.detach().to(memory_format=last))
        assert y.is_contiguous(memory_format=last) or layer.padding_mode != "zeros"


@pytest.mark.parametrize("shape", [(7,), (), (2, 3, 5)])
@pytest.mark.parametrize("sizes", [(4, 4), (12, 8), (76, 132), (36, 540), (3, 9, 6), (4, 8, 12)])
def test_a_linear_layer(sizes, shape):
    layer = randomised((nn.QuaternionLinear if len(sizes) == 2 else nn.PHMLinear)(*sizes))
    compare(layer, linear, torch.randn(*shape, sizes[-2]))


def test_the_product_is_weight_times_input():
    layer = nn.QuaternionLinear(4, 4, bias=False)
    layer.load_state_dict({f"{c}_weight": torch.tensor([[float(c == "i")]]) for c in "rijk"})
    assert layer(torch.tensor([0.0, 0, 1, 0])).tolist() == [0, 0, 0, 1]  # i j = k


def test_rotation_turns_each_vector_about_its_weight():
    def reference(layer, x):
        w = torch.stack(parts(layer), -1)
        w = w / (w.square().sum(-1, keepdim=True) + 1e-4).sqrt()
        v = x.unflatten(1, (4, -1)).mT[:, :, None, 1:]
        twist = 2 * torch.linalg.cross(w[None, ..., 1:], v)
        turned = v + w[..., :1] * twist + torch.linalg.cross(w[None, ..., 1:], twist)
        return F.pad(turned.sum(1), (1, 0)).mT.flatten(1) + layer.bias

    layer, x = randomised(nn.QuaternionLinearAutograd(8, 12, rotation=True)), torch.randn(5, 8)
    pointwise = nn.QuaternionConv(8, 12, 1, 1, rotation=True)
    state = layer.state_dict().items()
    pointwise.load_state_dict({k: v.T[..., None, None] if v.dim() > 1 else v for k, v in state})
    del layer.zero_kernel
    close(pointwise(x[..., None, None]).flatten(1), compare(layer, reference, x))


def test_an_output_size_chooses_the_padding():
    layer, x = nn.QuaternionConvTranspose2d(4, 4, 3, 2, 1), torch.randn(1, 4, 4, 4)
    y = layer(x, output_size=(1, 4, 8, 7))
    layer.output_padding = 1, 0
    close(y, convolution(layer, x))
    with pytest.raises(caffe.Error, match=r"must be \[7, 7\]"):
        layer(x, output_size=(9, 7))


@pytest.mark.parametrize(("shape", "dim"), [((3, 8, 5, 4), 1), ((5, 12), 1), ((2, 3, 8), -1), ((8, 2, 3), 0)])  # fmt: skip
def test_fqrelu(shape, dim):
    def reference(_, x):
        return peer.FQReLU()(x.movedim(dim, 0)[None])[0].movedim(0, dim)

    compare(nn.FQReLU(dim=dim), reference, x := torch.randn(shape))
    expected = reference(None, x := x.detach())
    assert nn.FQReLU(True, dim)(x) is x
    assert torch.equal(x, expected)
    compare(nn.FQReLU(True, dim), reference, torch.randn(shape), prepare=torch.clone)


@pytest.mark.parametrize("window", [(2, None, 0), (3, 2, 1), ((2, 3), (3, 1), (1, 0)), (1, 4, 0)])
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pooling_keeps_the_largest_quaternion(window, ceil_mode):
    def reference(_, x):
        q = x.unflatten(1, (4, -1))
        _, where = F.max_pool2d(q.norm(dim=1), *window, ceil_mode=ceil_mode, return_indices=True)
        y = q.flatten(3).take_along_dim(where.flatten(2)[:, None], 3)
        return y.flatten(1, 2).unflatten(2, where.shape[2:])

    compare(nn.QuaternionMaxPool2d(*window, ceil_mode=ceil_mode), reference, torch.randn(2, 12, 7, 8))  # fmt: skip


@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_and_its_statistics(momentum):
    def normalised(layer, x, mean, variance):
        scale = (layer.gamma.flatten() / (variance + 1e-5).sqrt()).repeat(4)
        return (x - mean[:, None, None]) * scale[:, None, None] + layer.beta

    def in_training(layer, x):
        return normalised(layer, x, x.mean((0, 2, 3)), x.var((0, 2, 3), False).view(4, -1).sum(0))

    layer = randomised(nn.QuaternionBatchNorm2d(12, momentum=momentum))
    real = torch.nn.BatchNorm2d(12, momentum=momentum)
    real.running_var /= 4
    for items in (3, 5):
        compare(layer, in_training, x := 2 * torch.randn(items, 12, 4, 3) + torch.randn(12, 1, 1))
        real(x)
    close(layer.running_mean, real.running_mean)
    close(layer.running_var, real.running_var.view(4, -1).sum(0))
    compare(layer.eval(), lambda own, x: normalised(own, x, own.running_mean, own.running_var), x)
    assert layer.num_batches_tracked == 2


def test_whitening():
    theirs = peer.QuaternionBatchNorm(8, True).double()
    layer = nn.QuaternionBatchNorm2d(8, 1e-4, 1.0, affine=False, whiten=True, gamma_init=2)
    x = torch.randn(9, 8, 12, 10).cumsum(1)
    y = compare(layer, lambda _, x: theirs(x), x)
    close(layer.eval()(x), y, 1e-3)  # the running variance is unbiased


@pytest.mark.parametrize("width", [False, True])
def test_axial_attention(width):
    theirs = peer.AxialAttention(16, 6, width, heads=4)
    layer = nn.AxialAttention(16, 16, groups=4, kernel_size=6, width=width)
    layer.load_state_dict(randomised(theirs).state_dict() | {"flatten_index": torch.arange(36)})
    x = torch.randn(3, 16, 6, 6, requires_grad=True)
    gradient = torch.randn_like(x)
    for training in (True, False):
        results = []
        for module in (layer.train(training), theirs.train(training)):
            y, named = module(x), dict(sorted(module.named_parameters()))
            found = torch.autograd.grad(y, [x, *named.values()], gradient)
            results.append([y, found[0], torch.cat([each.flatten() for each in found[1:]])])
            results[-1] += [module.bn_similarity.running_var, module.bn_output.running_mean]
        for ours, expected in zip(*results, strict=True):
            close(ours, expected)


@pytest.mark.parametrize(("criterion", "fan"), [("he", 32 * 9), ("glorot", 80 * 9)])
def test_first_weights_have_the_polar_variance(criterion, fan):
    def squares(**keywords):
        layer = nn.QuaternionConv2d(128, 192, 3, init_criterion=criterion, **keywords)
        return torch.stack(list(layer.parameters())[:4]).detach().square()

    assert squares().mean((1, 2, 3, 4)) * fan == pytest.approx([1, 1 / 3, 1 / 3, 1 / 3], rel=0.05)
    assert torch.equal(squares(seed=3), squares(seed=3))
    assert not torch.equal(squares(), squares())
    close(squares(weight_init="unitary").sum(0), torch.ones(48, 32, 3, 3))


def test_the_state_dicts_of_the_expanding_layers_load_unchanged():
    pairs = [
        (nn.QuaternionConv(8, 12, 3, 2), peer.QuaternionConv(8, 12, 3, 2)),
        (nn.QuaternionTransposeConv(8, 12, 3, 2), peer.QuaternionConv(8, 12, 3, 2, transposed=True)),
        (nn.QuaternionLinear(8, 12), peer.QuaternionLinear(8, 12)),
        (nn.PHMLinear(2, 8, 12), peer.PHM(2, 8, 12)),
        (nn.PHMConv2d(2, 8, 12, 3, padding=1), peer.PHMConv(2, 8, 12, 3)),
    ]  # fmt: skip
    x = torch.randn(2, 8, 5, 8)
    for ours, theirs in pairs:
        ours.load_state_dict(randomised(theirs).state_dict())
        close(ours(x), theirs(x))


@pytest.mark.parametrize(("act", "message"), [
    (lambda: nn.QuaternionConv2d(8, 10, 3), "out_channels counts reals.* multiple of 4, not 10"),
    (lambda: nn.QuaternionConv2d(8, 8, 3, groups=4), "each of 4 groups"),
    (lambda: nn.QuaternionConv2d(8, 8, (3, 3, 3)), "kernel_size must be one integer or 2"),
    (lambda: nn.QuaternionConv2d(8, 8, 3, 2, "same"), "stride of 1"),
    (lambda: nn.QuaternionConv2d(8, 8, 3, padding_mode="mirror"), "padding_mode must be"),
    (lambda: nn.QuaternionConvTranspose2d(8, 8, 3, 2, 0, 2), "output_padding must be less"),
    (lambda: nn.QuaternionLinear(8, 8, dtype=torch.float64), "float32, not torch.float64"),
    (lambda: nn.QuaternionLinear(8, 8, init_criterion="lecun"), "init_criterion"),
    (lambda: nn.QuaternionLinear(8, 8)(torch.ones(8, 4)), r"takes 8 reals on axis -1.*\(8, 4\)"),
    (lambda: nn.QuaternionConv2d(8, 8, 3)(torch.ones(8, 5)), "with 4 axes, or 3"),
    (lambda: nn.QuaternionConv2d(8, 8, 3)(torch.ones(1, 8, 2, 5)), "QuaternionConv2d.*kernel spans 3"),
    (lambda: nn.QuaternionBatchNorm2d(8)(torch.ones(1, 8, 1, 1)), "more than one value"),
    (lambda: nn.FQReLU()(torch.ones(2, 6)), "multiple of 4"),
    (lambda: nn.AxialAttention(8, 16, kernel_size=4)(torch.ones(1, 8, 5, 4)), "positions for 4"),
])  # fmt: skip
def test_an_error_names_its_cause(act, message):
    with pytest.raises(caffe.Error, match=message):
        act()
