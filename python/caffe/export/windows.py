"""The windows of convolution and pooling layers, with a value for each axis."""

from dataclasses import dataclass

from caffe.export.deployed import Layer
from caffe.proto import Message


def sizes(own: Message, field: str, axes: int, default: int) -> list[int]:
    stem = field.removesuffix("_size")
    if hasattr(own, f"{stem}_h") and (own.HasField(f"{stem}_h") or own.HasField(f"{stem}_w")):
        return [getattr(own, f"{stem}_h"), getattr(own, f"{stem}_w")]
    value = getattr(own, field)
    values = [value] if isinstance(value, int) else list(value) or [default]
    return values * axes if len(values) == 1 else values


@dataclass
class PoolingAxis:
    input: int
    output: int
    kernel: int
    stride: int
    pad: int

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input."""
        return max((self.output - 1) * self.stride + self.kernel - self.pad - self.input, 0)


def pooling_axes(layer: Layer) -> list[PoolingAxis]:
    own, inputs = layer.param.pooling_param, layer.bottom_shapes[0][2:]

    def of_each_axis(field: str, default: int) -> list[int]:
        values, depth = (
            sizes(own, field, min(len(inputs), 2), default),
            f"{field.removesuffix('_size')}_d",
        )
        return [getattr(own, depth if own.HasField(depth) else field)] * (len(inputs) == 3) + values

    kernel = inputs if own.global_pooling else of_each_axis("kernel_size", 0)
    return list(
        map(
            PoolingAxis,
            inputs,
            layer.top_shapes[0][2:],
            kernel,
            of_each_axis("stride", 1),
            of_each_axis("pad", 0),
        )
    )
