"""Rotations by quaternions, with channels in r|i|j|k blocks."""

import torch
import torch.nn.functional as F
from torch import nn

from peers.layers import Tensor


class Rotation(nn.Module):  # type: ignore[misc]
    """A convolution, or without a kernel a linear layer, whose weights become rotation matrices."""

    def __init__(self, channels: int, kernel: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, channels // 4, channels // 4, *kernel))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        r, *v = self.weight * (self.weight.square().sum(0) + 1e-4).rsqrt()
        zero = torch.zeros_like(r)
        rows = [[zero] * 4 for _ in range(4)]
        for p, q, s in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
            rows[1 + p][1 + p] = 1 - 2 * (v[q] * v[q] + v[s] * v[s])
            along, around = 2 * v[p] * v[q], 2 * r * v[s]
            rows[1 + p][1 + q], rows[1 + q][1 + p] = along - around, along + around
        matrix = torch.cat([torch.cat(row, 1) for row in rows])
        if matrix.dim() == 2:
            return F.linear(x, matrix, self.bias)
        return F.conv2d(x, matrix, self.bias, padding="same")


def unit(x: Tensor) -> Tensor:
    q = x.unflatten(1, (4, -1))
    return (q * q.square().sum(1, keepdim=True).rsqrt()).flatten(1, 2)


def geodesic_loss(x: Tensor, target: Tensor) -> Tensor:
    cosines = (unit(x) * unit(target)).unflatten(1, (4, -1)).sum(1)
    return 2 * cosines.abs().clamp(max=1 - 1e-7).acos().mean()
