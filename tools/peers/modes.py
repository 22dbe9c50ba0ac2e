"""The ways of running a peer.

eager     a plain loop, channels-last if that is asked for
tuned     torch.compile, channels-last, fused SGD and TF32; on a GPU, in one CUDA graph
bf16      tuned, under bfloat16 autocast
tuned-x8  eight tuned replicates, each on a stream of its own
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from peers.layers import Tensor

Step = Callable[[], object]


def _prepared(model: Any, shape: tuple[int, ...], place: str, channels_last: bool) -> Tensor:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for parameter in model.to(place).parameters():
        if parameter.dim() == 4:
            parameter.data = parameter.data.contiguous(memory_format=layout)
    return torch.randn(shape, device=place).contiguous(memory_format=layout)


def _captured(step: Step) -> Step:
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


def training_step(
    model: Any, mode: str, place: str, shape: tuple[int, ...], channels_last: bool = True
) -> Step:
    """One SGD step on a batch that is already on the device."""
    tuned = mode != "eager"
    x = _prepared(model.train(), shape, place, channels_last)
    y = torch.randint(10, shape[:1], device=place)
    sgd = torch.optim.SGD(model.parameters(), 1e-5, 0.9, weight_decay=5e-4, fused=tuned or None)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(place, torch.bfloat16, enabled=mode == "bf16"):
            return F.cross_entropy(model(x), y)

    compute = torch.compile(loss, dynamic=False) if tuned else loss

    def step() -> None:
        sgd.zero_grad()
        compute(x, y).backward()
        sgd.step()

    return _captured(step) if tuned and place == "cuda" else step


def inference_step(
    model: Any, mode: str, place: str, shape: tuple[int, ...], channels_last: bool = True
) -> Step:
    x = _prepared(model.eval(), shape, place, channels_last)
    compute = (
        model
        if mode == "eager"
        else torch.compile(model, dynamic=False, options={"freezing": True})
    )

    def step() -> None:
        with torch.no_grad():
            compute(x)

    return _captured(step) if mode != "eager" and place == "cuda" else step
