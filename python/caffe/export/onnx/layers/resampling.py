"""Layers that change the size of an image."""

from caffe.export.deployed import Layer
from caffe.export.onnx.nodes import Nodes, Size, Tensor
from caffe.export.onnx.registry import exports
from caffe.proto import Message


def _unpooled_size(own: Message, image: list[Size]) -> list[Size]:
    if own.HasField("upsample_h") and own.HasField("upsample_w"):
        return [own.upsample_h, own.upsample_w]
    scale = own.scale if own.HasField("scale") else 2
    return [
        image[0] * (own.scale_h or scale) - int(own.pad_out_h),
        image[1] * (own.scale_w or scale) - int(own.pad_out_w),
    ]


@exports("Upsample")
def _upsample(op: Nodes, layer: Layer, x: Tensor, mask: Tensor | None = None) -> Tensor:
    own = layer.param.upsample_param
    if mask is None:
        scales = [1.0, 1.0, *[float(own.scale or 1)] * 2]
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op("Resize", x, op.omitted, scales, mode="nearest", **nearest)
    height, width = _unpooled_size(own, x.shape[2:])
    values, places = (op("Reshape", blob, [0, 0, -1]) for blob in (x, mask))
    zeros = op.full([*x.shape[:2], height * width], 0.0)
    planes = op("ScatterElements", zeros, op.integers(places), values, axis=2)
    return op.reshape(planes, [*x.shape[:2], height, width])


def _interpolated_size(own: Message, image: list[Size]) -> list[Size]:
    has_one_factor = own.HasField("shrink_factor") != own.HasField("zoom_factor")
    if not has_one_factor and own.HasField("height") and own.HasField("width"):
        return [own.height, own.width]
    return [(size - 1) // own.shrink_factor * own.zoom_factor + 1 for size in image]


@exports("Interp")
def _interpolate(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own, planes = layer.param.interp_param, x.shape[:2]
    image = [size + (own.pad_beg + own.pad_end) for size in x.shape[2:]]
    if own.pad_beg or own.pad_end:
        x = op("Slice", x, [-own.pad_beg] * 2, op.vector(n - own.pad_beg for n in image), [2, 3])
    sizes = op.vector([*planes, *_interpolated_size(own, image)])
    aligned = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    return op("Resize", x, op.omitted, op.omitted, sizes, **aligned)
