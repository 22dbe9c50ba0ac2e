"""The layers that no layer of Caffe's can stand in for, as ONNX nodes."""

import math

import numpy as np

from caffe.export.deployed import Array, Layer
from caffe.export.onnx_nodes import Nodes
from caffe.export.real import mean_of


def _quaternions(op: Nodes, layer: Layer) -> str:
    """(items, quaternions, 4, pixels)"""
    shape = layer.bottom_shapes[0]
    return op.reshape(layer.param.bottom[0], (shape[1] // 4, 4, math.prod(shape[2:])))


def _norms(op: Nodes, quaternions: str) -> str:
    return op("ReduceL2", quaternions, axes=[2])


def norm(op: Nodes, layer: Layer) -> str:
    return op.reshape(_norms(op, _quaternions(op, layer)), layer.top_shapes[0][1:])


def fqrelu(op: Nodes, layer: Layer) -> str:
    q = _quaternions(op, layer)
    gate = op("Cast", op("GreaterOrEqual", op("Slice", q, [0], [1], [2]), 0.0), to=1)
    return op.reshape(op("Mul", q, gate), layer.top_shapes[0][1:])


def mod_relu(op: Nodes, layer: Layer) -> str:
    q = _quaternions(op, layer)
    norms = _norms(op, q)
    kept = op("Relu", op("Add", norms, layer.blobs[0].reshape(-1, 1, 1)))
    return op.reshape(
        op("Mul", q, op("Div", kept, op("Max", norms, 1e-15))), layer.top_shapes[0][1:]
    )


def largest(op: Nodes, layer: Layer, window: dict[str, list[int]]) -> str:
    (_, channels, height, width), top = layer.bottom_shapes[0], layer.top_shapes[0]
    q = _quaternions(op, layer)
    squares = op.reshape(op("ReduceSumSquare", q, axes=[2]), (channels // 4, height, width))
    winners = op("Mod", op.several(2, "MaxPool", squares, **window)[1], height * width)
    pixels = op("Tile", op.reshape(winners, (channels // 4, 1, top[2] * top[3])), [1, 1, 4, 1])
    return op.reshape(op("GatherElements", q, pixels, axis=3), top[1:])


def _batch_norm(layer: Layer, index: int) -> tuple[Array, Array]:
    """As a factor and an offset."""
    scale, shift = layer.blobs[2 + 2 * index : 4 + 2 * index]
    means, variances, weight = layer.blobs[8 + 3 * index : 11 + 3 * index]
    factor = scale / np.sqrt(mean_of(variances, weight) + layer.param.axial_attention_param.eps)
    return factor, shift - factor * mean_of(means, weight)


def attention(op: Nodes, layer: Layer) -> str:
    own, (_, channels, height, width) = layer.param.axial_attention_param, layer.top_shapes[0]
    if len(layer.top_shapes) > 1:
        layer.refuse("ONNX", "the top with the attention weights")
    heads, size = own.heads, channels // own.heads
    length, query, key = (height, "ix", "jx") if own.axis == own.HEIGHT else (width, "xi", "xj")
    factor, offset = _batch_norm(layer, 0)
    projected = op(
        "Conv", layer.param.bottom[0], (layer.blobs[0] * factor[:, None])[..., None, None], offset
    )
    parts = [size // 2, size // 2, size]
    q, k, v = op.several(
        3, "Split", op.reshape(projected, (heads, 2 * size, height, width)), parts, axis=2
    )
    offsets = np.subtract.outer(range(length), range(length)) + layer.blobs[1].shape[1] // 2
    rq, rk, rv = np.split(layer.blobs[1][:, offsets], [size // 2, size])

    def product(equation: str, a: str, b: str | Array) -> str:
        return op("Einsum", a, b, equation=equation)

    factors = _batch_norm(layer, 1)[0].reshape(3, heads, 1, 1, 1)
    logits = op(
        "Sum",
        product(f"ngc{query},ngc{key}->ngxij", op("Mul", q, factors[0]), k),
        product(f"ngc{query},cij->ngxij", op("Mul", q, factors[1]), rq),
        product(f"ngc{key},cji->ngxij", op("Mul", k, factors[2]), rk),
    )
    weights = op("Softmax", logits, axis=4)
    factor, offset = (values.reshape(heads, size, 1, 1, 2) for values in _batch_norm(layer, 2))
    values = op("Mul", product(f"ngxij,ngc{key}->ngc{query}", weights, v), factor[..., 0])
    positions = op("Mul", product(f"ngxij,cij->ngc{query}", weights, rv), factor[..., 1])
    y = op("Add", op("Add", values, positions), offset.sum(-1))
    if own.quaternion_output:
        y = op("Transpose", op.reshape(y, (4, channels // 4, height * width)), perm=[0, 2, 1, 3])
    return op.reshape(y, (channels, height, width))
