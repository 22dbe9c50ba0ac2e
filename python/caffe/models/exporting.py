"""A model's net with its mean and scale as layers, so that an export takes records as they are."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from caffe.engine import prediction
from caffe.models.preprocessing import Preprocessing
from caffe.proto import Message, caffe_pb2
from caffe.proto.arrays import array_to_blobproto

if TYPE_CHECKING:
    from caffe.models.model import Model


def _layers_of(own: Preprocessing) -> Iterator[Message]:
    bottom = name = own.stated.input
    steps = ("Bias", "centred", -own.mean, 0), ("Scale", "scaled", own.scale, 1)
    for kind, word, values, idle in steps:
        if (values == idle).all():
            continue
        axes = 0 if not own.shape else 1 if values.size == len(values) else -1
        values = np.broadcast_to(values.ravel(), own.shape[:1] or 1) if axes >= 0 else values
        layer = caffe_pb2.LayerParameter(
            name=(top := f"{name}_{word}"), type=kind, bottom=[bottom], top=[top]
        )
        settings = getattr(layer, f"{kind.lower()}_param")
        settings.axis, settings.num_axes = min(len(own.shape), 1), axes
        layer.blobs.append(array_to_blobproto(values if axes else values[0]))
        yield layer
        bottom = top


def with_preprocessing(model: "Model") -> Message:
    inputs = {own.stated.input: own for own in model.inputs}
    param, renamed = caffe_pb2.NetParameter(name=model.net.name), dict[str, str]()
    for layer in prediction.predicting(model.trained.net.layer)[0]:
        for names in (layer.bottom, layer.top):
            names[:] = [renamed.get(name, name) for name in names]
        for shape in layer.input_param.shape if model.takes_any_batch else ():
            shape.dim[0] = 1
        param.layer.append(layer)
        for top in layer.top if layer.type == "Input" else ():
            param.layer.extend(added := list(_layers_of(inputs[top])))
            renamed[top] = added[-1].top[0] if added else top
    return param


def about(model: "Model") -> dict[str, str]:
    """What a user of the export has to know."""
    found = {own.stated.input: own.describe() for own in model.inputs}
    return found | ({"classes": json.dumps(model.classes)} if model.classes else {})
