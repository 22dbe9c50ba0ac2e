"""The quaternion fully connected layer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from caffe.nn import checks
from caffe.nn.calling import call
from caffe.nn.recipe import TRANSPOSED_PARTS, Recipe, one_layer
from caffe.nn.weights import QuaternionWeights


def along_last_axis(
    module: Any,
    input: Tensor,
    components: int,
    layer: tuple[str, str],
    weights: tuple[tuple[int, ...], Sequence[Tensor]],
) -> Tensor:
    """Applies a fully connected layer, given as its type and settings."""
    checks.require_channels(module, input, -1, module.in_features)
    net = one_layer(type(module).__name__, layer[0], [1, module.in_features], layer[1])
    rows = input if input.dim() == 2 else input.reshape(-1, module.in_features)
    (y,) = call(Recipe(net, (components,), weights[0], (components,)), [rows], weights[1])
    return y if input.dim() == 2 else y.view(*input.shape[:-1], module.out_features)


class QuaternionLinear(QuaternionWeights):
    """Weight times input, on the last axis. Each component's weights are (in/4, out/4)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        init_criterion: str = "he",
        weight_init: str = "quaternion",
        seed: int | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features = checks.multiple("in_features", in_features, 4)
        self.out_features = checks.multiple("out_features", out_features, 4)
        sides = in_features // 4, out_features // 4
        biases, factory = out_features if bias else 0, checks.factory(device, dtype)
        self._create(sides, sides, biases, factory, init_criterion, weight_init, seed)

    def forward(self, input: Tensor) -> Tensor:
        weights = self._weights(TRANSPOSED_PARTS)
        settings = (
            f"inner_product_param {{ num_output: {self.out_features // 4} "
            f"bias_term: {len(weights[0]) > 1} {self._product} }}"
        )
        return along_last_axis(self, input, 4, ("QFC", settings), weights)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"
