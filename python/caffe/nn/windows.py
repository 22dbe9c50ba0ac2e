"""The arguments of torch.nn's convolutions, as Caffe's."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from caffe.nn import checks
from caffe.nn.calling import call
from caffe.nn.checks import Sizes
from caffe.nn.recipe import Recipe, one_layer
from caffe.support.errors import ArgumentError

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class Windowed(nn.Module):  # type: ignore[misc]
    """What real, quaternion and PHM convolutions have in common."""

    axes: int
    transposed = False

    def _set_window(
        self,
        components: int,
        channels: tuple[int, int],
        window: tuple[Sizes, Sizes, Sizes | str, Sizes],
        groups: int,
        padding_mode: str,
    ) -> None:
        kernel_size, stride, padding, dilation = window
        self.components, self.groups, self.padding_mode = components, int(groups), padding_mode
        self.in_channels = checks.multiple("in_channels", channels[0], components, groups)
        self.out_channels = checks.multiple("out_channels", channels[1], components, groups)
        self.kernel_size = checks.sizes("kernel_size", kernel_size, self.axes, 1)
        self.stride = checks.sizes("stride", stride, self.axes, 1)
        self.dilation = checks.sizes("dilation", dilation, self.axes, 1)
        self.padding: tuple[int, ...] | str
        if padding in ("same", "valid") and isinstance(padding, str) and not self.transposed:
            if padding == "same" and max(self.stride) > 1:
                raise ArgumentError(f'padding="same" needs a stride of 1, not {stride}')
            self.padding = padding
        else:
            self.padding = checks.sizes("padding", padding, self.axes, 0)  # type: ignore[arg-type]
        if padding_mode not in (modes := _PADDING_MODES[:1] if self.transposed else _PADDING_MODES):
            raise ArgumentError(f"padding_mode must be {' or '.join(modes)}, not {padding_mode!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """Programs that adapt a trained model set these to single numbers too."""
        is_single = name in ("stride", "padding", "dilation") and isinstance(value, int)
        super().__setattr__(name, (value,) * self.axes if is_single else value)

    def _reaches(self) -> list[int]:
        return [d * (k - 1) for k, d in zip(self.kernel_size, self.dilation, strict=True)]

    def _pad(self, x: Tensor) -> tuple[Tensor, list[int]]:
        """Returns the zeros that are left for the kernel to add on both sides."""
        if isinstance(self.padding, str):
            totals = self._reaches() if self.padding == "same" else [0] * self.axes
        elif self.padding_mode == "zeros":
            return x, list(self.padding)
        else:
            totals = [2 * each for each in self.padding]
        if self.padding_mode != "zeros":
            sides = [side for n in reversed(totals) for side in (n // 2, n - n // 2)]
            return F.pad(x, sides, self.padding_mode), [0] * self.axes
        sides = [side for n in reversed(totals) for side in (0, n % 2)]
        return F.pad(x, sides) if any(sides) else x, [n // 2 for n in totals]

    def _convolve(
        self,
        input: Tensor,
        kind: str,
        outputs: int,
        weights: tuple[tuple[int, ...], Sequence[Tensor]],
        more_window: str = "",
        more_layer: str = "",
    ) -> Tensor:
        x, pad = self._pad(checks.batched(self, input, self.axes, self.in_channels))
        settings = (
            f"convolution_param {{ num_output: {outputs} kernel_size: {list(self.kernel_size)} "
            f"stride: {list(self.stride)} pad: {pad} dilation: {list(self.dilation)} "
            f"group: {self.groups} bias_term: {self.bias is not None} {more_window} }} {more_layer}"
        )
        image = [n + 2 * p + 1 for n, p in zip(self._reaches(), pad, strict=True)]
        net = one_layer(type(self).__name__, kind, [1, self.in_channels, *image], settings)
        blocks = (self.components,)
        (y,) = call(Recipe(net, blocks, weights[0], blocks), [x], weights[1])
        return y if y.dim() == input.dim() else y.squeeze(0)

    def extra_repr(self) -> str:
        usual = {
            "padding": (0,) * self.axes,
            "output_padding": (0,) * self.axes,
            "dilation": (1,) * self.axes,
            "groups": 1,
            "padding_mode": "zeros",
        }
        words = [f"{self.in_channels}, {self.out_channels}"]
        for name in ("kernel_size", "stride", *usual):
            if (value := getattr(self, name, usual.get(name))) != usual.get(name):
                words.append(f"{name}={value}")
        return ", ".join(words + ["bias=False"] * (self.bias is None))
