"""The same layers under the names and arguments of Orkis's Pytorch-Quaternion-Neural-Networks."""

from caffe.nn.checks import Sizes
from caffe.nn.convolution import Convolution, TransposedConvolution
from caffe.nn.linear import QuaternionLinear
from caffe.support.errors import ArgumentError

_AXES = {"convolution1d": 1, "convolution2d": 2, "convolution3d": 3}


def _axes(operation: str) -> int:
    if operation not in _AXES:
        raise ArgumentError(f"operation must be {' or '.join(_AXES)}, not {operation!r}")
    return _AXES[operation]


def _refuse_rotation(rotation: bool, scale: bool = False) -> None:
    if rotation or scale:
        raise ArgumentError("caffe.nn has no form with rotation=True or scale=True")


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
        _refuse_rotation(rotation, scale)
        self.axes = _axes(operation)
        super().__init__(
            *(in_channels, out_channels, kernel_size, stride, padding, dilatation, groups, bias),
            init_criterion=init_criterion,
            weight_init=weight_init,
            seed=seed,
        )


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
        _refuse_rotation(rotation)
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
        _refuse_rotation(rotation, scale)
        super().__init__(in_features, out_features, bias, init_criterion, weight_init, seed)
