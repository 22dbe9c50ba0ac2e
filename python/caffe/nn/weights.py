"""Quaternion weights as four tensors, and their first values."""

from collections.abc import Sequence
from math import pi, prod
from typing import Any

import torch
from torch import Tensor, nn

from caffe.support.errors import ArgumentError

COMPONENTS = ("r_weight", "i_weight", "j_weight", "k_weight")


def draw(shape: Sequence[int], kind: str, sigma: float, seed: int | None) -> Tensor:
    """The four components. A polar draw has a magnitude of sigma times chi(4), any phase, and an
    axis from a cube. Without a seed, PyTorch's own generator is used."""
    place = {} if seed is None else {"generator": torch.Generator().manual_seed(seed)}
    place |= {"dtype": torch.float32, "device": "cpu"}
    uniform = 2 * torch.rand(4, *shape, **place) - 1
    if kind == "random":
        return uniform
    if kind == "unitary":
        return nn.functional.normalize(uniform, dim=0)
    phase, axis = pi * uniform[:1], nn.functional.normalize(uniform[1:], dim=0)
    magnitude = sigma * torch.randn(4, *shape, **place).square().sum(0).sqrt()
    return magnitude * torch.cat([phase.cos(), axis * phase.sin()])


class QuaternionWeights(nn.Module):  # type: ignore[misc]
    """A module with r_weight, i_weight, j_weight, k_weight and bias."""

    _product = ""  # a setting of its layer, for another than Hamilton's

    def _create(
        self,
        shape: tuple[int, ...],
        sides: tuple[int, int],
        biases: int,
        factory: dict[str, Any],
        init_criterion: str,
        weight_init: str,
        seed: int | None,
    ) -> None:
        """`sides` are the quaternions that go into and out of one group."""
        if init_criterion not in ("glorot", "he"):
            raise ArgumentError(f'init_criterion must be "glorot" or "he", not {init_criterion!r}')
        if weight_init not in ("quaternion", "unitary", "random"):
            raise ArgumentError(
                f'weight_init must be "quaternion", "unitary" or "random", not {weight_init!r}'
            )
        self.init_criterion, self.weight_init, self.seed = init_criterion, weight_init, seed
        self._fan = prod(shape[2:]) * (sides[0] if init_criterion == "he" else sum(sides))
        for name in COMPONENTS:
            self.register_parameter(name, nn.Parameter(torch.empty(shape, **factory)))
        bias = nn.Parameter(torch.empty(biases, **factory)) if biases else None
        self.register_parameter("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        drawn = draw(self.r_weight.shape, self.weight_init, (2 * self._fan) ** -0.5, self.seed)
        with torch.no_grad():
            for name, values in zip(COMPONENTS, drawn, strict=True):
                getattr(self, name).copy_(values)
            if self.bias is not None:
                self.bias.zero_()

    def _weights(self, form: int) -> tuple[tuple[int, ...], list[Tensor]]:
        """Their forms and tensors."""
        parts, bias = [self.r_weight, self.i_weight, self.j_weight, self.k_weight], self.bias
        return ((form,), parts) if bias is None else ((form, 4), [*parts, bias])
