"""Layers that only move values."""

import math
from itertools import pairwise

from caffe.export.deployed import Layer
from caffe.export.onnx.nodes import Nodes, Size, Tensor
from caffe.export.onnx.registry import exports
from caffe.proto import Message


@exports("Split", "Silence")
def _split(op: Nodes, layer: Layer, x: Tensor, *_: Tensor) -> list[Tensor]:
    return [x] * len(layer.param.top)


def _reshape_to_top(op: Nodes, layer: Layer, x: Tensor, sizes: list[Size]) -> Tensor:
    """`sizes` count only on the top's open axes."""
    top, open_axes = layer.top_shapes[0], layer.open_top_axes[0]
    return op.reshape(x, [size if a in open_axes else top[a] for a, size in enumerate(sizes)])


@exports("Flatten")
def _flatten(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own, axes = layer.param.flatten_param, len(x.shape)
    first, end = own.axis % axes, own.end_axis % axes + 1
    if (first, end) == (1, axes):
        return op("Flatten", x)
    return _reshape_to_top(op, layer, x, [*x.shape[:first], -1, *x.shape[end:]])


@exports("Reshape")
def _reshape(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own, axes = layer.param.reshape_param, len(x.shape)
    first = own.axis if own.axis >= 0 else axes + own.axis + 1
    end = axes if own.num_axes == -1 else first + own.num_axes
    wanted = [size or x.shape[axis] for axis, size in enumerate(own.shape.dim, start=first)]
    return _reshape_to_top(op, layer, x, [*x.shape[:first], *wanted, *x.shape[end:]])


def _axis(own: Message, old_field: str, x: Tensor) -> int:
    return int(getattr(own, old_field if own.HasField(old_field) else "axis")) % len(x.shape)


@exports("Concat")
def _concat(op: Nodes, layer: Layer, *pieces: Tensor) -> Tensor:
    return op("Concat", *pieces, axis=_axis(layer.param.concat_param, "concat_dim", pieces[0]))


@exports("Slice")
def _slice(op: Nodes, layer: Layer, x: Tensor) -> list[Tensor]:
    own, count = layer.param.slice_param, len(layer.param.top)
    axis = _axis(own, "slice_dim", x)
    if not own.slice_point:
        return op.several(count, "Split", x, axis=axis)
    lengths = [end - start for start, end in pairwise([0, *own.slice_point, x.shape[axis]])]
    return op.several(count, "Split", x, op.vector(lengths), axis=axis)


@exports("Crop")
def _crop(op: Nodes, layer: Layer, x: Tensor, like: Tensor) -> Tensor:
    own = layer.param.crop_param
    axes = list(range(own.axis % len(x.shape), len(x.shape)))
    starts = list(own.offset) if len(own.offset) > 1 else list(own.offset or [0]) * len(axes)
    ends = [like.shape[axis] + start for axis, start in zip(axes, starts, strict=True)]
    y = op("Slice", x, starts, op.vector(ends), axes)
    if not layer.open_top_axes[0].intersection(axes):
        return y
    # Where the crop does not fit, this fails as the net does, while Slice would give less.
    return op("Reshape", y, op.vector([0] * axes[0] + like.shape[axes[0] :]))


@exports("Tile")
def _tile(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    repeats = [1] * len(x.shape)
    repeats[layer.param.tile_param.axis] = layer.param.tile_param.tiles
    return op("Tile", x, repeats)


@exports("BatchReindex")
def _reindex(op: Nodes, layer: Layer, x: Tensor, indices: Tensor) -> Tensor:
    return op("Gather", x, op.integers(indices))


@exports("Filter", counted_axis=0)
def _filter(op: Nodes, layer: Layer, *bottoms: Tensor) -> list[Tensor]:
    chosen = op.nonzero(bottoms[-1])
    return [op("Gather", x, chosen) for x in bottoms[:-1]]


@exports("Permute")
def _permute(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    order = list(layer.param.permute_param.order)
    return op("Transpose", x, perm=order + [a for a in range(len(x.shape)) if a not in order])


@exports("ShuffleChannel")
def _shuffle(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    groups, (items, channels, *image) = layer.param.shuffle_channel_param.group, x.shape
    grouped = op.reshape(x, [items, groups, channels // groups, math.prod(image)])
    return op.reshape(op("Transpose", grouped, perm=[0, 2, 1, 3]), x.shape)


@exports("Reorg")
def _reorg(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own, (items, channels, height, width) = layer.param.reorg_param, x.shape
    s = own.stride
    few = channels // (s * s)
    if own.reverse:
        blocks, order = [s, s, few, height, width], [0, 3, 4, 1, 5, 2]
        item = [few, height * s, width * s]
    else:
        blocks, order = [few, height, s, width, s], [0, 3, 5, 1, 2, 4]
        item = [channels * s * s, height // s, width // s]
    return op.reshape(op("Transpose", op.reshape(x, [items, *blocks]), perm=order), [items, *item])
