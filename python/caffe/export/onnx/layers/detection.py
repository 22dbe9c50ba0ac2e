"""The layers that turn offsets and scores into a list of boxes, of a length that the data sets."""

import math

import numpy as np

from caffe.export.deployed import Array, Layer
from caffe.export.onnx.layers.priors import grid
from caffe.export.onnx.layers.suppression import adaptive_survivors, best_first, survivors
from caffe.export.onnx.nodes import END, Nodes, Size, Tensor
from caffe.export.onnx.registry import exports
from caffe.proto import Message, caffe_pb2


def _moved(op: Nodes, low: Tensor, size: Tensor, offsets: Tensor) -> Tensor:
    """The offsets shift each centre and scale each side, both relative to the box's size."""
    shift, growth = op.several(2, "Split", offsets, axis=-1)
    centre, half = shift * size + (low + size * 0.5), op("Exp", growth) * size * 0.5
    return op("Concat", centre - half, centre + half, axis=-1)


def _decoded(op: Nodes, own: Message, offsets: Tensor, priors: Tensor) -> Tensor:
    """(images, priors, locations, 4)"""
    table = op("Reshape", op.slice(priors, 0, 0, 1), op.vector([priors.shape[1], -1, 1, 4]))
    boxes, variances = op.slice(table, 0, 0, 1), op.slice(table, 0, 1, 2)
    offsets = op("Reshape", offsets, [0, -1, 1 if own.share_location else own.num_classes, 4])
    offsets = offsets if own.variance_encoded_in_target else offsets * variances
    low, high = op.several(2, "Split", boxes, axis=-1)
    if own.code_type == caffe_pb2.PriorBoxParameter.CENTER_SIZE:
        boxes = _moved(op, low, high - low, offsets)
    elif own.code_type == caffe_pb2.PriorBoxParameter.CORNER_SIZE:
        boxes += offsets * op("Tile", high - low, [1, 1, 1, 2])
    else:
        boxes += offsets
    return op("Clip", boxes, 0.0, 1.0) if own.clip else boxes


def _marked(op: Nodes, like: Tensor, places: Tensor) -> Tensor:
    """Zeros, with ones at these places along the last axis."""
    zeros, ones = op("Expand", 0.0, op("Shape", like)), op("Expand", 1.0, op("Shape", places))
    return op("ScatterElements", zeros, places, ones, axis=-1)


def _or_placeholders(op: Nodes, rows: Tensor, images: Size) -> Tensor:
    """Without any detection, each image gets a row of its index and six -1."""
    blank = op.unsqueeze(op.count_to(images), 1) * np.eye(1, 7) + (np.eye(1, 7) - 1)
    count = op.size(rows, 0)
    end = op("Where", count > 0, count, op.vector([images]))
    return op.slice(op("Concat", rows, blank, axis=0), 0, 0, end)


