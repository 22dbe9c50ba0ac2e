"""Layers that divide by a statistic."""

from collections.abc import Sequence

import numpy as np

from caffe.export.deployed import Layer
from caffe.export.onnx.nodes import Nodes, Tensor
from caffe.export.onnx.registry import exports
from caffe.export.real import mean_of, uses_batch_statistics


def moments(op: Nodes, x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, what is left without it, and the biased variance."""
    mean = op("ReduceMean", x, axes=axes)
    centred = x - mean
    return mean, centred, op("ReduceMean", centred * centred, axes=axes)


@exports("BatchNorm")
def _batch_norm(op: Nodes, layer: Layer, x: Tensor) -> list[Tensor]:
    """A fork's layer has become one of these, with a scale, a shift and perhaps more tops."""
    eps, axes = layer.param.batch_norm_param.eps, len(x.shape)
    means, variances, weight, *affine = layer.blobs
    if uses_batch_statistics(layer.param):
        mean, centred, variance = moments(op, x, [axis for axis in range(axes) if axis != 1])
        y = centred / op("Sqrt", variance + eps)
        if affine:
            scale, shift = (blob.reshape(-1, *[1] * (axes - 2)) for blob in affine)
            y = y * scale + shift
        extras = zip((mean, variance), layer.top_shapes[1:], strict=False)
        return [y, *(op.reshape(values, shape) for values, shape in extras)]
    scale, shift = affine or (np.ones_like(means), np.zeros_like(means))
    statistics = mean_of(means, weight), mean_of(variances, weight)
    items = x if axes > 1 else op.reshape(x, [-1, 1])
    y = op("BatchNormalization", items, scale, shift, *statistics, epsilon=eps)
    return [y if axes > 1 else op.reshape(y, x.shape)]


@exports("LRN")
def _local_response(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own = layer.param.lrn_param
    size, across = own.local_size, own.norm_region == own.ACROSS_CHANNELS
    if across and own.alpha > 0 and own.beta > 0:  # ONNX Runtime takes no others
        return op("LRN", x, size=size, alpha=own.alpha, beta=own.beta, bias=own.k)
    kernel = [size, 1, 1] if across else [size, size]
    squares = op.unsqueeze(x * x, 1) if across else x * x
    pads = [k // 2 for k in kernel] * 2
    means = op("AveragePool", squares, kernel_shape=kernel, pads=pads, count_include_pad=1)
    means = op("Squeeze", means, [1]) if across else means
    return x * op("Pow", means * own.alpha + (own.k if across else 1.0), -own.beta)


@exports("MVN")
def _mean_and_variance(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own, axes = layer.param.mvn_param, len(layer.top_shapes[0])
    images = op.unsqueeze(x, *range(len(x.shape), axes))
    _, centred, variance = moments(op, images, range(1 if own.across_channels else 2, axes))
    return centred / (op("Sqrt", variance) + own.eps) if own.normalize_variance else centred


@exports("Normalize")
def _normalize(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own, axes = layer.param.norm_param, len(x.shape)
    squares = op("ReduceSum", x * x, list(range(1, axes if own.across_spatial else 2)))
    y = x / op("Sqrt", squares + own.eps)
    return y * layer.blobs[0].reshape(-1, *[1] * (axes - 2)) if layer.blobs else y


@exports("LayerNorm")
def _layer_norm(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own = layer.param.layer_norm_param
    if layer.blobs:
        return op("LayerNormalization", x, *layer.blobs, axis=own.axis, epsilon=own.eps)
    _, centred, variance = moments(op, x, range(own.axis % len(x.shape), len(x.shape)))
    return centred / op("Sqrt", variance + own.eps)


@exports("GroupNorm")
def _group_norm(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own = layer.param.group_norm_param
    _, centred, variance = moments(op, op("Reshape", x, [0, own.group, -1]), [2])
    y = op.reshape(centred / op("Sqrt", variance + own.eps), x.shape)
    affine = [blob.reshape(-1, *[1] * (len(x.shape) - 2)) for blob in layer.blobs]
    return y * affine[0] + affine[1] if affine else y
