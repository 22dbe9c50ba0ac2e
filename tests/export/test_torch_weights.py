"""load_torch_weights, against a model in NumPy with PyTorch's layout, and PyTorch if it is there."""

import importlib

import numpy as np
import pytest

import caffe
import reference
from caffe import layers as L
from caffe import models
from support import ROOT, assert_close, inputs, net_from


def blocks(x):
    return np.stack(np.split(x, 4, 1))


def quaternion_product(state, name, x, pattern):
    w, q = [state[f"{name}.{c}_weight"] for c in "rijk"], blocks(x)
    units = np.eye(4)
    y = sum(
        np.multiply.outer(reference.hamilton(units[a], units[b]), np.einsum(pattern, w[a], q[b]))
        for a in range(4)
        for b in range(4)
    )
    return (np.concatenate(y, 1).T + state[f"{name}.bias"][:, None]).T


@pytest.fixture
def model(rng):
    shapes = {"features.0.weight": (8, 3, 1, 1)}
    shapes |= {f"features.1.{c}_weight": (3, 2, 1, 1) for c in "rijk"} | {"features.1.bias": (12,)}
    shapes |= {
        f"features.2.{name}": (12,) for name in ("weight", "bias", "running_mean", "running_var")
    }
    shapes |= {f"hidden.{c}_weight": (18, 5) for c in "rijk"} | {"hidden.bias": (20,)}
    shapes |= {"classifier.weight": (7, 20), "classifier.bias": (7,)}
    spec = inputs(x=(4, 3, 2, 3))
    spec.first = L.Convolution(spec.x, num_output=8, kernel_size=1, bias_term=False)
    spec.second = L.QuaternionConvolution(spec.first, num_output=3, kernel_size=1)
    spec.scaled = L.Scale(L.BatchNorm(spec.second), bias_term=True)
    spec.third = L.QFC(L.Flatten(L.FQReLU(spec.scaled)), num_output=5)
    spec.y = L.InnerProduct(L.SQReLU(spec.third), num_output=7)
    state = {
        name: rng.normal(size=shape) ** (1 + name.endswith("var")) for name, shape in shapes.items()
    }
    return net_from(spec, caffe.TEST), state


def test_channels_are_reordered_in_real_layers_too(model, rng):
    net, state = model
    x = rng.normal(size=(4, 3, 2, 3))
    y = np.einsum("ocxy,nchw->nohw", state["features.0.weight"], x)
    y = quaternion_product(state, "features.1", y, "ocxy,nchw->nohw")
    scale, shift, mean, variance = (
        state[f"features.2.{n}"][:, None, None]
        for n in ("weight", "bias", "running_mean", "running_var")
    )
    y = blocks((y - mean) / np.sqrt(variance + 1e-5) * scale + shift)
    y = np.concatenate(y * (y[:1] >= 0), 1).reshape(4, -1)
    y = np.maximum(quaternion_product(state, "hidden", y[..., None], "co,nch->noh")[..., 0], 0)
    assert caffe.load_torch_weights(net, state) == {}
    assert_close(net.forward(x=x)["y"], y @ state["classifier.weight"].T + state["classifier.bias"])


