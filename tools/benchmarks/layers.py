"""Single layers, forward and backward. qcaffe's time is that of the layer's stages in a plan."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import caffe
from benchmarks import subjects
from benchmarks.measuring import Table, place, repeated, scaled, seconds_each
from caffe import layers as L
from caffe import models
from peers import layers as peer

SHAPES = {"small": (8, 32, 16, 16), "large": (32, 128, 48, 48)}
WINDOW = {"kernel_size": 3, "pad": 1}

# A layer and its peer, for so many channels. Some take the pixels on one axis, or on three.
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
}


def _ours(shape: tuple[int, ...], add: Callable[[Any, int], Any]) -> float:
    """The neighbours keep the layer's blobs hidden, and make it give its bottom a gradient."""
    spec = caffe.NetSpec()
    spec.x = L.Input(shape={"dim": shape})
    spec.layer = add(L.PReLU(spec.x), shape[1])
    spec.loss = L.Reduction(L.PReLU(spec.layer), operation="MEAN", loss_weight=1)
    solver = subjects.trainer(models.Project(spec.to_proto(), spec.to_proto(), None))
    solver.step(2)
    return sum(
        seconds for steps, seconds in solver._core.profile() if re.search(r"(^|, )layer", steps)
    )


def _theirs(shape: tuple[int, ...], model: Any, mode: str) -> float:
    torch.compiler.reset()
    compute = (
        model.to(place()) if mode == "eager" else torch.compile(model.to(place()), dynamic=False)
    )
    runs = []
    layouts = {4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(len(shape), [])

    def both_passes(x: Any, gradient: Any) -> None:
        torch.autograd.grad(compute(x), [x, *model.parameters()], gradient)

    for layout in [torch.contiguous_format, *layouts]:
        x = torch.randn(shape, device=place()).contiguous(memory_format=layout).requires_grad_()
        gradient = torch.randn_like(compute(x))
        runs.append(repeated(partial(both_passes, x, gradient)))
    return min(seconds_each(*runs))


def run(options: argparse.Namespace) -> None:
    modes = options.modes or ["eager", "tuned"]
    table = Table(
        f"Milliseconds for {SHAPES['small']}, then for {SHAPES['large']}",
        "Layer",
        *("qcaffe", *modes, "Speed-up") * 2,
    )
    for name in options.models or CASES:
        (axes, add, create), cells = CASES[name], list[object]()
        for items, channels, height, width in SHAPES.values():
            shape = (
                items,
                channels,
                *{1: [height * width], 2: [height, width], 3: [4, height // 2, width // 2]}[axes],
            )
            ours = _ours(shape, add)
            theirs = [_theirs(shape, create(channels), mode) for mode in modes]
            cells += [*scaled([ours, *theirs], 1e3), table.ratio("Speed-up", theirs, ours)]
        table.row(name, *cells)
    table.finish()
