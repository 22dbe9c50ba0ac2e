"""What PyTorch's users do with modules."""

import copy
import io
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch.autograd.forward_ad import dual_level, make_dual  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import caffe  # noqa: E402
from caffe import layers as L  # noqa: E402
from caffe import nn  # noqa: E402
from expanding import close, compare, convolution, linear, randomised  # noqa: E402
from support import ROOT, emulated, inputs, run_python  # noqa: E402


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return randomised(nn.QuaternionConv2d(8, 8, 3, padding=1))


@pytest.fixture
def model(layer):
    head = inputs(x=(1, 8))
    head.y = L.InnerProduct(L.Dropout(head.x), num_output=3, weight_filler={"type": "xavier"})
    return torch.nn.Sequential(
        layer, nn.QuaternionBatchNorm2d(8), nn.FQReLU(), nn.QuaternionMaxPool2d(2),
        torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), nn.QuaternionLinear(8, 8), nn.Net(head),
    )  # fmt: skip


def outcome(compute, model, x):
    """The output, all gradients and all buffers, from a fixed seed."""
    torch.manual_seed(1)
    y = compute(x)
    y.square().sum().backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters()]
    model.zero_grad()
    return y, torch.cat(gradients), torch.cat([each.flatten() for each in model.buffers()])


def test_many_calls_of_many_shapes_await_one_backward_pass(layer):
    def unrolled(apply):
        def run(module, x):
            for _ in range(3):
                x = apply(module, x).tanh_()[:, :, 1:] + apply(module, x[:1, :, 1:])
            return x

        return run

    class Unrolled(torch.nn.Sequential):
        forward = unrolled(lambda module, x: module[0](x))

    compare(Unrolled(layer), unrolled(lambda module, x: convolution(module[0], x)), torch.randn(2, 8, 6, 5))  # fmt: skip


def test_threads_share_a_module(layer):
    def check(number):
        for size in range(4, 12):
            x = torch.randn(4, 8, size + number % 2, 16, requires_grad=True)
            results = [(y, *torch.autograd.grad(y.square().sum(), [x, layer.j_weight])) for y in (layer(x), convolution(layer, x))]  # fmt: skip
            for ours, theirs in zip(*results, strict=True):
                close(ours, theirs)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(4)))


def test_every_way_of_changing_weights_is_seen(layer):
    x, other = torch.randn(2, 8, 5, 5), randomised(nn.QuaternionConv2d(8, 8, 3))
    changes = [
        lambda: layer.i_weight.data.mul_(2),
        lambda: layer.k_weight.detach().numpy().fill(0.1),
        lambda: setattr(layer.bias, "data", torch.randn(8)),
        lambda: layer.load_state_dict(other.state_dict()),
        lambda: setattr(layer, "j_weight", layer.r_weight),
        lambda: layer.double().float(),
        lambda: setattr(layer, "stride", (2, 1)),
        lambda: setattr(layer, "padding", 2),
        lambda: torch.nn.utils.parametrizations.weight_norm(layer, "i_weight"),
    ]
    for change in changes:
        layer(x)
        change()
        with torch.inference_mode():
            close(layer(x), convolution(layer, x))
        compare(layer, convolution, x.clone())
    layer.bias.data = torch.ones(4)
    with pytest.raises(caffe.Error, match=r"weights of shape \(8,\), but has \(4,\)"):
        layer(x)


def test_an_output_may_change_in_place_but_an_input_may_not(layer):
    x = torch.randn(2, 8, 5, 5)
    (expected,) = torch.autograd.grad(convolution(layer, x).relu().sum(), layer.r_weight)
    y = layer(x).relu_()
    close(torch.autograd.grad(y.sum(), layer.r_weight, retain_graph=True)[0], expected)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_change_to_weights_that_backward_reads_is_refused(model):
    y = model[-1](torch.randn(2, 8, requires_grad=True))
    with torch.no_grad():
        model[-1].params["y"][0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("learning", ["bias", "k_weight", "input"])
def test_frozen_tensors_get_no_gradient(layer, learning):
    tensors = dict(layer.requires_grad_(False).named_parameters(), input=torch.randn(2, 8, 4, 4))
    assert not layer(tensors["input"]).requires_grad
    tensors[learning].requires_grad_()
    layer(tensors["input"]).square().sum().backward()
    expected = convolution(layer, tensors["input"]).square().sum()
    close(tensors[learning].grad, torch.autograd.grad(expected, tensors[learning])[0])
    assert [name for name, tensor in tensors.items() if tensor.grad is not None] == [learning]


def test_an_empty_batch(model):
    y = model(x := torch.ones(0, 8, 4, 4, requires_grad=True))
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((0, 3), x.shape)
    assert not any(parameter.grad.any() for parameter in model.parameters())
    assert model[1].running_var.tolist() == [1, 1]


def test_copies_are_whole_and_apart(model):
    x = torch.randn(4, 8, 6, 6)
    model(x)
    torch.save(model, file := io.BytesIO())
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    expected = outcome(model, model, x)
    torch.nn.init.zeros_(model[0].r_weight)
    for other in copies:
        assert all(map(torch.equal, outcome(other, other, x), expected))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(model, reentrant):
    x = torch.randn(4, 8, 6, 6, requires_grad=True)
    found = outcome(lambda x: checkpoint(model, x, use_reentrant=reentrant), model, x)
    assert all(map(torch.equal, found[:2], outcome(model, model, x)))
    assert not torch.equal(model(x), model(x))


def test_autocast_computes_in_float32():
    layer, x = nn.QuaternionLinear(8, 8), torch.randn(3, 8).bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        y = layer(x)
    close(y, linear(layer, x.float()))
    y.sum().backward()
    assert x.grad.dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiling_needs_no_graph_break(model):
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend="aot_eager")
    for items in (4, 5):
        x = torch.randn(items, 8, 6, 6)
        for ours, expected in zip(
            outcome(compiled, twin, x), outcome(model, model, x), strict=True
        ):
            close(ours, expected)
    close(torch.export.export(model.eval(), (x,)).module()(x), model(x))