@pytest.mark.parametrize(
    ("change", "names", "message"),
    [
        ({"classifier.weight": np.ones((7, 21))}, {}, 'module "classifier", for layer "y"'),
        ({"hidden.k_weight": None}, {}, 'no "k_weight"'),
        ({"hidden.k_weight": np.ones(3)}, {}, "differ in shape"),
        ({"extra.weight": np.ones(3)}, {}, 'module "extra"'),
        ({"classifier.weight": None, "classifier.bias": None}, {}, "no weights for: y"),
        ({}, {"hidden": "thrid"}, 'Did you mean "third"'),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(model, change, names, message):
    net, state = model
    with pytest.raises(caffe.Error, match=message):
        caffe.load_torch_weights(
            net, {k: v for k, v in (state | change).items() if v is not None}, names
        )
    assert not net.params["first"][0].data.any()


@pytest.fixture
def peer(monkeypatch):
    pytest.importorskip("torch").manual_seed(0)
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module


def test_a_pytorch_quaternion_cnn(peer):
    torch, layers = peer("torch"), peer("peers.layers")
    model = torch.nn.Sequential(
        layers.QuaternionConv(8, 12, 3, pad=1), torch.nn.PReLU(12), torch.nn.MaxPool2d(2),
        layers.QuaternionConv(12, 8, 3, 2, transposed=True), layers.FQReLU(), layers.QuaternionConv(8, 8, 4, 3),
        torch.nn.Flatten(), layers.QuaternionLinear(32, 12),
    )  # fmt: skip
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    spec = inputs(x=(3, 8, 6, 6))
    top = L.Pooling(
        L.PReLU(L.QuaternionConvolution(spec.x, num_output=3, kernel_size=3, pad=1)),
        kernel_size=2,
        stride=2,
    )
    top = L.FQReLU(L.QuaternionDeconvolution(top, num_output=2, kernel_size=3, stride=2))
    spec.y = L.QFC(
        L.QuaternionConvolution(top, num_output=2, kernel_size=4, stride=3), num_output=3
    )
    net, x = net_from(spec, caffe.TEST), torch.randn(3, 8, 6, 6)
    orders = caffe.load_torch_weights(net, model.state_dict())
    assert_close(
        net.forward(x=x.numpy()[:, orders["x"]])["y"], model(x).detach().numpy()[:, orders["y"]]
    )


@pytest.mark.parametrize("name", [name for name in models.RESNETS if name.endswith("26")])
def test_each_family_equals_its_peer(name, peer, device):
    torch = peer("torch")
    model, x = peer("peers.resnets").ResNet(name, 72, 12), torch.randn(4, 3, 72, 72)
    models.build(name, classes=12, image_size=72, batch_size=4).write(".")
    for phase in (caffe.TRAIN, caffe.TEST):
        net = caffe.Net("deploy.prototxt", phase)
        net.blobs["data"].reshape(*x.shape)
        order = caffe.load_torch_weights(net, model.state_dict()).get("prob", slice(None))
        with torch.no_grad():
            expected = model.train(phase == caffe.TRAIN)(x).numpy()[:, order]
        assert_close(
            net.forward(["fc"], data=x.numpy())["fc"],
            expected,
            1e-4 if phase == caffe.TEST else 1e-3,
        )


@pytest.mark.parametrize(("modules", "order", "is_clear"), [
    (("body.2", "body.6", "body.10"), sorted, True),
    (("body.2", "body.6", "body.10"), reversed, True),
    (("stem", "middle", "head"), list, True),
    (("stem", "middle", "head"), sorted, False),
    (("dense3", "dense1", "dense2"), list, False),
])  # fmt: skip
def test_the_order_of_keys_is_used_only_where_it_is_clear(modules, order, is_clear):
    spec = inputs(x=(1, 2))
    spec.c = L.InnerProduct(L.InnerProduct(L.InnerProduct(spec.x, num_output=2), num_output=2), num_output=2)  # fmt: skip
    net, state = net_from(spec), {}
    for index, module in enumerate(modules):
        state |= {f"{module}.weight": np.full((2, 2), index), f"{module}.bias": np.zeros(2)}
    state = {key: state[key] for key in order(state)}
    if not is_clear:
        with pytest.raises(caffe.Error, match="Give names"):
            caffe.load_torch_weights(net, state)
    names = {} if is_clear else dict(zip(modules, net.params, strict=True))
    caffe.load_torch_weights(net, state, names)
    assert [blobs[0].data[0, 0] for blobs in net.params.values()] == [0, 1, 2]


def test_a_layer_that_may_move_quaternion_channels_is_refused():
    spec = inputs(x=(1, 4))
    hidden = L.Python(L.QFC(spec.x, num_output=2), module="python_layers", layer="Squash")
    spec.fc = L.InnerProduct(hidden, num_output=1)
    with pytest.raises(caffe.Error, match="channels around Python"):
        caffe.load_torch_weights(net_from(spec), {})
