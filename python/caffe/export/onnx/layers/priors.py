"""SSD's prior boxes. At a fixed size, runtimes fold these nodes into a constant."""

import math

import numpy as np

from caffe.export.deployed import Layer
from caffe.export.onnx.nodes import Nodes, Size, Tensor
from caffe.export.onnx.registry import exports
from caffe.proto import Message


def grid(op: Nodes, height: Size, width: Size) -> Tensor:
    """(cells, 1, 4): each cell's x, y, x and y, row by row."""
    columns = op.unsqueeze(op.count_to(width), 1) * [1.0, 0.0, 1.0, 0.0]
    rows = op.unsqueeze(op.count_to(height), 1, 2) * [0.0, 1.0, 0.0, 1.0]
    return op("Reshape", rows + columns, [-1, 1, 4])


def _ratios(own: Message) -> list[float]:
    ratios = [1.0]
    for ratio in own.aspect_ratio:
        if all(abs(ratio - listed) >= 1e-6 for listed in ratios):
            ratios += [ratio, 1 / ratio] if own.flip else [ratio]
    return ratios[1:]


def _box_sizes(own: Message) -> list[tuple[float, float]]:
    sizes: list[tuple[float, float]] = []
    for index, least in enumerate(map(int, own.min_size)):
        sides = [least, *(math.sqrt(least * int(most)) for most in own.max_size[index : index + 1])]
        sizes += [(side, side) for side in sides]
        sizes += [(least * math.sqrt(r), least / math.sqrt(r)) for r in _ratios(own)]
    return sizes


@exports("PriorBox", "PriorBoxClustered")
def _prior_boxes(op: Nodes, layer: Layer, features: Tensor, image: Tensor) -> Tensor:
    own, (height, width) = layer.param.prior_box_param, features.shape[2:]
    is_clustered = layer.param.type == "PriorBoxClustered"
    sizes = np.array(
        list(zip(own.width, own.height, strict=True)) if is_clustered else _box_sizes(own)
    )
    image_height = own.img_h or own.img_size or image.shape[2]
    image_width = own.img_w or own.img_size or image.shape[3]
    extent = op.floats(op.vector([image_width, image_height] * 2))
    given = np.array([own.step_w or own.step, own.step_h or own.step] * 2)
    steps = extent / op.floats(op.vector([width, height] * 2)) * (given == 0) + given
    centres = (grid(op, height, width) + own.offset) * steps
    boxes = (centres + np.hstack([-sizes, sizes]) / 2) / extent
    boxes = op("Clip", boxes, 0.0, 1.0) if own.clip else boxes
    variances = op("Expand", np.resize(list(own.variance) or [0.1], 4), op("Shape", boxes))
    return op("Reshape", op("Concat", boxes, variances, axis=0), [1, 2, -1])
