"""caffe.nn's modules beside the expanding ones in eager PyTorch: a forward and a backward pass."""

import argparse
import random
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import caffe
import caffe.nn
from benchmarks.measuring import Table, place, repeated, scaled, seconds_each
from caffe import models
from peers import layers as peer
from peers.graph import Graph
from peers.recurrent import expanded, step_by_step

STUDY_MODELS = [
    "mnist/FQReLU-QFC-1",
    "mnist/SQReLU-QIP-1-4",
    "cifar10/FQReLU-QIP-1",
    "cifar10/SQReLU-QFC-1-2",
]
MOST_MULTIPLY_ADDS = 2e9  # in a random layer, so that the suite takes a minute
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

Case = tuple[str, Any, Any, Any]  # its name, our module, the peer, and an input


def _between(rng: random.Random, least: int, most: int) -> int:
    """Each doubling is as likely as the next."""
    return round(least * (most / least) ** rng.random())  # type: ignore[no-any-return]


def _linear(rng: random.Random, least: int, most: int) -> tuple[Case, int]:
    inputs, outputs = (4 * _between(rng, least, most if most < 16 else 4 * most) for _ in "io")
    x = torch.randn(_between(rng, 1, 4096), inputs)
    layers = caffe.nn.QuaternionLinear(inputs, outputs), peer.QuaternionLinear(inputs, outputs)
    return (f"Linear to {outputs}", *layers, x), x.numel() * outputs


def _convolution(rng: random.Random, least: int, most: int) -> tuple[Case, int]:
    axes, transposed = rng.choice([1, 2, 2, 2, 3]), rng.random() < 0.2
    inputs, outputs = (4 * _between(rng, least, most) for _ in "io")
    kernel = rng.choice([1, 3, 3] if axes == 3 else [1, 2, 3, 3, 3, 4, 5, 7])
    window = (
        kernel,
        rng.choice([1, 1, 2] if kernel > 1 else [1]),
        rng.choice([0, (kernel - 1) // 2]),
    )
    side = _between(rng, *{1: (16, 1024), 2: (7, 64), 3: (4, 16)}[axes])
    x = torch.randn(_between(rng, 1, 64), inputs, *[side] * axes)
    name = f"Conv{'Transpose' * transposed}{axes}d"
    ours = getattr(caffe.nn, f"Quaternion{name}")(inputs, outputs, *window)
    theirs = peer.QuaternionConv(inputs, outputs, *window, axes=axes, transposed=transposed)
    name = f"{name} to {outputs}, window {window}"
    if axes > 1 and rng.random() < 0.5:
        name, x = f"{name}, channels-last", x.contiguous(memory_format=CHANNELS_LAST[axes + 2])
    share = 1 if transposed else window[1] ** -axes
    return (name, ours, theirs, x), x.numel() * outputs * kernel**axes * share


def random_layers(rng: random.Random, count: int, least: int, most: int) -> Iterator[Case]:
    """With so many quaternion channels."""
    for _ in range(count):
        draw, work = _linear if rng.random() < 0.25 else _convolution, MOST_MULTIPLY_ADDS
        while work >= MOST_MULTIPLY_ADDS:
            case, work = draw(rng, least, most)
        case[1].load_state_dict(case[2].state_dict())
        yield *case[:3], case[3].requires_grad_()


def study_models(names: list[str], batch: int | None) -> Iterator[Case]:
    for name in names:
        project = models.build(name)
        del project.deploy.layer[-1]  # the Softmax, which is part of a loss
        net = caffe.Net(project.deploy)
        theirs = Graph(net)
        caffe.load_torch_weights(net, theirs.state_dict())
        net.save("subject.caffemodel")
        items = batch or project.train_test.layer[0].data_param.batch_size
        x = torch.randn(items, *net.blobs[net.inputs[0]].shape[1:])
        yield name, caffe.nn.Net(project.deploy, "subject.caffemodel"), theirs, x


class _Sequences(torch.nn.Module):  # type: ignore[misc]
    """Gives the output of a recurrent module, as `compute` finds it."""

    def __init__(self, module: Any, compute: Any) -> None:
        super().__init__()
        self.module, self.compute = module, compute

    def forward(self, x: Any) -> Any:
        return self.compute(self.module, x)[0]


def recurrent_layers() -> Iterator[tuple[str, Case]]:
    for steps, items, inputs, width in ((50, 8, 64, 64), (100, 32, 160, 256), (50, 16, 256, 1024)):
        x = torch.randn(steps, items, inputs, requires_grad=True)
        for kind in (caffe.nn.QuaternionLSTM, caffe.nn.QuaternionGRU):
            module = kind(inputs, width)
            peers: dict[str, Any] = {"torch.nn's, on expanded weights": expanded}
            if kind is caffe.nn.QuaternionLSTM:
                peers["expanding in each step"] = step_by_step
            for how, compute in peers.items():
                pair = _Sequences(module, kind.forward), _Sequences(module, compute)
                yield (
                    f"Recurrent, beside {how}",
                    (f"{module.kind} to {width}, beside {how}", *pair, x),
                )


def both_passes(module: Any, tensors: list[Any], x: Any, gradient: Any) -> Any:
    y = module(x)
    return y, *torch.autograd.grad(y, tensors, gradient)


def measure(table: Table, kind: str, case: Case, other_layout: bool = False) -> None:
    name, ours, theirs, x = case
    x = x.detach().to(place()).requires_grad_(x.requires_grad)
    gradient = torch.randn_like(theirs.to(place())(x))
    subjects = [(ours.to(place()), x), (theirs, x)]
    if other_layout:
        subjects.append((theirs, x.contiguous(memory_format=torch.channels_last)))
    steps = [
        partial(both_passes, module, [x] * x.requires_grad + [*module.parameters()], x, gradient)
        for module, x in subjects
    ]
    # The weights' gradients lie in different orders, so their norms are compared.
    found, expected = (
        [
            results[0],
            *results[1 : 1 + x.requires_grad],
            torch.cat([*map(torch.ravel, results[1:])]).double().norm(),
        ]
        for results in (steps[0](), steps[1]())
    )
    tolerance = 1e-3 if place() == "cpu" else 3e-2  # rounding flips a gate now and then
    if any((a - b).norm() > tolerance * b.norm() for a, b in zip(found, expected, strict=True)):
        sys.exit(f"{name}: the results differ from the peer's")
    own, *others = seconds_each(*map(repeated, steps))
    shape = "x".join(map(str, x.shape))
    table.row(name, shape, *scaled([own, min(others)], 1e3), table.ratio(kind, others, own))


def run(options: argparse.Namespace) -> None:
    seed = random.randrange(10**6) if options.seed is None else options.seed
    table = Table(
        f"Milliseconds, with seed {seed}", "Module", "Input", "caffe.nn", "eager", "Speed-up"
    )
    chosen = options.models or ["wide", "narrow", "recurrent", *STUDY_MODELS]
    for word, kind, sizes in (
        ("wide", "From 16 quaternion channels up", (16, 128)),
        ("narrow", "Fewer channels", (1, 15)),
    ):
        for case in random_layers(random.Random(seed), options.count * (word in chosen), *sizes):
            measure(table, kind, case)
    for kind, case in recurrent_layers() if "recurrent" in chosen else ():
        measure(table, kind, case)
    for case in study_models([name for name in chosen if "/" in name], options.batch):
        measure(table, "Study models", case, other_layout=True)
    table.finish()
