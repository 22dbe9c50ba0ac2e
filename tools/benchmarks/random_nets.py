"""Quaternion nets of random shape, from a fresh seed unless one is given."""

import argparse
import math
import random
from collections.abc import Iterator
from typing import Any

import caffe
from benchmarks import subjects
from benchmarks.measuring import place
from benchmarks.whole_nets import Case, compare
from caffe import layers as L

# Of a forward pass, counting 16 for a quaternion product. Larger draws are thrown back.
MOST_MULTIPLY_ADDS = {"cpu": 1e10, "cuda": 1e12}


def _draw(rng: random.Random) -> tuple[Case, float]:
    def spread(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    batch, side, colours, channels, work = spread(1, 512), spread(16, 224), rng.choice([1, 3]), 1, 0
    spec, words = caffe.NetSpec(), [f"{colours}x{side}²"]
    spec.data = L.Input(shape={"dim": [batch, colours, side, side]})
    top = L.ToQuaternion(spec.data)
    for _ in range(rng.randint(1, 4)):
        width = spread(1, 128)
        kernel = rng.randint(1, min(side, 7))
        stride = rng.choice([1, 1, 2, 3])
        pad = rng.randint(0, kernel // 2)
        side = (side + 2 * pad - kernel) // stride + 1
        work, channels = work + 16 * batch * (side * kernel) ** 2 * channels * width, width
        top = L.QuaternionConvolution(
            top, num_output=width, kernel_size=kernel, stride=stride, pad=pad
        )
        top = getattr(L, rng.choice(["FQReLU", "SQReLU"]))(top, in_place=True)
        words.append(f"{width}k{kernel}" + f"s{stride}" * (stride > 1) + f"p{pad}" * (pad > 0))
        if side >= 4 and (method := rng.choice(["", "AVE", "MAX"])):
            top = L.Pooling(top, pool=method, kernel_size=2, stride=2, round_mode="FLOOR")
            side //= 2
            words.append(method.lower())
    if side > 8:
        top = L.Pooling(top, pool="AVE", global_pooling=True)
    head: Any = L.QFC(top, num_output=spread(3, 128)) if rng.random() < 0.5 else top
    spec.prob = L.Softmax(L.QIP(head, num_output=10))
    return Case(" ".join(words), subjects.from_deploy(spec.to_proto(), batch)), work


def _cases(rng: random.Random, count: int) -> Iterator[Case]:
    while count:
        case, work = _draw(rng)
        if work <= MOST_MULTIPLY_ADDS[place()]:
            count -= 1
            yield case


def run(options: argparse.Namespace) -> None:
    seed = random.randrange(1 << 30) if options.seed is None else options.seed
    modes = options.modes or (["tuned"] if place() == "cuda" else ["eager", "tuned"])
    compare(
        f"Random nets of seed {seed}", _cases(random.Random(seed), options.count), modes, options
    )
