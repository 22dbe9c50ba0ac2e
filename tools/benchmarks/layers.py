"""Single layers, forward and backward. qcaffe's time is that of the layer's stages in a plan."""

import argparse
import itertools
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import caffe
from benchmarks import subjects
from benchmarks.measuring import Run, Table, place, repeated, scaled, seconds_each
from caffe import layers as L
from caffe import models
from peers import layers as peer
from peers import rotations, scores, sequences

Shape = tuple[int, ...]

SHAPES = {"small": (8, 32, 16, 16), "large": (32, 128, 48, 48)}
WINDOW = {"kernel_size": 3, "pad": 1}


class Function(nn.Module):  # type: ignore[misc]
    """A peer without parameters, and any second input of it."""

    def __init__(self, function: Callable[..., Any], *others: Any) -> None:
        super().__init__()
        self.function, self.others = function, others

    def forward(self, x: Any) -> Any:
        return self.function(x, *self.others)


# A layer and its peer, for so many channels. Some take the pixels on one axis or on three, and
# those with 0 as the steps of a sequence.
CASES: dict[str, tuple[int, Callable[[Any, int], Any], Callable[[int], Any]]] = {
    "BatchNorm and Scale": (
        2,
        lambda x, c: L.Scale(L.BatchNorm(x, name="layer 0"), bias_term=True),
        nn.BatchNorm2d,
    ),
    "QuaternionBatchNorm": (
        2,
        lambda x, c: L.QuaternionBatchNorm(x),
        lambda c: peer.QuaternionBatchNorm(c, True),
    ),
    "with a shared variance": (
        2,
        lambda x, c: L.QuaternionBatchNorm(x, mode="SHARED_VARIANCE"),
        lambda c: peer.QuaternionBatchNorm(c, False),
    ),
    "QuaternionDeconvolution": (
        2,
        lambda x, c: L.QuaternionDeconvolution(x, num_output=c // 8, stride=2, **WINDOW),
        lambda c: peer.QuaternionConv(c, c // 2, 3, 2, 1, transposed=True),
    ),
    "1-D QuaternionConvolution": (
        1,
        lambda x, c: L.QuaternionConvolution(x, num_output=c // 4, **WINDOW),
        lambda c: peer.QuaternionConv(c, c, 3, 1, 1, axes=1),
    ),
    "3-D QuaternionConvolution": (
        3,
        lambda x, c: L.QuaternionConvolution(x, num_output=c // 8, **WINDOW),
        lambda c: peer.QuaternionConv(c, c // 2, 3, 1, 1, axes=3),
    ),
    "PHMConvolution": (
        2,
        lambda x, c: L.PHMConvolution(x, num_output=c, **WINDOW),
        lambda c: peer.PHMConv(4, c, c, 3),
    ),
    "QuaternionDropout": (
        2,
        lambda x, c: L.QuaternionDropout(x),
        lambda c: peer.QuaternionDropout(),
    ),
    "QuaternionNorm": (2, lambda x, c: L.QuaternionNorm(x), lambda c: peer.QuaternionNorm()),
    "ModReLU": (2, lambda x, c: L.ModReLU(x), peer.ModReLU),
    "GELU": (2, lambda x, c: L.GELU(x), lambda c: nn.GELU()),
    "GroupNorm": (2, lambda x, c: L.GroupNorm(x, group=8), partial(nn.GroupNorm, 8)),
    "LayerNorm": (0, lambda x, c: L.LayerNorm(x), nn.LayerNorm),
    "SequenceMean": (0, lambda x, c: L.SequenceMean(x), lambda c: Function(lambda x: x.mean(1))),
    "1-D Pooling": (
        1,
        lambda x, c: L.Pooling(x, kernel_size=2, stride=2),
        lambda c: nn.MaxPool1d(2),
    ),
    "3-D Pooling": (
        3,
        lambda x, c: L.Pooling(x, kernel_size=2, stride=2),
        lambda c: nn.MaxPool3d(2),
    ),
    "Deconvolution with output_padding": (
        2,
        lambda x, c: L.Deconvolution(
            x,
            num_output=c // 4,
            stride=2,
            output_padding=1,
            weight_filler={"type": "msra"},
            **WINDOW,
        ),
        lambda c: nn.ConvTranspose2d(c, c // 4, 3, 2, 1, 1),
    ),
    "QuaternionConvolution as a rotation": (
        2,
        lambda x, c: L.QuaternionConvolution(
            x, num_output=c // 4, product="UNIT_ROTATION", **WINDOW
        ),
        lambda c: rotations.Rotation(c, (3, 3)),
    ),
    "QFC as a rotation": (
        0,
        lambda x, c: L.QFC(x, num_output=c // 4, axis=2, product="UNIT_ROTATION"),
        rotations.Rotation,
    ),
    "QuaternionNormalize": (
        2,
        lambda x, c: L.QuaternionNormalize(x),
        lambda c: Function(rotations.unit),
    ),
    "FromQuaternion": (2, lambda x, c: L.FromQuaternion(x), lambda c: Function(scores.colours)),
}

# A layer with two bottoms, the shape of the second from that of the first, and the layer's peer.
PAIRS: dict[str, tuple[Callable[[Shape], Shape], Callable[..., Any]]] = {
    "L1Loss": (tuple, F.l1_loss),
    "GeodesicLoss": (tuple, rotations.geodesic_loss),
    "PSNR": (tuple, scores.psnr),
    "IoU": (lambda shape: (shape[0], *shape[2:]), scores.iou),
    "MatMul": (lambda shape: (*shape[:2], shape[3], shape[2]), torch.matmul),
}

# Items, steps and channels.
SEQUENCE_SHAPES = ((8, 50, 64), (32, 100, 256), (16, 25, 1024))


def _recurrent(cell: str, both: bool = False) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda x, c: getattr(L, f"Quaternion{cell}")(x, num_output=c // 4, bidirectional=both),
        partial(sequences.Recurrent, cell, both),
    )


def _attention(projection: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda x, c: L.MultiHeadAttention(x, heads=4, projection=projection),
        partial(sequences.Attention, projection == "PHM", 4),
    )


# A layer, and its peer for so many channels and for whether that uses PyTorch's fused function.
SEQUENCE_CASES = {
    "QuaternionLSTM": _recurrent("LSTM"),
    "bidirectional QuaternionLSTM": _recurrent("LSTM", True),
    "QuaternionGRU": _recurrent("GRU"),
    "QuaternionRNN": _recurrent("RNN"),
    "MultiHeadAttention": _attention("QUATERNION"),
    "MultiHeadAttention with PHM": _attention("PHM"),
}


def _warm(net: Any) -> caffe.Solver:
    solver = subjects.trainer(models.Project(net, net, None))
    solver.step(2)
    return solver


def _solver(shape: Shape, add: Callable[[Any], Any], is_scalar: bool = False) -> caffe.Solver:
    """The neighbours keep the layer's blobs hidden, and make it give its bottom a gradient."""
    spec = caffe.NetSpec()
    spec.x = L.Input(shape={"dim": shape})
    spec.layer = add(L.PReLU(spec.x))
    if not is_scalar:
        spec.loss = L.Reduction(L.PReLU(spec.layer), operation="MEAN", loss_weight=1)
    return _warm(spec.to_proto())


def _lone_solver(shape: Shape, add: Callable[[Any], Any]) -> caffe.Solver:
    spec = caffe.NetSpec()
    spec.x = L.Input(shape={"dim": shape})
    spec.loss = L.Reduction(add(spec.x), operation="MEAN", loss_weight=1)
    net = spec.to_proto()
    net.force_backward = True
    return _warm(net)


def _ours(solver: caffe.Solver) -> float:
    return sum(
        seconds for steps, seconds in solver._core.profile() if re.search(r"(^|, )layer", steps)
    )


def _both_passes(compute: Any, model: Any, x: Any) -> Run:
    def both_passes() -> None:
        if (y := compute(x)).requires_grad:
            torch.autograd.grad(y, [x, *model.parameters()], gradient)

    gradient = torch.randn_like(compute(x.requires_grad_()))
    return repeated(both_passes)


def _theirs(shape: tuple[int, ...], model: Any, mode: str) -> float:
    torch.compiler.reset()
    compute = (
        model.to(place()) if mode == "eager" else torch.compile(model.to(place()), dynamic=False)
    )
    layouts = {4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(len(shape), [])
    x = torch.randn(shape, device=place())
    inputs = (x.clone(memory_format=layout) for layout in [torch.contiguous_format, *layouts])
    return min(seconds_each(*(_both_passes(compute, model, x) for x in inputs)))


def _sides(name: str, size: Shape) -> tuple[Shape, caffe.Solver, Callable[[], Any]]:
    items, channels, height, width = size
    if name in PAIRS:
        other, function = PAIRS[name][0](size), PAIRS[name][1]
        second = L.Input(shape={"dim": other})
        solver = _solver(size, lambda x: getattr(L, name)(x, second), name != "MatMul")
        return size, solver, partial(Function, function, torch.rand(other, device=place()))
    axes, add, create = CASES[name]
    if name == "FromQuaternion":  # the same values, as more items
        items, channels = items * channels // 4, 4
    shape = (
        (items, height * width, channels),
        (items, channels, height * width),
        (items, channels, height, width),
        (items, channels, 4, height // 2, width // 2),
    )[axes]
    return shape, _solver(shape, lambda x: add(x, channels)), partial(create, channels)


def _layers(names: list[str], modes: list[str]) -> None:
    table = Table(
        f"Milliseconds for {SHAPES['small']}, then for {SHAPES['large']}",
        "Layer",
        *("qcaffe", *modes, "Speed-up") * 2,
    )
    for name in names:
        cells = list[object]()
        for size in SHAPES.values():
            shape, solver, create = _sides(name, size)
            ours, theirs = _ours(solver), [_theirs(shape, create(), mode) for mode in modes]
            cells += [*scaled([ours, *theirs], 1e3), table.ratio("Speed-up", theirs, ours)]
        table.row(name, *cells)
    table.finish()


def _sequences(names: list[str]) -> None:
    """These have too many stages to time one by one, so qcaffe's time is a whole iteration's."""
    table = Table(
        "Milliseconds for sequences of (items, steps, channels)",
        *("Layer", "Shape", "qcaffe", "Expanded", "Speed-up", "Fused", "Speed-up"),
    )
    for name, shape in itertools.product(names, SEQUENCE_SHAPES):
        add, create = SEQUENCE_CASES[name]
        solver = _lone_solver(shape, partial(add, c=shape[2]))
        peers = [create(shape[2], fused).to(place()) for fused in (False, True)]
        x = torch.randn(shape, device=place())
        ours, plain, fused = scaled(
            seconds_each(solver.step, *(_both_passes(model, model, x) for model in peers)), 1e3
        )
        ratios = table.ratio("Expanded", [plain], ours), table.ratio("Fused", [fused], ours)
        table.row(name, shape, ours, plain, ratios[0], fused, ratios[1])
    table.finish()


def run(options: argparse.Namespace) -> None:
    names = options.models or [*CASES, *PAIRS, *SEQUENCE_CASES]
    if others := [name for name in names if name not in SEQUENCE_CASES]:
        _layers(others, options.modes or ["eager", "tuned"])
    if chosen := [name for name in names if name in SEQUENCE_CASES]:
        _sequences(chosen)
