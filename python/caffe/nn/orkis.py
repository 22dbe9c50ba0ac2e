"""The same layers under the names and arguments of Orkis's Pytorch-Quaternion-Neural-Networks."""

import torch
from torch import nn

from caffe.nn.checks import Sizes
from caffe.nn.convolution import Convolution, TransposedConvolution
from caffe.nn.linear import QuaternionLinear
from caffe.nn.weights import QuaternionWeights
from caffe.support.errors import ArgumentError

_AXES = {"convolution1d": 1, "convolution2d": 2, "convolution3d": 3}


def _axes(operation: str) -> int:
    if operation not in _AXES:
        raise ArgumentError(f"operation must be {' or '.join(_AXES)}, not {operation!r}")
    return _AXES[operation]


def _set_rotation(
    layer: QuaternionWeights, rotation: bool, quaternion_format: bool, scale: bool
) -> None:
    if scale or (rotation and not quaternion_format):
        raise ArgumentError("caffe.nn rotates only with quaternion_format=True and scale=False")
    if rotation:
        layer._product = "product: UNIT_ROTATION"
        # Unused, but part of the state dict.
        layer.zero_kernel = nn.Parameter(torch.zeros_like(layer.r_weight), requires_grad=False)


class QuaternionConv(Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        dilatation: Sizes = 1,
        padding: Sizes | str = 0,
        groups: int = 1,
        bias: bool = True,
        init_criterion: str = "glorot",
        weight_init: str = "quaternion",
        seed: int | None = None,
        operation: str = "convolution2d",
        rotation: bool = False,
        quaternion_format: bool = True,
        scale: bool = False,
    ) -> None:
        self.axes = _axes(operation)
        super().__init__(
            *(in_channels, out_channels, kernel_size, stride, padding, dilatation, groups, bias),
            init_criterion=init_criterion,
            weight_init=weight_init,
            seed=seed,
        )
        _set_rotation(self, rotation, quaternion_format, scale)


class QuaternionTransposeConv(TransposedConvolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        dilatation: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        init_criterion: str = "he",
        weight_init: str = "quaternion",
        seed: int | None = None,
        operation: str = "convolution2d",
        rotation: bool = False,
        quaternion_format: bool = False,
    ) -> None:
        if rotation:
            raise ArgumentError("QuaternionTransposeConv has no form with rotation=True")
        self.axes = _axes(operation)
        super().__init__(
            *(in_channels, out_channels, kernel_size, stride, padding, output_padding, groups),
            *(bias, dilatation),
            init_criterion=init_criterion,
            weight_init=weight_init,
            seed=seed,
        )


class QuaternionLinearAutograd(QuaternionLinear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        init_criterion: str = "glorot",
        weight_init: str = "quaternion",
        seed: int | None = None,
        rotation: bool = False,
        quaternion_format: bool = True,
        scale: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, init_criterion, weight_init, seed)
        _set_rotation(self, rotation, quaternion_format, scale)