def test_meta_tensors_give_shapes():
    layer = nn.QuaternionConv2d(8, 12, 3, 2, device="meta")
    assert layer(torch.empty(5, 8, 9, 7, device="meta")).shape == (5, 12, 4, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(("act", "message"), [
    (lambda layer, x: torch.autograd.grad(layer(x).sum(), x, create_graph=True), "no double backward"),
    (lambda layer, x: layer(x.double()), "float32, but an input is torch.float64"),
    (lambda layer, x: layer.half()(x), "a weight is torch.float16.*autocast"),
    (lambda layer, x: layer.to("meta")(x), "input is on cpu, but a weight is on meta"),
    (lambda layer, x: torch.no_grad()(dual_level()(lambda: layer(make_dual(x, x))))(), "no forward-mode"),
    (lambda layer, x: torch.vmap(layer)(x), "torch.func"),
    (lambda layer, x: torch.jit.trace(layer, x), "cannot trace"),
])  # fmt: skip
def test_what_it_cannot_do_is_a_clear_error(layer, act, message):
    with pytest.raises(caffe.Error, match=message):
        act(layer, torch.ones(2, 8, 3, 3, requires_grad=True))


PROCESSES = """
import os, sys
import caffe
assert "torch" not in sys.modules
import torch, torch.distributed as dist
nn = caffe.nn

torch.manual_seed(0)
torch.set_num_threads(2)
caffe.set_num_threads(1)  # for the fillers, which run once
layer, x = nn.QuaternionConv2d(16, 16, 3), torch.randn(4, 16, 24, 24)
torch.ones(1 << 20).exp()
threads = len(os.listdir("/proc/self/task"))
y = layer(x).detach()
assert len(os.listdir("/proc/self/task")) == threads, "it has started threads beside PyTorch's"
(expected,) = torch.autograd.grad(layer(x).square().mean(), layer.i_weight)

def collate(items):
    return layer(torch.stack(items)).detach()
loader = torch.utils.data.DataLoader(x, 4, collate_fn=collate, num_workers=1, multiprocessing_context="fork")
assert torch.allclose(next(iter(loader)), y, atol=1e-5)

rank = int(os.fork() == 0)
assert layer(x).detach().numpy().tobytes() == y.numpy().tobytes()  # OpenMP's threads are gone
torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
parallel = torch.nn.parallel.DistributedDataParallel(layer)
parallel(x.chunk(2)[rank]).square().mean().backward()
assert torch.allclose(layer.i_weight.grad, expected, atol=1e-6)
dist.barrier()
os._exit(0 if rank else os.wait()[1] > 0)
"""


def test_threads_forks_and_distributed_data_parallel():
    done = run_python("-c", PROCESSES, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr


def test_the_gpus_path_in_the_emulator():
    """Its kernels can reach the host's memory, so CPU tensors stand in for a GPU's."""
    code = f"""
sys.path.append({str(Path(__file__).parent)!r})
import torch, expanding
from caffe import nn
from caffe.engine import device
sys.modules["caffe.nn.compiled"].backend_for = lambda *_: device.gpu_backend(0)
layer = expanding.randomised(nn.QuaternionConvTranspose1d(8, 12, 2))
expanding.compare(layer, expanding.convolution, torch.randn(2 * 8 * 5 + 1)[1:].view(2, 8, 5), 2e-3)
"""
    done = emulated(code)
    assert done.returncode == 0, done.stderr


def test_the_example_learns():
    example = runpy.run_path(ROOT / "examples" / "pytorch_digits.py")
    assert example["main"](epochs=1) > 0.85
