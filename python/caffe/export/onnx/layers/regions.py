"""Pooling over regions of interest."""

import numpy as np

from caffe.export.deployed import Layer
from caffe.export.onnx.nodes import Nodes, Size, Tensor
from caffe.export.onnx.registry import exports


@exports("ROIPooling")
def _maxima(op: Nodes, layer: Layer, x: Tensor, regions: Tensor) -> Tensor:
    own = layer.param.roi_pooling_param
    bins, rows = [own.pooled_h, own.pooled_w], op("Reshape", regions, [-1, 5])
    return op("MaxRoiPool", x, rows, pooled_shape=bins, spatial_scale=own.spatial_scale)


def _rounded(op: Nodes, x: Tensor) -> Tensor:
    """Halves go away from zero, where ONNX's Round takes them to even numbers."""
    return op("Sign", x) * op("Floor", op("Abs", x) + 0.5)


def _averaging(op: Nodes, layer: Layer, first: Tensor, last: Tensor, size: Size) -> Tensor:
    """(regions, bins, size): the weight of each row or column in each bin."""
    own = layer.param.psroi_pooling_param
    start, end = (
        edge * own.spatial_scale for edge in (_rounded(op, first), _rounded(op, last) + 1.0)
    )
    step = op("Max", end - start, 0.1) / float(own.group_size)
    edges = op.unsqueeze(step * np.arange(own.group_size + 1.0) + start, 2)
    pixels = op.count_to(size)
    starts, ends = op("Floor", op.slice(edges, 1, 0, -1)), op("Ceil", op.slice(edges, 1, 1))
    inside = op.floats((pixels >= starts) & (pixels < ends))
    return inside / op("Max", op("ReduceSum", inside, [2]), 1.0)


@exports("PSROIPooling")
def _position_sensitive_means(op: Nodes, layer: Layer, x: Tensor, regions: Tensor) -> Tensor:
    """Two matrix products: over the columns of all the images side by side, and over the rows."""
    own, (images, _, height, width) = layer.param.psroi_pooling_param, x.shape
    bins, outputs = own.group_size, own.output_dim
    image, left, top, right, bottom = op.several(
        5, "Split", op("Reshape", regions, [-1, 5]), axis=1
    )
    is_own = op.floats(op("Equal", image, op.count_to(images)))
    across = op("Transpose", _averaging(op, layer, left, right, width), perm=[1, 0, 2])
    across = op.reshape(
        op.unsqueeze(across, 2) * op.unsqueeze(is_own, 2), [bins, -1, images * width]
    )
    planes = op.reshape(x, [images, outputs, bins, bins, height, width])
    planes = op("Transpose", planes, perm=[3, 0, 5, 2, 4, 1])
    columns = op("MatMul", across, op.reshape(planes, [bins, -1, height * (bins * outputs)]))
    columns = op.reshape(columns, [bins, -1, bins, height, outputs])
    down = op.unsqueeze(_averaging(op, layer, top, bottom, height), 2)
    return op("Transpose", op("Squeeze", op("MatMul", down, columns), [3]), perm=[1, 3, 2, 0])
