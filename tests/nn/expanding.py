"""What the modules should compute, from PyTorch's own operations in float64."""

import copy

import torch
import torch.nn.functional as F

from peers.layers import hamilton_matrix, kronecker_sum
from support import assert_close


def parts(layer):
    return layer.r_weight, layer.i_weight, layer.j_weight, layer.k_weight


def _grouped(x, weights, layer, product):
    """Each group takes its share of every block."""
    n, groups, axis = layer.components, layer.groups, -1 - layer.axes
    pieces = x.movedim(axis, 0).unflatten(0, (n, groups, -1))
    results = [product(pieces[:, g].flatten(0, 1).movedim(0, axis), weights(g)) for g in range(groups)]  # fmt: skip
    y = torch.stack([y.movedim(axis, 0).unflatten(0, (n, -1)) for y in results], 1).flatten(0, 2)
    return (y if layer.bias is None else (y.movedim(0, -1) + layer.bias).movedim(-1, 0)).movedim(0, axis)  # fmt: skip


def convolution(layer, x):
    def weights(group):
        if hasattr(layer, "A"):
            return kronecker_sum(layer.A, layer.F.chunk(layer.groups, 1)[group])
        return hamilton_matrix(*(part.chunk(layer.groups)[group] for part in parts(layer)))

    def product(x, w):
        if layer.transposed:
            window = layer.stride, layer.padding, layer.output_padding, 1, layer.dilation
            return getattr(F, f"conv_transpose{layer.axes}d")(x, w, None, *window)
        real = getattr(torch.nn, f"Conv{layer.axes}d")(
            *(w.shape[1], len(w), layer.kernel_size, layer.stride, layer.padding, layer.dilation),
            padding_mode=layer.padding_mode,
        )
        return real._conv_forward(x, w, None)

    return _grouped(x, weights, layer, product)


def linear(layer, x):
    if hasattr(layer, "a"):
        return F.linear(x, kronecker_sum(layer.a, layer.s), layer.bias)
    return F.linear(x, hamilton_matrix(*(part.T for part in parts(layer))), layer.bias)


def close(ours, theirs, tolerance=1e-4):
    assert_close(ours.detach().numpy(), theirs.detach().numpy(), tolerance)


def randomised(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


def compare(module, reference, x, tolerance=1e-4, prepare=lambda x: x):
    """The output and all gradients, twice over from one forward pass. Returns the output."""
    twin, x = copy.deepcopy(module).double(), x.requires_grad_()
    exact = x.detach().double().requires_grad_()
    y, expected = module(prepare(x)), reference(twin, exact)
    close(y, expected, tolerance)
    gradient = torch.randn(y.shape)
    wanted = torch.autograd.grad(expected, [exact, *twin.parameters()], gradient.double())
    for _ in range(2):
        found = torch.autograd.grad(y, [x, *module.parameters()], gradient, retain_graph=True)
        close(found[0], wanted[0], tolerance)
        scale = max(float(each.norm()) for each in wanted)
        for ours, theirs in zip(found, wanted, strict=True):
            assert_close(ours.numpy(), theirs.numpy(), tolerance, floor=scale / 100)
    return y
