"""Pooling that keeps quaternions whole."""

from torch import Tensor, nn

from caffe.nn import checks
from caffe.nn.calling import call
from caffe.nn.checks import Sizes
from caffe.nn.recipe import Recipe, one_layer
from caffe.support.errors import ArgumentError


class QuaternionMaxPool2d(nn.Module):  # type: ignore[misc]
    """Keeps the quaternion of largest norm in each window."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        if checks.sizes("dilation", dilation, 2, 1) != (1, 1) or return_indices:
            raise ArgumentError("QuaternionMaxPool2d has no dilation or return_indices")
        self.kernel_size = checks.sizes("kernel_size", kernel_size, 2, 1)
        self.stride = checks.sizes("stride", kernel_size if stride is None else stride, 2, 1)
        self.padding, self.ceil_mode = checks.sizes("padding", padding, 2, 0), ceil_mode

    def forward(self, input: Tensor) -> Tensor:
        x = checks.batched(self, input, 2)
        kernel, stride, pad = self.kernel_size, self.stride, self.padding
        settings = (
            f"pooling_param {{ pool: MAX kernel_h: {kernel[0]} kernel_w: {kernel[1]} "
            f"stride_h: {stride[0]} stride_w: {stride[1]} pad_h: {pad[0]} pad_w: {pad[1]} "
            f"round_mode: {'CEIL' if self.ceil_mode else 'FLOOR'} }}"
        )
        net = one_layer("QuaternionMaxPool2d", "QuaternionPooling", [1, 4, *kernel], settings)
        (y,) = call(Recipe(net, (4,), (), (4,)), [x], [])
        for axis in (0, 1):  # Caffe can keep a last window that starts past the image
            if (y.shape[2 + axis] - 1) * stride[axis] >= x.shape[2 + axis] + pad[axis]:
                y = y.narrow(2 + axis, 0, y.shape[2 + axis] - 1).contiguous()
        return y if y.dim() == input.dim() else y.squeeze(0)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"
