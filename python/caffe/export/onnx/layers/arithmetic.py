"""Layers that combine blobs, or the values along an axis."""

from functools import partial, reduce

import numpy as np

from caffe.export.deployed import Layer
from caffe.export.onnx.nodes import END, Nodes, Tensor
from caffe.export.onnx.registry import exports


@exports("Eltwise")
def _eltwise(op: Nodes, layer: Layer, *terms: Tensor) -> Tensor:
    own = layer.param.eltwise_param
    if own.coeff and own.operation == own.SUM:
        terms = tuple(x * weight for x, weight in zip(terms, own.coeff, strict=True))
    operator = {own.SUM: "Add", own.PROD: "Mul", own.MAX: "Max"}[own.operation]
    return reduce(partial(op, operator), terms)


def _rescaled_norm(op: Nodes, layer: Layer, x: Tensor) -> Tensor | None:
    """A BatchNorm and its Scale are one node, which runtimes fuse with its neighbours."""
    norm = x.source
    if not norm or norm.operator != "BatchNormalization":
        return None
    data, *constants = norm.inputs
    scale, shift, *statistics = (np.asarray(constant.value) for constant in constants)
    factor, *offset = layer.blobs
    rescaled = factor * scale, factor * shift + sum(offset)
    return op(norm.operator, data, *rescaled, *statistics, **norm.attributes)


@exports("Scale", "Bias")
def _broadcast(op: Nodes, layer: Layer, x: Tensor, *others: Tensor) -> Tensor:
    scales, axes = layer.param.type == "Scale", len(x.shape)
    spanned = len(others[0].shape) if others else layer.blobs[0].ndim
    own = layer.param.scale_param if scales else layer.param.bias_param
    first = own.axis % axes if spanned else axes
    if scales and not others and first == spanned == 1 and (y := _rescaled_norm(op, layer, x)):
        return y
    ones = range(spanned, axes - first)
    operands = [op.unsqueeze(other, *ones) for other in others]
    operands += [op.tensor(np.expand_dims(blob, tuple(ones))) for blob in layer.blobs]
    for operator, operand in zip(("Mul", "Add") if scales else ("Add",), operands, strict=False):
        x = op(operator, x, operand)
    return x


@exports("Axpy")
def _axpy(op: Nodes, layer: Layer, a: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return op.unsqueeze(a, *range(len(a.shape), len(x.shape))) * x + y


@exports("Reduction")
def _reduction(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own = layer.param.reduction_param
    axes = list(range(own.axis % len(x.shape), len(x.shape)))
    operators = {own.ASUM: "ReduceL1", own.SUMSQ: "ReduceSumSquare", own.MEAN: "ReduceMean"}
    if own.operation == own.SUM:
        y = op("ReduceSum", x, axes, keepdims=0)
    else:
        y = op(operators[own.operation], x, axes=axes, keepdims=0)
    return op("Mul", y, own.coeff) if own.coeff != 1 else y


def _largest(op: Nodes, x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """Indices and values. Of equal values Caffe puts the last first, and TopK the first."""
    if count == 1:
        places = op("ArgMax", x, axis=axis, select_last_index=1)
        return op.floats(places), op("ReduceMax", x, axes=[axis])
    backwards = op("Slice", x, [-1], [-END], [axis], [-1])
    values, places = op.several(2, "TopK", backwards, [count], axis=axis)
    return op.floats(op.size(x, axis) - 1 - places), values


@exports("ArgMax")
def _arg_max(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own = layer.param.argmax_param
    if own.HasField("axis"):
        indices, values = _largest(op, x, own.axis % len(x.shape), own.top_k)
        return values if own.out_max_val else indices
    indices, values = _largest(op, op("Flatten", x), 1, own.top_k)
    rows = op("Concat", indices, values, axis=1) if own.out_max_val else indices
    return op.reshape(rows, [-1, *layer.top_shapes[0][1:]])
