"""Quaternion convolutions, with the arguments of torch.nn's."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from caffe.nn import checks
from caffe.nn.checks import Sizes
from caffe.nn.recipe import CONJUGATE_PARTS, PARTS
from caffe.nn.weights import QuaternionWeights
from caffe.nn.windows import Windowed
from caffe.support.errors import ArgumentError


class Convolution(Windowed, QuaternionWeights):
    """Weight times input. Each component's weights are (out/4, in/4/groups, *kernel_size)."""

    def __init__(
        self,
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
        *,
        init_criterion: str = "glorot",
        weight_init: str = "quaternion",
        seed: int | None = None,
    ) -> None:
        super().__init__()
        window = kernel_size, stride, padding, dilation
        self._set_window(4, (in_channels, out_channels), window, groups, padding_mode)
        inputs, outputs = in_channels // 4 // groups, out_channels // 4 // groups
        sides = (groups * inputs, outputs) if self.transposed else (groups * outputs, inputs)
        self._create(
            sides + self.kernel_size,
            (inputs, outputs),
            out_channels if bias else 0,
            checks.factory(device, dtype),
            *(init_criterion, weight_init, seed),
        )

    def forward(self, input: Tensor) -> Tensor:
        outputs, weights = self.out_channels // 4, self._weights(PARTS)
        return self._convolve(input, "QuaternionConvolution", outputs, weights, self._product)


class TransposedConvolution(Convolution):
    """The weight's conjugate times input, which is the adjoint of a convolution. Each component's
    weights are (in/4, out/4/groups, *kernel_size)."""

    transposed = True
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        init_criterion: str = "he",
        weight_init: str = "quaternion",
        seed: int | None = None,
    ) -> None:
        super().__init__(
            *(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias),
            *(padding_mode, device, dtype),
            init_criterion=init_criterion,
            weight_init=weight_init,
            seed=seed,
        )
        self.output_padding = checks.sizes("output_padding", output_padding, self.axes, 0)
        for extra, *steps in zip(self.output_padding, self.stride, self.dilation, strict=True):
            if extra >= max(steps):
                raise ArgumentError(
                    f"output_padding must be less than the stride or the dilation, not {extra}"
                )

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> list[int]:
        axes = self.axes
        each = zip(input.shape[-axes:], self.stride, self.padding, self._reaches(), strict=True)
        least = [(size - 1) * stride - 2 * pad + reach + 1 for size, stride, pad, reach in each]
        extra = [wanted - n for wanted, n in zip(output_size[-axes:], least, strict=False)]
        if len(output_size) not in (axes, input.dim()) or not all(
            0 <= n < stride for n, stride in zip(extra, self.stride, strict=True)
        ):
            raise ArgumentError(
                f"output_size is {list(output_size)}, but it must be {least} or less than one "
                "stride more"
            )
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = (
            self.output_padding if output_size is None else self._padding_for(input, output_size)
        )
        return self._convolve(
            input,
            "QuaternionDeconvolution",
            self.out_channels // 4,
            self._weights(CONJUGATE_PARTS),
            f"output_padding: {list(extra)}" if any(extra) else "",
        )


class QuaternionConv1d(Convolution):
    axes = 1


class QuaternionConv2d(Convolution):
    axes = 2


class QuaternionConv3d(Convolution):
    axes = 3


class QuaternionConvTranspose1d(TransposedConvolution):
    axes = 1


class QuaternionConvTranspose2d(TransposedConvolution):
    axes = 2


class QuaternionConvTranspose3d(TransposedConvolution):
    axes = 3
