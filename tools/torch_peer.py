"""The study's models in PyTorch: the peer that training speed is measured against.

Quaternion layers work as in the PyTorch quaternion libraries: the four weight components are
expanded into one real matrix on every step, and channels come in r|i|j|k blocks.

Modes:
    eager     a plain training loop
    tuned     torch.compile, channels-last, fused SGD and TF32; on a GPU, in one CUDA graph
    bf16      tuned, under bfloat16 autocast
    tuned-x8  eight tuned replicates, each on a stream of its own
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from caffe.models import MODELS

Tensor = Any


def hamilton_matrix(w: Tensor) -> Tensor:
    r, i, j, k = w
    rows = [(r, -i, -j, -k), (i, r, -k, j), (j, k, r, -i), (k, -j, i, r)]
    return torch.cat([torch.cat(row, 1) for row in rows])


class QuaternionProduct(nn.Module):  # type: ignore[misc]
    """A convolution, or a fully connected layer if no kernel size is given."""

    def __init__(self, inputs: int, outputs: int, *kernel: int) -> None:
        super().__init__()
        weight = torch.randn(4, outputs, inputs, *kernel)
        self.weight = nn.Parameter(weight * (8 * weight[0, 0].numel()) ** -0.5)
        self.bias = nn.Parameter(torch.zeros(4 * outputs))
        self.product = F.conv2d if kernel else F.linear

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, hamilton_matrix(self.weight), self.bias)


class FQReLU(nn.Module):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        q = x.unflatten(1, (4, -1))
        return (q * (q[:, :1] >= 0)).flatten(1, 2)


def build(name: str) -> Any:
    model = MODELS[name]
    a, b, c = model.widths
    act = FQReLU if model.activation == "FQReLU" else nn.ReLU
    first, second = QuaternionProduct(1, a, 5, 5), QuaternionProduct(a, b, 5, 5)
    if model.family == "mnist":
        trunk = [first, nn.AvgPool2d(2), second, nn.AvgPool2d(2), nn.Flatten()]
        if model.head == "QFC":
            return nn.Sequential(
                *trunk, QuaternionProduct(16 * b, c), act(), QuaternionProduct(c, 3)
            )
        return nn.Sequential(*trunk, nn.Linear(64 * b, c), act(), nn.Linear(c, 10))
    pool = nn.AvgPool2d(3, 2, ceil_mode=True)
    last = QuaternionProduct(c, 3) if model.head == "QFC" else nn.Linear(4 * c, 10)
    third = QuaternionProduct(b, c, 5, 5)
    return nn.Sequential(first, act(), pool, second, act(), pool, third, act(), nn.Flatten(), last)


def training_step(name: str, mode: str, device: str, shape: tuple[int, ...]) -> Callable[[], None]:
    """One SGD step on a batch of quaternion images that is already on the device."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    tuned = mode != "eager"
    net = build(name).to(device)
    x, y = torch.randn(shape, device=device), torch.randint(10, shape[:1], device=device)
    sgd = torch.optim.SGD(net.parameters(), 1e-3, 0.9, weight_decay=5e-4, fused=tuned or None)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=mode == "bf16"):
            return F.cross_entropy(net(x)[:, :10], y)

    if tuned:
        x = x.contiguous(memory_format=torch.channels_last)
        loss = torch.compile(loss, dynamic=False)

    def step() -> None:
        sgd.zero_grad()
        loss(x, y).backward()
        sgd.step()

    if device == "cpu" or not tuned:
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay(keep_alive: object = step) -> None:
        with torch.cuda.stream(stream):
            graph.replay()

    return replay
