"""Layers that learn their rule of multiplication, with the parameters of the HyperNets library.

The real weights are the sum over t of kron(rule[t], weights[t]), so channels come in n blocks.
"""

from typing import Any

import torch
from torch import Tensor, nn

from caffe.nn import checks
from caffe.nn.checks import Sizes
from caffe.nn.linear import along_last_axis
from caffe.nn.windows import Windowed


class _Factors(nn.Module):  # type: ignore[misc]
    names: str  # of the rule and the weights

    def _create(self, n: int, shape: tuple[int, ...], bias: bool, factory: dict[str, Any]) -> None:
        self.n = n
        for name, sizes in zip(self.names, ((n, n), shape), strict=True):
            self.register_parameter(name, nn.Parameter(torch.empty(n, *sizes, **factory)))
        biases = nn.Parameter(torch.empty(n * shape[0], **factory)) if bias else None
        self.register_parameter("bias", biases)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As in the PHM layer: the real weights get the variance of torch.nn.Linear's."""
        rule, weights, *bias = self._weights()[1]
        inputs = self.n * weights.shape[2:].numel()
        bounds = 3**0.5 / self.n, (self.n / inputs) ** 0.5, inputs**-0.5
        for tensor, bound in zip((rule, weights, *bias), bounds, strict=False):
            nn.init.uniform_(tensor, -bound, bound)

    def _weights(self) -> tuple[tuple[int, ...], list[Tensor]]:
        factors = [getattr(self, name) for name in self.names]
        return ((1, 1), factors) if self.bias is None else ((1, 1, self.n), [*factors, self.bias])


class PHMLinear(_Factors):
    """`a` is (n, n, n), and `s` is (n, out/n, in/n)."""

    names = "as"

    def __init__(
        self,
        n: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features = checks.multiple("in_features", in_features, n)
        self.out_features = checks.multiple("out_features", out_features, n)
        self._create(n, (out_features // n, in_features // n), bias, checks.factory(device, dtype))

    def forward(self, input: Tensor) -> Tensor:
        settings = (
            f"phm_param {{ n: {self.n} num_output: {self.out_features} "
            f"bias_term: {self.bias is not None} }}"
        )
        return along_last_axis(self, input, self.n, ("PHM", settings), self._weights())

    def extra_repr(self) -> str:
        return f"{self.n}, {self.in_features}, {self.out_features}, bias={self.bias is not None}"


class PHMConv2d(Windowed, _Factors):
    """`A` is (n, n, n), and `F` is (n, out/n, in/n/groups, *kernel_size)."""

    axes, names = 2, "AF"

    def __init__(
        self,
        n: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        window = kernel_size, stride, padding, dilation
        self._set_window(n, (in_channels, out_channels), window, groups, padding_mode)
        shape = out_channels // n, in_channels // n // groups, *self.kernel_size
        self._create(n, shape, bias, checks.factory(device, dtype))

    def forward(self, input: Tensor) -> Tensor:
        weights, rule = self._weights(), f"phm_param {{ n: {self.n} }}"
        return self._convolve(input, "PHMConvolution", self.out_channels, weights, more_layer=rule)

    def extra_repr(self) -> str:
        return f"{self.n}, {super().extra_repr()}"