@exports("DetectionOutput", counted_axis=2)
def _detections(
    op: Nodes, layer: Layer, offsets: Tensor, scores: Tensor, priors: Tensor, *ignored: Tensor
) -> Tensor:
    own, images = layer.param.detection_output_param, offsets.shape[0]
    nms, count = own.nms_param, math.prod(priors.shape[2:]) // 4
    labels = [label for label in range(own.num_classes) if label != own.background_label_id]
    length = op.least(count, nms.top_k) if nms.HasField("top_k") and nms.top_k >= 0 else count
    if not labels or length == 0 or own.keep_top_k == 0:
        return op.unsqueeze(_or_placeholders(op, op.tensor(np.zeros((0, 7))), images), 0, 1)

    # A list of candidates for each image and label.
    by_class = op("Transpose", op("Reshape", scores, [0, -1, own.num_classes]), perm=[0, 2, 1])
    best, places = best_first(op, op("Gather", by_class, labels, axis=1), length)
    if not own.share_location:
        places = places * own.num_classes + np.reshape(labels, (-1, 1))
    every = op("Reshape", _decoded(op, own, offsets, priors), [0, -1, 4])
    boxes = op("GatherND", every, op.unsqueeze(places, 3), batch_dims=1)
    lists = op.reshape(boxes, [-1, length, 4])
    least = own.confidence_threshold if own.HasField("confidence_threshold") else -np.inf
    admitted = op("Flatten", best, axis=2) > least
    if nms.eta < 1:
        kept = adaptive_survivors(op, lists, admitted, nms.nms_threshold, nms.eta)
    else:
        kept = survivors(op, lists, admitted, nms.nms_threshold, length)

    # Marks keep the candidates' order, which is that of the rows.
    flat, by_image = op("Reshape", best, [-1]), op("Flatten", best)
    marks = op("Reshape", _marked(op, flat, kept), op("Shape", by_image))
    if own.keep_top_k > 0:
        left = op("Where", marks > 0.0, by_image, -np.inf)
        _, winners = best_first(op, left, op.least(length * len(labels), own.keep_top_k))
        marks *= _marked(op, marks, winners)
    chosen = op.nonzero(marks)
    owners = chosen // length
    columns = (
        op.floats(owners // len(labels)),
        op("Gather", np.array(labels, float), owners % len(labels)),
        op("Gather", flat, chosen),
    )
    corners = op("Gather", op("Reshape", boxes, [-1, 4]), chosen)
    rows = op("Concat", *(op.unsqueeze(column, 1) for column in columns), corners, axis=1)
    return op.unsqueeze(_or_placeholders(op, rows, images), 0, 1)


def _anchors(own: Message) -> Array:
    ratios, scales = np.array(own.ratio or [0.5, 1, 2]), np.array(own.scale or [8, 16, 32])
    widths = np.floor(own.base_size / np.sqrt(ratios) + 0.5)
    sides = np.stack([widths, np.floor(widths * ratios + 0.5)], 1)
    reach = ((sides[:, None] * scales[:, None]).reshape(-1, 2) - 1) / 2
    return np.asarray((own.base_size - 1) / 2 + np.hstack([-reach, reach]))


@exports("Proposal", counted_axis=0)
def _proposals(
    op: Nodes, layer: Layer, scores: Tensor, deltas: Tensor, image: Tensor
) -> list[Tensor]:
    own, (height, width) = layer.param.proposal_param, scores.shape[2:]
    shapes = _anchors(own)
    anchors = op("Reshape", grid(op, [height, width], shapes, float(own.feat_stride)), [-1, 4])
    deltas = op("Reshape", op("Transpose", deltas, perm=[0, 2, 3, 1]), [-1, 4])
    objects = op.slice(scores, 1, len(shapes))
    scores = op("Reshape", op("Transpose", objects, perm=[0, 2, 3, 1]), [-1])
    image = op("Reshape", image, [-1])

    low, high = op.several(2, "Split", anchors, axis=1)
    boxes = _moved(op, low, high - low + 1.0, deltas)
    boxes = op("Relu", op("Min", boxes, op("Gather", image, [1, 0, 1, 0]) - 1.0))
    low, high = op.several(2, "Split", boxes, axis=1)
    shortest = op("ReduceMin", high - low + 1.0, axes=[1], keepdims=0)
    is_large = shortest >= op("Gather", image, 2) * float(own.min_size)
    scores = op("Where", is_large, scores, -np.inf if own.drop_small else 0.0)

    count = height * width * len(shapes)
    best, places = best_first(op, scores, op.least(count, own.pre_nms_topn or END))
    boxes = op("Gather", boxes, places)
    whole_pixels = op.unsqueeze(boxes + np.array([0.0, 0.0, 1.0, 1.0]), 0)
    admitted = op.unsqueeze(best > -np.inf, 0)
    kept = survivors(op, whole_pixels, admitted, own.nms_thresh, own.post_nms_topn or count)
    regions, scores = op("Pad", op("Gather", boxes, kept), [0, 1, 0, 0]), op("Gather", best, kept)
    return [regions, op.unsqueeze(scores, 1) if own.drop_small else scores]
