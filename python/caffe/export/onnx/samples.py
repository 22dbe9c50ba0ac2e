"""Random inputs that a net accepts: indices where it looks things up, and boxes in the image."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from caffe.engine.prediction import SEQUENCE_TYPES
from caffe.export.deployed import Array, Deployed, Layer, Shape, is_time_first

# From the layer that reads it, the shapes of that layer's first bottom and top, and its own shape.
Draw = Callable[[Generator, Layer, Shape, Shape, Shape], Array]

_MOVING_TYPES = {"Concat", "Flatten", "Permute", "Reshape", "Slice", "Split", "Tile"}


def _flags(random: Generator, layer: Layer, bottom: Shape, top: Shape, shape: Shape) -> Array:
    flags = random.random(shape) < 0.7
    flags.flat[0] = True
    return np.asarray(flags)


def _words(random: Generator, layer: Layer, bottom: Shape, top: Shape, shape: Shape) -> Array:
    return random.integers(layer.param.embed_param.input_dim, size=shape)


def _items(random: Generator, layer: Layer, bottom: Shape, top: Shape, shape: Shape) -> Array:
    return random.integers(bottom[0], size=shape)


def _pixels(random: Generator, layer: Layer, bottom: Shape, top: Shape, shape: Shape) -> Array:
    return random.integers(top[2] * top[3], size=shape)


def _regions(random: Generator, layer: Layer, bottom: Shape, top: Shape, shape: Shape) -> Array:
    param = layer.param
    own = param.roi_pooling_param if param.type == "ROIPooling" else param.psroi_pooling_param
    count = int(np.prod(shape)) // 5
    corners = np.sort(random.random((count, 2, 2)), 1) * bottom[:1:-1] / (own.spatial_scale or 1)
    images = random.integers(bottom[0], size=(count, 1))
    return np.resize(np.hstack([images, corners.reshape(count, 4)]), shape)


def _image_size(random: Generator, layer: Layer, bottom: Shape, top: Shape, shape: Shape) -> Array:
    stride = layer.param.proposal_param.feat_stride
    return np.resize([bottom[2] * stride, bottom[3] * stride, 1], shape)


def _beside_steps(
    random: Generator, layer: Layer, bottom: Shape, top: Shape, shape: Shape
) -> Array:
    """Lengths, a mask, or else a state or a memory."""
    if np.prod(shape[1:]) == 1 and len(shape) < 3:
        return random.integers(1, bottom[not is_time_first(layer)] + 1, size=shape)
    if layer.param.type == "MultiHeadAttention" and len(shape) != 3:
        return _flags(random, layer, bottom, top, shape)
    return random.standard_normal(shape)


# For a type: which bottom is special, and how to draw it.
_DRAWS: dict[str, tuple[slice, Draw]] = {
    "BatchReindex": (slice(1, 2), _items),
    "Embed": (slice(0, 1), _words),
    "Filter": (slice(-1, None), _flags),
    "LSTM": (slice(1, 2), _flags),
    "LSTMUnit": (slice(2, 3), _flags),
    "Proposal": (slice(2, 3), _image_size),
    "PSROIPooling": (slice(1, 2), _regions),
    "RNN": (slice(1, 2), _flags),
    "ROIPooling": (slice(1, 2), _regions),
    "Upsample": (slice(1, 2), _pixels),
    **dict.fromkeys(SEQUENCE_TYPES, (slice(1, None), _beside_steps)),
}


def random_inputs(net: Deployed, random: Generator) -> dict[str, Array]:
    """At the net's current shapes."""
    readers: dict[str, Layer] = {}
    for layer in reversed(net.layers):
        param = layer.param
        if param.type in _DRAWS:
            readers |= dict.fromkeys(param.bottom[_DRAWS[param.type][0]], layer)
        elif param.type in _MOVING_TYPES:
            for top in filter(readers.__contains__, param.top):
                readers |= dict.fromkeys(param.bottom, readers[top])
    arrays = {}
    for name in net.inputs:
        shape = net.blobs[name].shape
        if reader := readers.get(name):
            bottom, top = net.blobs[reader.param.bottom[0]], net.blobs[reader.param.top[0]]
            if reader.param.type == "MultiHeadAttention":  # lengths are those of any memory
                bottom = [x for b in reader.param.bottom if len((x := net.blobs[b]).shape) == 3][-1]
            values = _DRAWS[reader.param.type][1](random, reader, bottom.shape, top.shape, shape)
        else:
            values = random.standard_normal(shape)
        arrays[name] = np.asarray(values, np.float32)
    return arrays
