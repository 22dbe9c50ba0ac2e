"""Any plain net as a PyTorch model, with a module for each layer under the layer's name."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import caffe
from caffe.export.windows import sizes
from caffe.proto import Message
from peers.layers import FQReLU, QuaternionConv, QuaternionLinear, Tensor


def _to_quaternion(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, 0, *((0, 3) if x.shape[1] == 1 else (1, 0))))


def _first_scores(x: Tensor, count: int) -> Tensor:
    return x.unflatten(1, (4, -1)).transpose(1, 2).flatten(1)[:, :count]


def _module(layer: Message, bottom: tuple[int, ...], top: tuple[int, ...]) -> Callable[..., Tensor]:
    features = torch.Size(bottom[1:]).numel()
    module: Any
    match layer.type:
        case "Convolution" | "QuaternionConvolution":
            own = layer.convolution_param
            window = [
                sizes(own, name, 2, default)[0]
                for name, default in (("kernel_size", 0), ("stride", 1), ("pad", 0))
            ]
            kind: Any = (
                partial(nn.Conv2d, groups=own.group)
                if layer.type == "Convolution"
                else QuaternionConv
            )
            module = kind(bottom[1], top[1], *window, bias=own.bias_term)
        case "InnerProduct" | "QIP" | "QFC":
            module = (QuaternionLinear if layer.type == "QFC" else nn.Linear)(features, top[1])
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].flatten(1))
        case "Pooling" | "QuaternionPooling":
            own = layer.pooling_param
            kind = nn.MaxPool2d if own.pool == own.MAX else nn.AvgPool2d
            window = [own.kernel_size, own.stride, own.pad]
            module = (
                nn.AdaptiveAvgPool2d(1)
                if own.global_pooling
                else kind(*window, ceil_mode=own.round_mode == own.CEIL)
            )
        case _:
            module = {
                "BatchNorm": lambda: nn.BatchNorm2d(top[1]),
                "Concat": lambda: lambda *parts: torch.cat(parts, 1),
                "Dropout": lambda: nn.Dropout(layer.dropout_param.dropout_ratio),
                "Eltwise": lambda: lambda *terms: reduce(torch.add, terms),
                "FQReLU": FQReLU,
                "ReLU": lambda: nn.ReLU(inplace=True),
                "SQReLU": lambda: nn.ReLU(inplace=True),
                "Scale": nn.Identity,  # it is part of the batch norm before it
                "Slice": lambda: partial(_first_scores, count=top[1]),
                "Softmax": lambda: nn.Softmax(1),
                "ToQuaternion": lambda: _to_quaternion,
            }[layer.type]()
    return module  # type: ignore[no-any-return]


class Graph(nn.Module):  # type: ignore[misc]
    """Takes the net's first blob, and gives what its loss takes, or else its last blob."""

    def __init__(self, net: caffe.Net) -> None:
        super().__init__()
        self.steps: list[tuple[Callable[..., Tensor], list[int], int]] = []
        sources = list(range(len(net.graph.blobs)))  # the tops of a Split are its bottom
        for node in net.graph.nodes:
            layer = node.param
            if layer.type == "Split":
                sources[node.top[0] : node.top[-1] + 1] = [sources[node.bottom[0]]] * len(node.top)
            elif layer.type not in ("Data", "Input", "Silence", "SoftmaxWithLoss"):
                module = _module(
                    layer, *(net.graph.blobs[side[0]].shape for side in (node.bottom, node.top))
                )
                if isinstance(module, nn.Module):
                    self.add_module(layer.name.replace(".", "_"), module)
                self.steps.append((module, [sources[blob] for blob in node.bottom], node.top[0]))

    def forward(self, x: Tensor) -> Tensor:
        blobs = {0: x}
        for module, bottoms, top in self.steps:
            x = blobs[top] = module(*(blobs[bottom] for bottom in bottoms))
        return x.flatten(1)
