"""The quaternion layers that no layer of Caffe's can stand in for."""

import math

from caffe.export.deployed import Layer
from caffe.export.onnx.layers.normalisation import moments
from caffe.export.onnx.layers.pooling import Windows
from caffe.export.onnx.nodes import Nodes, Tensor
from caffe.export.onnx.registry import exports
from caffe.export.real import symmetric


def _quaternions(op: Nodes, x: Tensor) -> Tensor:
    """(items, quaternions, 4, pixels)"""
    return op.reshape(x, [x.shape[0], x.shape[1] // 4, 4, math.prod(x.shape[2:])])


def _one_each(op: Nodes, values: Tensor, x: Tensor) -> Tensor:
    """Gives a value for each quaternion of x the shape of a blob."""
    return op.reshape(values, [x.shape[0], x.shape[1] // 4, *x.shape[2:]])


@exports("QuaternionNorm")
def _norm(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    return _one_each(op, op("ReduceL2", _quaternions(op, x), axes=[2]), x)


@exports("QuaternionNormalize")
def _unit(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    axis = layer.param.quaternion_normalize_param.axis % len(x.shape)
    q = op("Reshape", x, op.vector([-1, 4, math.prod(x.shape[axis + 1 :])]))
    return op.reshape(q / op("Max", op("ReduceL2", q, axes=[1]), 1e-15), x.shape)


@exports("FQReLU")
def _fqrelu(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    q = _quaternions(op, x)
    return op.reshape(q * op.floats(op.slice(q, 2, 0, 1) >= 0.0), x.shape)


@exports("ModReLU")
def _mod_relu(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    q = _quaternions(op, x)
    norms = op("ReduceL2", q, axes=[2])
    kept = op("Relu", norms + layer.blobs[0].reshape(-1, 1, 1))
    return op.reshape(q * (kept / op("Max", norms, 1e-15)), x.shape)


@exports("QuaternionPooling")
def _largest(op: Nodes, layer: Layer, x: Tensor) -> list[Tensor]:
    q, windows = _quaternions(op, x), Windows(op, layer, x)
    winners = windows.winners(_one_each(op, op("ReduceSumSquare", q, axes=[2]), x))
    pixels = op("Tile", op("Reshape", winners, [0, 0, 1, -1]), [1, 1, 4, 1])
    axes = range(2, len(x.shape))
    is_open = layer.open_top_axes[0].intersection(axes) or windows.may_be_empty
    image = [op.size(winners, axis) for axis in axes] if is_open else layer.top_shapes[0][2:]
    y, mask = (
        op.reshape(values, [*x.shape[:2], *image])
        for values in (op("GatherElements", q, pixels, axis=3), op.floats(pixels))
    )
    return [windows.with_empty_windows(y, 0.0), windows.with_empty_windows(mask, -1.0)]


def _whitened(op: Nodes, centred: Tensor, eps: float) -> Tensor:
    """Factors the covariance by Cholesky's method, and solves with each row as it comes."""
    parts = op.several(4, "Split", centred, axis=2)
    factor: dict[tuple[int, int], Tensor] = {}
    solved: list[Tensor] = []
    for i, rest in enumerate(parts):
        for j in range(i + 1):
            entry = op("ReduceMean", parts[i] * parts[j], axes=[0, 3])
            entry -= sum(factor[i, k] * factor[j, k] for k in range(j))
            factor[i, j] = entry / factor[j, j] if j < i else op("Sqrt", op("Relu", entry) + eps)
        solved.append((rest - sum(factor[i, j] * solved[j] for j in range(i))) / factor[i, i])
    return op("Concat", *solved, axis=2)


@exports("QuaternionBatchNorm")
def _norm_by_the_batch(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    """With stored statistics, the layer has become a convolution."""
    eps, (scale, shift) = layer.param.quaternion_batch_norm_param.eps, layer.blobs[:2]
    _, centred, variances = moments(op, _quaternions(op, x), [0, 3])
    if scale.ndim == 1:
        deviations = op("Sqrt", op("ReduceSum", variances, [2]) + eps)
        y = centred / deviations * scale.reshape(-1, 1, 1)
    else:
        y = op("MatMul", symmetric(scale), _whitened(op, centred, eps))
    return op.reshape(y + shift.reshape(-1, 4, 1), x.shape)
