"""The study's whole-quaternion rectifier."""

from torch import Tensor, nn

from caffe.nn import checks
from caffe.nn.calling import call
from caffe.nn.recipe import Recipe, one_layer


class FQReLU(nn.Module):  # type: ignore[misc]
    """Keeps each quaternion whose real part is at least 0. Its channels are on axis `dim`."""

    def __init__(self, inplace: bool = False, dim: int = 1) -> None:
        super().__init__()
        self.inplace, self.dim = inplace, dim

    def forward(self, input: Tensor) -> Tensor:
        axis = 0 if input.dim() == 1 else self.dim
        checks.require_channels(self, input, axis)
        axis %= input.dim()
        x = input if axis == 1 else input.unsqueeze(0).flatten(0, axis)
        (y,) = call(
            Recipe(one_layer("FQReLU", "FQReLU", [1, 4] + [1] * (x.dim() - 2)), (4,), (), (4,)),
            [x],
            [],
        )
        y = y if axis == 1 else y.view(input.shape)
        return input.copy_(y) if self.inplace else y
