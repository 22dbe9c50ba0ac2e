"""SSD's prior boxes. At a fixed size, runtimes fold these nodes into a constant."""

import math
from collections.abc import Sequence

import numpy as np

from caffe.export.deployed import Layer
from caffe.export.onnx.nodes import Nodes, Operand, Size, Tensor
from caffe.export.onnx.registry import exports
from caffe.proto import Message


def grid(op: Nodes, image: Sequence[Size], first: Operand, step: Operand) -> Tensor:
    """(rows, values): the `first` cell's boxes in each cell, moved by `step` in x, y, x and y.

    Whole rows are added, since runtimes are slow to broadcast over an axis of four.
    """
    across, down = (op("Mul", step, mask) for mask in np.tile(np.eye(2), 2))
    row = op("Add", op.unsqueeze(op.count_to(image[1]), 1, 2) * across, first)
    row, down = (op("Reshape", x, [-1]) for x in (row, op("Expand", down, op("Shape", row))))
    return op.unsqueeze(op.count_to(image[0]), 1) * down + row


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
    first = (steps * own.offset + np.hstack([-sizes, sizes]) / 2) / extent
    boxes = grid(op, [height, width], first, steps / extent)
    boxes = op("Clip", boxes, 0.0, 1.0) if own.clip else boxes
    of_cell = np.resize(list(own.variance) or [0.1], (1, 4 * len(sizes)))
    variances = op("Tile", of_cell, op.vector([height, width]))
    return op("Reshape", op("Concat", boxes, variances, axis=0), [1, 2, -1])
