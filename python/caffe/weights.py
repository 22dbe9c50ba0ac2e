"""Copies between a net's parameters and a caffemodel."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from caffe._core import Blob, Error
from caffe.errors import at_place
from caffe.files import StrPath
from caffe.io import blobproto_to_array, has_old_shape
from caffe.logs import log
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import read_binary

Assignments = list[tuple[Blob, NDArray[np.float32]]]


def match_blobs(stored: Sequence[Message], blobs: Sequence[Blob]) -> Assignments:
    """Pair each blob with its stored values, or refuse if any does not fit."""
    if len(stored) != len(blobs):
        raise Error(f"the file has {len(stored)} blobs where the net has {len(blobs)}")
    pairs = []
    for index, (source, blob) in enumerate(zip(stored, blobs, strict=True)):
        values = blobproto_to_array(source)
        padding = (1,) * (4 - len(blob.shape)) if has_old_shape(source) else ()
        if values.shape != padding + blob.shape:
            raise Error(f"blob {index} is {values.shape} in the file but {blob.shape} in the net")
        pairs.append((blob, values.reshape(blob.shape)))
    return pairs


def assign(assignments: Assignments) -> None:
    for blob, values in assignments:
        blob.data[...] = values


def match_layers(layers: Sequence[Message], params: Mapping[str, Sequence[Blob]]) -> Assignments:
    pairs = []
    for layer in layers:
        if layer.name in params:
            with at_place(f'layer "{layer.name}"'):
                pairs += match_blobs(layer.blobs, params[layer.name])
    return pairs


def load_weights(path: StrPath, params: Mapping[str, Sequence[Blob]]) -> None:
    """Load by layer name. Nothing changes unless everything that matches fits."""
    layers = [layer for layer in read_binary(path, caffe_pb2.NetParameter()).layer if layer.blobs]
    stored = [layer.name for layer in layers]
    with at_place(path):
        pairs = match_layers(layers, params)
        if params and not pairs:
            raise Error(
                f"no layer matches the net. The file has weights for {', '.join(stored) or 'none'}"
                f", and the net needs them for {', '.join(params)}"
            )
    assign(pairs)
    if unused := [name for name in stored if name not in params]:
        log.warning("%s has weights that no layer takes: %s", path, ", ".join(unused))
    if unfilled := sorted(params.keys() - stored):
        log.warning("%s has no weights for: %s", path, ", ".join(unfilled))
