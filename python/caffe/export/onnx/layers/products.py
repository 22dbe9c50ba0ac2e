"""Convolutions, fully connected layers and lookups."""

import math

import numpy as np

from caffe.export.deployed import Array, Layer
from caffe.export.onnx.nodes import Nodes, Size, Tensor
from caffe.export.onnx.registry import exports
from caffe.export.windows import sizes


def _slide(
    op: Nodes, layer: Layer, x: Tensor, kernel: list[int], *blobs: Tensor, group: int
) -> Tensor:
    own, axes = layer.param.convolution_param, len(kernel)
    extra = {"output_padding": sizes(own, "output_padding", axes, 0)} if own.output_padding else {}
    return op(
        "ConvTranspose" if layer.param.type == "Deconvolution" else "Conv",
        x,
        *blobs,
        kernel_shape=kernel,
        group=group,
        strides=sizes(own, "stride", axes, 1),
        pads=sizes(own, "pad", axes, 0) * 2,
        dilations=sizes(own, "dilation", axes, 1),
        **extra,
    )


def _spatial_sizes(op: Nodes, y: Tensor, axes: int) -> list[Size]:
    return [op.size(y, 2 + axis) for axis in range(axes)]


def _without_pixels(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    """A convolution of the last axis is a matrix, with a block for each group."""
    weights, *bias = layer.blobs
    groups = layer.param.convolution_param.group
    blocks: Array = weights.reshape(groups, -1, weights.shape[1])
    blocks = blocks if layer.param.type == "Deconvolution" else blocks.swapaxes(1, 2)
    matrix = np.einsum("gio,gh->giho", blocks, np.eye(groups))
    y = op("MatMul", x, matrix.reshape(groups * blocks.shape[1], -1))
    return y + bias[0] if bias else y


@exports("Convolution", "Deconvolution")
def _convolution(op: Nodes, layer: Layer, *bottoms: Tensor) -> list[Tensor]:
    own, kernel = layer.param.convolution_param, list(layer.blobs[0].shape[2:])
    if not kernel:
        return [_without_pixels(op, layer, x) for x in bottoms]
    blobs, tops = list(map(op.tensor, layer.blobs)), []
    for x in bottoms:
        axis = own.axis % len(x.shape)
        items = x if axis == 1 else op.reshape(x, [-1, *x.shape[axis:]])
        y = _slide(op, layer, items, kernel, *blobs, group=own.group)
        if axis != 1:
            item = [layer.top_shapes[0][axis], *_spatial_sizes(op, y, len(kernel))]
            y = op.reshape(y, [*x.shape[:axis], *item])
        tops.append(y)
    return tops


@exports("Im2col")
def _im2col(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    """A convolution of each plane, with a filter for each tap."""
    own = layer.param.convolution_param
    axis = own.axis % len(x.shape)
    if not (image := x.shape[axis + 1 :]):
        return x
    kernel = sizes(own, "kernel_size", len(image), 0)
    taps = math.prod(kernel)
    filters = op.tensor(np.eye(taps).reshape(taps, 1, *kernel))
    y = _slide(op, layer, op.reshape(x, [-1, 1, *image]), kernel, filters, group=1)
    return op.reshape(
        y, [*x.shape[:axis], x.shape[axis] * taps, *_spatial_sizes(op, y, len(image))]
    )


@exports("InnerProduct")
def _inner_product(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own, top = layer.param.inner_product_param, layer.top_shapes[0]
    axis = len(top) - 1
    rows = x if axis == 1 and len(x.shape) == 2 else op("Flatten", x, axis=axis)
    y = op("Gemm", rows, *layer.blobs, transB=int(not own.transpose))
    return y if axis == 1 else op.reshape(y, [*x.shape[:axis], top[-1]])


@exports("Embed")
def _embed(op: Nodes, layer: Layer, indices: Tensor) -> Tensor:
    table, *bias = layer.blobs
    return op("Gather", table + bias[0] if bias else table, op.integers(indices))


@exports("MatMul")
def _mat_mul(op: Nodes, layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    own, last = layer.param.mat_mul_param, len(a.shape) - 1
    order = [*range(last - 1), last, last - 1]
    factors = ((a, own.transpose_a), (b, own.transpose_b))
    return op("MatMul", *(op("Transpose", x, perm=order) if turns else x for x, turns in factors))
