"""caffe.nn.Net against caffe.Net, and weights on their way back to PyTorch."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import caffe  # noqa: E402
from caffe import layers as L  # noqa: E402
from caffe import models, nn  # noqa: E402
from caffe.export.torch_weights import torch_weights_of  # noqa: E402
from expanding import randomised  # noqa: E402
from peers import resnets  # noqa: E402
from support import GAUSSIAN, assert_close, inputs, net_from, write  # noqa: E402


def residual():
    spec = inputs(x=(3, 3, 9, 8), label=(3,))
    spec.first = L.QuaternionConvolution(L.ToQuaternion(spec.x), num_output=3, kernel_size=3)
    spec.norm = L.BatchNorm(spec.first, in_place=True)
    spec["scale.1"] = L.Scale(spec.norm, bias_term=True, in_place=True)
    spec.gated = L.FQReLU(spec["scale.1"], in_place=True)
    tied = {"num_output": 12, "kernel_size": 1, "weight_filler": GAUSSIAN, "param": [{"name": "w"}]}
    spec.left, spec.right = L.Convolution(spec.gated, **tied), L.Convolution(L.TanH(spec.gated), **tied)  # fmt: skip
    spec.pooled = L.Pooling(L.Eltwise(spec.left, spec.right), pool="AVE", global_pooling=True)
    spec.type = L.InnerProduct(spec.pooled, num_output=5, weight_filler=GAUSSIAN)
    spec.loss = L.SoftmaxWithLoss(spec.type, spec.label)
    spec.features = L.Flatten(spec.pooled)
    return spec


def odd_ends():
    spec = inputs(x=(4, 2, 3), label=(4, 2))
    spec.rectified = L.ReLU(spec.x, in_place=True)
    spec.constant = L.DummyData(shape={"dim": [4, 2, 3]}, data_filler={"value": 2})
    spec.learned = L.Parameter(shape={"dim": [4, 2, 3]})
    spec.sum = L.Eltwise(spec.rectified, spec.constant, spec.learned)
    spec.y = L.LSTM(spec.sum, spec.label, num_output=3, weight_filler=GAUSSIAN)
    return spec


@pytest.mark.parametrize("create", [residual, odd_ends])
def test_a_module_equals_its_net(create, rng):
    net = net_from(create())
    net.save("weights.caffemodel")
    module = nn.Net("net.prototxt", "weights.caffemodel")
    x = torch.tensor(rng.normal(size=net.blobs["x"].shape), dtype=torch.float32, requires_grad=True)
    label = torch.tensor(rng.integers(0, 2, net.blobs["label"].shape))
    before, expected = x.detach().clone(), net.forward(x=x.detach().numpy(), label=label.numpy())
    module(x, label)  # which must leave nothing behind but statistics
    found = module(x, label=label)
    found = found if isinstance(found, dict) else {"y": found}
    seeds = {name: rng.normal(size=y.shape).astype("f") for name, y in expected.items()}
    for name, y in expected.items():
        net.blobs[name].diff[...] = seeds[name]
        assert_close(found[name].detach().numpy(), y)
    torch.autograd.backward(list(found.values()), [torch.tensor(seeds[name]) for name in found])
    assert_close(x.grad.numpy(), net.backward()["x"])
    assert torch.equal(x, before)
    net.forward(x=before.numpy(), label=label.numpy())
    for blobs, tensors in zip(net.params.values(), module.params.values(), strict=True):
        for i, blob in enumerate(blobs):
            assert_close(tensors[i].detach().numpy(), blob.data, floor=1e-2)
            if tensors[i].requires_grad:
                assert_close(tensors[i].grad.numpy(), blob.diff, floor=0.1)


def test_names_phases_and_files():
    module, x, label = nn.Net(residual()), torch.randn(5, 3, 6, 7), torch.arange(5)
    assert list(module.params) == ["first", "norm", "scale_1", "left", "right", "type_"]
    assert module.params["left"][0] is module.params["right"][0]
    assert [name for name, _ in module.named_buffers()] == [f"params.norm.{i}" for i in range(3)]
    assert (module.inputs, module.outputs) == (["x", "label"], ["features", "loss"])
    module(x, label)
    module.eval().save("trained.caffemodel")
    net = caffe.Net(residual(), caffe.TEST, weights="trained.caffemodel")
    net.blobs["x"].reshape(*x.shape), net.blobs["label"].reshape(5)
    expected = net.forward(x=x.numpy(), label=label.numpy())["features"]
    assert_close(module(x, label)["features"].detach().numpy(), expected)
    assert module.params["norm"][2] == 1
    with pytest.raises(caffe.Error, match="takes x, label"):
        module(x)
    with pytest.raises(caffe.Error, match="label"):
        module(x, label + 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_inputs_that_the_plan_joins_in_place(layout):
    spec = inputs(a=(1, 8, 3, 3), b=(1, 12, 3, 3))
    spec.y = L.Convolution(L.Concat(spec.a, spec.b), num_output=4, kernel_size=3, weight_filler=GAUSSIAN)  # fmt: skip
    module = nn.Net(spec).eval().requires_grad_(False)
    given = [
        torch.randn(2, channels, 5, 6).contiguous(memory_format=layout) for channels in (8, 12)
    ]
    expected = torch.conv2d(torch.cat(given, 1), module.params["y"][0])
    assert_close(module(*given).numpy(), expected.numpy())


def test_data_layers_become_inputs():
    spec = caffe.NetSpec()
    spec.data, spec.label = L.Data(source="dataset:mnist-sample/train", batch_size=4, ntop=2)
    spec.scores = L.InnerProduct(spec.data, num_output=10)
    spec.loss = L.SoftmaxWithLoss(spec.scores, spec.label)
    spec.accuracy = L.Accuracy(spec.scores, spec.label, include={"phase": caffe.TEST})
    module, batch = nn.Net(spec), (torch.ones(7, 1, 28, 28), torch.arange(7))
    assert module(*batch).item() == pytest.approx(np.log(10))
    assert list(module.eval()(*batch)) == ["accuracy", "loss"]


def test_a_python_layer_is_refused():
    spec = inputs(x=(1, 4))
    spec.y = L.Python(spec.x, module="python_layers", layer="Squash")
    with pytest.raises(caffe.Error, match='layer "y": it runs in Python'):
        nn.Net(write("net.prototxt", spec.to_proto()))


def test_a_nets_weights_go_to_a_model():
    spec = inputs(x=(4, 3, 5, 5))
    top = L.Convolution(spec.x, num_output=8, kernel_size=2, weight_filler=GAUSSIAN)
    top = L.QuaternionDeconvolution(top, num_output=3, kernel_size=2, bias_filler=GAUSSIAN)
    top = L.FQReLU(L.QuaternionBatchNorm(top, mode="SHARED_VARIANCE", eps=1e-5))
    spec.y = L.InnerProduct(L.QFC(top, num_output=2), num_output=3, weight_filler=GAUSSIAN)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 2), nn.QuaternionConvTranspose2d(8, 12, 2), nn.QuaternionBatchNorm2d(12),
        nn.FQReLU(), torch.nn.Flatten(), nn.QuaternionLinear(300, 8), torch.nn.Linear(8, 3),
    )  # fmt: skip
    trained, net, x = net_from(spec), net_from(spec, caffe.TEST), torch.randn(4, 3, 5, 5)
    net.share_with(trained)
    with pytest.raises(caffe.Error, match="seen no batch"):
        nn.load_from_net(model, net)
    for _ in range(2):
        trained.forward(x=torch.randn_like(x).numpy())
    nn.load_from_net(model, net)
    assert_close(model.eval()(x).detach().numpy(), net.forward(x=x.numpy())["y"])


def test_weights_survive_a_round_trip():
    first, second = (resnets.ResNet("imagenet/quate-qphm-26", 32, 12) for _ in range(2))
    net = caffe.Net(models.build("imagenet/quate-qphm-26", classes=12, image_size=32).deploy)
    caffe.load_torch_weights(net, randomised(first).state_dict())
    found = torch_weights_of(net, second.state_dict())
    for key, values in first.state_dict().items():
        assert_close(found[key], values.numpy(), 0)
