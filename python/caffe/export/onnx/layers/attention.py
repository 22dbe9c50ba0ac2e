"""AxialAttention."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe.export.deployed import Array, Layer
from caffe.export.onnx.layers.normalisation import moments
from caffe.export.onnx.nodes import Nodes, Operand, Tensor
from caffe.export.onnx.registry import exports
from caffe.export.real import mean_of, uses_batch_statistics

_PROJECTION, _LOGITS, _OUTPUT = range(3)


def _batch_norm(op: Nodes, layer: Layer, which: int, channels: Array, x: Tensor) -> tuple[Any, Any]:
    """A factor and an offset for x, as arrays where the statistics are stored.

    `channels` picks the norm's channels, and has the shape of x without its first axis, with ones
    where the statistics are shared.
    """
    eps = layer.param.axial_attention_param.eps
    scale, shift = (blob[channels] for blob in layer.blobs[2 + 2 * which : 4 + 2 * which])
    if uses_batch_statistics(layer.param):
        shared = [0, *(axis for axis, size in enumerate(channels.shape, start=1) if size == 1)]
        mean, _, variance = moments(op, x, shared)
        factor = scale / op("Sqrt", variance + eps)
        return factor, shift - factor * mean
    means, variances, weight = layer.blobs[8 + 3 * which : 11 + 3 * which]
    factor = scale / np.sqrt(mean_of(variances, weight)[channels] + eps)
    return factor, shift - factor * mean_of(means, weight)[channels]


def _indices(*shape: int) -> Array:
    return np.arange(np.prod(shape)).reshape(shape)


def _project(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    filters = layer.blobs[0][..., None, None]
    plain = op("Conv", x, filters)
    factor, offset = _batch_norm(op, layer, _PROJECTION, _indices(len(filters), 1, 1), plain)
    if isinstance(factor, Tensor):
        return op("Add", plain * factor, offset)
    return op("Conv", x, filters * factor[..., None], offset.ravel())


def _weights(op: Nodes, layer: Layer, terms: Sequence[tuple[str, Tensor, Operand]]) -> Tensor:
    """Each norm's factor goes to the smaller operand, and the softmax ignores its offset."""
    logits, heads = [], layer.param.axial_attention_param.heads
    for channels, (equation, a, b) in zip(_indices(3, heads, 1, 1, 1), terms, strict=True):
        factor, _ = _batch_norm(op, layer, _LOGITS, channels, op("Einsum", a, b, equation=equation))
        logits.append(op("Einsum", a * factor, b, equation=equation))
    return op("Softmax", op("Sum", *logits), axis=4)


@exports("AxialAttention")
def _attention(op: Nodes, layer: Layer, x: Tensor) -> list[Tensor]:
    own, (items, _, *image) = layer.param.axial_attention_param, x.shape
    channels, heads, is_vertical = layer.top_shapes[0][1], own.heads, own.axis == own.HEIGHT
    size, length = channels // heads, layer.top_shapes[0][2 if is_vertical else 3]
    query, key = ("ix", "jx") if is_vertical else ("xi", "xj")
    projected = op.reshape(_project(op, layer, x), [items, heads, 2 * size, *image])
    q, k, v = op.several(3, "Split", projected, [size // 2, size // 2, size], axis=2)
    offsets = np.subtract.outer(range(length), range(length)) + layer.blobs[1].shape[1] // 2
    rq, rk, rv = np.split(layer.blobs[1][:, offsets], [size // 2, size])
    terms: list[tuple[str, Tensor, Operand]] = [
        (f"ngc{query},ngc{key}->ngxij", q, k),
        (f"ngc{query},cij->ngxij", q, rq),
        (f"ngc{key},cji->ngxij", k, rk),
    ]
    weights = _weights(op, layer, terms)
    values = op("Einsum", weights, v, equation=f"ngxij,ngc{key}->ngc{query}")
    positions = op("Einsum", weights, rv, equation=f"ngxij,cij->ngc{query}")
    even = 2 * _indices(heads, size, 1, 1)
    value_factor, value_offset = _batch_norm(op, layer, _OUTPUT, even, values)
    position_factor, position_offset = _batch_norm(op, layer, _OUTPUT, even + 1, positions)
    y = values * value_factor + positions * position_factor + (value_offset + position_offset)
    if own.quaternion_output:
        quarters = op.reshape(y, [items, 4, channels // 4, image[0] * image[1]])
        y = op("Transpose", quarters, perm=[0, 2, 1, 3])
    maps = op("Transpose", weights, perm=[0, 1, 4, 3, 2] if is_vertical else [0, 1, 4, 2, 3])
    return [
        op.reshape(y, [items, channels, *image]),
        op.reshape(maps, [items, heads * length, *image]),
    ]
