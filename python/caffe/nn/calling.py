"""The one mechanism behind every module: a net applied to tensors, with autograd."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from caffe._core import Error
from caffe.nn import tracing
from caffe.nn.compiled import Compiled, Kind, compiled, is_channels_last
from caffe.nn.recipe import Recipe

_ORDINARY = (Tensor, torch.nn.Parameter)
_HALVES = (torch.float16, torch.bfloat16)


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, net: Compiled, state: Tensor | None, *given: Tensor) -> Any:
        *outputs, tape = net.forward(given, state)
        ctx.net = net
        ctx.save_for_backward(tape, state, *[given[i] for i in net.read_backward])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> Any:
        tracing.refuse_double_backward()
        net, (tape, state, *read) = ctx.net, ctx.saved_tensors
        results: list[Tensor | None] = [None] * len(net.kind.shapes)
        gradients = net.backward(read, tape, state, output_gradients)
        for index, gradient in zip(net.with_gradient, gradients, strict=True):
            results[index] = gradient
        return None, None, *results

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
        raise Error("caffe.nn has no forward-mode derivatives")


def _as_float32(tensor: Tensor, device: Any, role: str) -> Tensor:
    if tensor.device != device:
        raise Error(
            f"the input is on {device}, but {role} is on {tensor.device}. Move one with .to()"
        )
    if tensor.dtype == torch.float32:
        return tensor
    if tensor.dtype in _HALVES and torch.is_autocast_enabled(device.type):
        return tensor.float()
    advice = ", or run the model under torch.autocast" if tensor.dtype in _HALVES else ""
    raise Error(
        f"caffe.nn computes in float32, but {role} is {tensor.dtype}. Convert it with "
        f".float(){advice}"
    )


def call(recipe: Recipe, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """Returns the net's outputs."""
    given = [*inputs, *weights]
    device, is_ordinary = given[0].device, not torch.compiler.is_compiling()
    for i, tensor in enumerate(given):
        if tensor.dtype != torch.float32 or tensor.device != device:
            given[i] = _as_float32(tensor, device, "an input" if i < len(inputs) else "a weight")
        is_ordinary = is_ordinary and type(tensor) in _ORDINARY
    learns = torch.is_grad_enabled()
    wants_gradient = tuple([learns and tensor.requires_grad for tensor in given])
    channels_last = tuple([is_channels_last(tensor) for tensor in inputs])
    # From PyTorch's generator, so that its seed, and checkpointing, repeat a call.
    seed = torch.randint(1 << 62, (), device=device) if recipe.draws else None
    if not is_ordinary or given[0].is_meta:
        return tracing.call(recipe, given, channels_last, wants_gradient, seed)
    if torch._C._are_functorch_transforms_active():
        raise Error("caffe.nn does not work under torch.func's transforms, such as vmap and grad")
    if torch.jit.is_tracing():
        raise Error("torch.jit cannot trace caffe.nn. Use torch.export, or caffe export for ONNX")
    shapes = tuple([tensor.shape for tensor in given])
    net = compiled(
        Kind(recipe, device, torch.get_num_threads(), shapes, channels_last, wants_gradient)
    )
    if learns or forward_ad._current_level >= 0:
        return _Call.apply(net, net.state(seed), *given)  # type: ignore[no-any-return]
    return net.forward(given, net.state(seed))[:-1]
