"""The second paper's six families in PyTorch. Modules are named after qcaffe's layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from caffe.models import RESNETS
from caffe.models.resnets import SMALL_IMAGE, Family
from peers.layers import PHM, AxialAttention, QuaternionConv, Tensor


class ResNet(nn.Module):  # type: ignore[misc]
    def __init__(self, name: str, size: int, classes: int) -> None:
        super().__init__()
        self.family: Family
        self.family, counts = RESNETS[name]
        family, self.pools, self.blocks = self.family, size > SMALL_IMAGE, list[tuple[str, int]]()
        kernel, stride = (family.stem_kernel, 2) if self.pools else (3, 1)
        self.add_convolution("stem", 3 + family.quaternion, family.stem, kernel, stride)
        channels, size = family.stem, -(-size // stride**2)
        for stage, count in enumerate(counts):
            inner = family.inner << stage
            for index in range(count):
                block = f"block{stage + 1}{'abcdef'[index]}"
                stride = 2 if stage and not index else 1
                self.add_block(block, channels, inner, size, stride)
                if index == 0:
                    self.add_convolution(
                        f"{block}_shortcut", channels, inner * family.expansion, 1, stride
                    )
                channels, size = inner * family.expansion, -(-size // stride)
        self.fc = PHM(4, channels, classes) if family.phm else nn.Linear(channels, classes)

    def add_convolution(
        self,
        name: str,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        quaternion: bool = False,
    ) -> None:
        kind: Any = QuaternionConv if quaternion or self.family.quaternion else nn.Conv2d
        self.add_module(name, kind(inputs, outputs, kernel, stride, kernel // 2, bias=False))
        self.add_module(f"{name}_bn", nn.BatchNorm2d(outputs))

    def add_block(self, name: str, inputs: int, inner: int, size: int, stride: int) -> None:
        self.blocks.append((name, stride))
        self.add_convolution(f"{name}_down", inputs, inner)
        if self.family.quaternion_front:
            self.add_convolution(f"{name}_front", inner, inner, quaternion=True)
        if self.family.attention:
            self.add_module(f"{name}_height", AxialAttention(inner, size, along_width=False))
            self.add_module(f"{name}_width", AxialAttention(inner, size, along_width=True))
        else:
            self.add_convolution(f"{name}_middle", inner, inner, 3, stride)
        self.add_convolution(f"{name}_up", inner, inner * self.family.expansion)

    def convolve(self, name: str, x: Tensor) -> Tensor:
        """Passes x on if the model has no such convolution."""
        return getattr(self, f"{name}_bn")(getattr(self, name)(x)) if hasattr(self, name) else x

    def forward(self, x: Tensor) -> Tensor:
        if self.family.quaternion:
            x = torch.cat([torch.zeros_like(x[:, :1]), x], 1)
        x = self.convolve("stem", x).relu()
        if self.pools:
            x = F.max_pool2d(x, 3, 2, 1)
        for name, stride in self.blocks:
            y = self.convolve(f"{name}_front", self.convolve(f"{name}_down", x).relu())
            if self.family.attention:
                y = getattr(self, f"{name}_width")(getattr(self, f"{name}_height")(y))
                y = F.avg_pool2d(y, 2, ceil_mode=True) if stride > 1 else y
            y = self.convolve(f"{name}_up", self.convolve(f"{name}_middle", y).relu())
            x = (y + self.convolve(f"{name}_shortcut", x)).relu()
        return self.fc(x.mean((2, 3)))
