"""Quaternion, PHM and attention layers as PyTorch's libraries have them, under their names.

Channels come in r|i|j|k blocks, and weights are expanded into one real matrix on every step.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

Tensor = Any


def hamilton_matrix(r: Tensor, i: Tensor, j: Tensor, k: Tensor) -> Tensor:
    rows = [(r, -i, -j, -k), (i, r, -k, j), (j, k, r, -i), (k, -j, i, r)]
    return torch.cat([torch.cat(row, 1) for row in rows])


class _QuaternionWeights(nn.Module):  # type: ignore[misc]
    def __init__(self, shape: tuple[int, ...], fan: int, biases: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, *shape) * (2 * fan) ** -0.5)
        self.bias = nn.Parameter(torch.zeros(biases)) if biases else None

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """One parameter is faster to train, but the libraries store four."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        for component, values in zip("rijk", state.pop(f"{prefix}weight"), strict=True):
            state[f"{prefix}{component}_weight"] = values.T if values.dim() == 2 else values


class QuaternionConv(_QuaternionWeights):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int,
        stride: int = 1,
        pad: int = 0,
        bias: bool = True,
        axes: int = 2,
        transposed: bool = False,
    ) -> None:
        sides = (inputs // 4, outputs // 4) if transposed else (outputs // 4, inputs // 4)
        super().__init__(sides + (kernel,) * axes, inputs * kernel**axes, outputs * bias)
        self.stride, self.pad = stride, pad
        self.product = getattr(F, f"conv{'_transpose' * transposed}{axes}d")

    def forward(self, x: Tensor) -> Tensor:
        weights = hamilton_matrix(*self.weight)
        # PyTorch 2.13's CPU backward corrupts memory on a narrow, strided 1x1 in channels-last.
        if (
            self.product is F.conv2d
            and weights[0].numel() < 16
            and weights.shape[2] == 1
            and x.is_cpu
            and not self.pad
        ):
            return F.conv2d(x[..., :: self.stride, :: self.stride], weights, self.bias)
        return self.product(x, weights, self.bias, self.stride, self.pad)


class QuaternionLinear(_QuaternionWeights):
    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__((outputs // 4, inputs // 4), inputs, outputs * bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, hamilton_matrix(*self.weight), self.bias)


class FQReLU(nn.Module):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        q = x.unflatten(1, (4, -1))
        return (q * (q[:, :1] >= 0)).flatten(1, 2)


class QuaternionNorm(nn.Module):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (4, -1)).square().sum(1).sqrt()


class ModReLU(nn.Module):  # type: ignore[misc]
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(channels // 4, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        q = x.unflatten(1, (4, -1))
        norm = q.square().sum(1, keepdim=True).sqrt()
        return (q * ((norm + self.bias).relu() / norm)).flatten(1, 2)


class QuaternionDropout(nn.Module):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        q = x.unflatten(1, (4, -1))
        return (q * F.dropout(torch.ones_like(q[:, :1]))).flatten(1, 2)


class QuaternionBatchNorm(nn.Module):  # type: ignore[misc]
    """As in training, but it keeps no running statistics."""

    def __init__(self, channels: int, whitens: bool) -> None:
        super().__init__()
        self.whitens = whitens
        self.gamma = nn.Parameter(
            torch.eye(4).repeat(channels // 4, 1, 1) if whitens else torch.ones(channels // 4, 1)
        )
        self.beta = nn.Parameter(torch.zeros(4, channels // 4, 1))

    def forward(self, x: Tensor) -> Tensor:
        q = x.flatten(2).unflatten(1, (4, -1))
        q = q - q.mean((0, 3), keepdim=True)
        if self.whitens:
            identity = torch.eye(4, device=x.device)
            covariance = (
                torch.einsum("nacp,nbcp->cab", q, q) / (len(q) * q.shape[3]) + 1e-4 * identity
            )
            inverse = torch.linalg.solve_triangular(
                torch.linalg.cholesky_ex(covariance)[0], identity, upper=False
            )
            q = torch.einsum("cab,nbcp->nacp", self.gamma @ inverse, q)
        else:
            q = q * (self.gamma * (4 * q.square().mean((0, 1, 3))[:, None] + 1e-4).rsqrt())
        return (q + self.beta).reshape(x.shape)


def kronecker_sum(rule: Tensor, weights: Tensor) -> Tensor:
    return torch.einsum("tpq,tac...->paqc...", rule, weights).flatten(2, 3).flatten(0, 1)


class PHM(nn.Module):  # type: ignore[misc]
    def __init__(self, n: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.randn(n, n, n) / n)
        self.s = nn.Parameter(torch.randn(n, outputs // n, inputs // n) * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, kronecker_sum(self.a, self.s), self.bias)


class PHMConv(nn.Module):  # type: ignore[misc]
    def __init__(self, n: int, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.A = nn.Parameter(torch.randn(n, n, n) / n)
        self.F = nn.Parameter(torch.randn(n, outputs // n, inputs // n, kernel, kernel) / inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, kronecker_sum(self.A, self.F), self.bias, padding="same")


class AxialAttention(nn.Module):  # type: ignore[misc]
    def __init__(self, channels: int, length: int, along_width: bool, heads: int = 8) -> None:
        super().__init__()
        self.heads, self.size = heads, channels // heads
        self.order, self.back = (
            ((0, 2, 1, 3), (0, 2, 1, 3)) if along_width else ((0, 3, 1, 2), (0, 2, 3, 1))
        )
        self.qkv_transform = nn.Conv1d(channels, 2 * channels, 1, bias=False)
        self.bn_qkv, self.bn_output = nn.BatchNorm1d(2 * channels), nn.BatchNorm1d(2 * channels)
        self.bn_similarity = nn.BatchNorm2d(3 * heads)
        self.relative = nn.Parameter(torch.randn(2 * self.size, 2 * length - 1) * self.size**-0.5)
        positions = torch.arange(length)
        self.register_buffer(
            "offsets", positions[:, None] - positions + length - 1, persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        lines, sizes = x.permute(self.order), [self.size // 2, self.size // 2, self.size]
        projected = self.bn_qkv(self.qkv_transform(lines.flatten(0, 1)))
        q, k, v = projected.unflatten(1, (self.heads, -1)).split(sizes, 2)
        rq, rk, rv = self.relative[:, self.offsets].split(sizes)
        terms = [
            torch.einsum("bgci,bgcj->bgij", q, k),
            torch.einsum("bgci,cij->bgij", q, rq),
            torch.einsum("bgcj,cji->bgij", k, rk),
        ]
        weights = self.bn_similarity(torch.cat(terms, 1)).unflatten(1, (3, -1)).sum(1).softmax(3)
        halves = [
            torch.einsum("bgij,bgcj->bgci", weights, v),
            torch.einsum("bgij,cij->bgci", weights, rv),
        ]
        y = self.bn_output(torch.stack(halves, 3).flatten(1, 3)).unflatten(1, (-1, 2)).sum(2)
        return y.unflatten(0, lines.shape[:2]).permute(self.back)
