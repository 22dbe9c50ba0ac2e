"""caffe.load: opens qcaffe's trained weights alone, and anyone's with their prototxt."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffe._core import Error
from caffe.data import arrays, sources
from caffe.engine import prediction, trained
from caffe.engine.net import TEST, Net
from caffe.engine.net_source import NetSource, description_of
from caffe.models.model import Model
from caffe.proto import Message, caffe_pb2
from caffe.proto.arrays import array_to_blobproto
from caffe.proto.files import read_weights
from caffe.support.errors import at_place
from caffe.support.files import StrPath, read_utf8
from caffe.support.hdf5 import is_hdf5

_GIVE_SCORES = ("Convolution", "Flatten", "InnerProduct", "PHM", "Pooling", "QIP", "Reshape")


def _stored_in(path: StrPath) -> Message:
    if (model := trained.read(path)) is None:
        if not is_hdf5(path):
            read_weights(path)  # it says what a wrong file is
        raise Error(
            f"{path} holds only weights. Give its prototxt as the model, and its preprocessing"
        )
    for layer in model.net.layer:
        module = layer.python_param.module
        if layer.type == "Python" and module not in sys.modules:
            raise Error(
                f'{path} needs the Python layer module "{module}". Weights never run code by '
                "themselves: import it first, or give --python"
            )
        if layer.type in (*sources.TYPES, "HDF5Data", "HDF5Output"):
            raise Error(f'{path} is damaged: its layer "{layer.name}" would open files')
    return model


def _described_by(source: NetSource, weights: Sequence[StrPath]) -> tuple[Message, str]:
    description = description_of(source)
    state = description.state(TEST, None, None)
    layers = [placed.param for placed in description.included(state)]
    if description.param.require_trained_layers:
        trained.require_same_layers(weights[-1], description, state)
    if all(x.bottom or x.type in ("Input", "Parameter") for x in layers):
        model = caffe_pb2.TrainedModel(net={"name": description.param.name, "layer": layers})
        own = trained.read(weights[-1]) or caffe_pb2.TrainedModel()
        inputs = {top for layer in layers if layer.type == "Input" for top in layer.top}
        model.preprocessing.extend(step for step in own.preprocessing if step.input in inputs)
    else:
        model = trained.describe(Net.from_description(description, state, 0))
    return model, description.origin.file


def _first_input(model: Message) -> tuple[Message, tuple[int, ...]]:
    layers = prediction.predicting(model.net.layer)[0]
    if (layer := next((x for x in layers if x.type == "Input"), None)) is None:
        raise Error("the net has no Input that its predictions depend on")
    shape = tuple(layer.input_param.shape[0].dim[1:]) if layer.input_param.shape else ()
    for step in (step for step in model.preprocessing if step.input == layer.top[0]):
        return step, shape
    step = model.preprocessing.add(input=layer.top[0], colour="RGB", resized_as_caffe=True, white=0)
    step.record_shape.dim[:] = shape
    return step, shape


def _numbers(name: str, given: Any, shape: Sequence[int]) -> list[float]:
    with at_place(name):
        values = arrays.as_numbers(given).ravel()
        arrays.require_finite(values)
    if len(values) not in (1, *shape[:1]):
        raise Error(f"{name} has {len(values)} values, but the input's items are {shape}")
    return list(map(float, values))


def _set_mean(step: Message, mean: Any, shape: tuple[int, ...]) -> None:
    if isinstance(mean, str | os.PathLike):
        path = os.fspath(mean)
        mean = arrays.read_npy(path) if path.endswith(".npy") else sources.read_array(path)
    step.ClearField("mean")
    del step.transform.mean_value[:]
    values = np.squeeze(np.asarray(mean))
    if values.ndim < 2:
        step.transform.mean_value[:] = _numbers("mean", values, shape)
        return
    values = values[None] if values.ndim == 2 else values
    values = np.moveaxis(values, -1, 0) if arrays.has_channels_last((1, *values.shape)) else values
    if values.ndim != len(shape) or len(values) != shape[0]:
        raise Error(f"the mean is {values.shape}, but the input's items are {shape}")
    is_cropped = len(shape) == 3 and shape[1] == shape[2] < min(values.shape[1:])
    if values.shape != shape and not is_cropped:
        step.transform.mean_value[:] = values.reshape(len(values), -1).mean(1).tolist()
        return
    step.mean.CopyFrom(array_to_blobproto(values))
    step.record_shape.dim[:], step.transform.crop_size = values.shape, shape[1] * is_cropped


def _set_preprocessing(
    model: Message, mean: Any, scale: float | None, std: Any, bgr: bool | None, resize: int | None
) -> None:
    step, shape = _first_input(model)
    transform = step.transform
    if mean is not None:
        _set_mean(step, mean, shape)
    if scale is not None:
        transform.scale = _numbers("scale", scale, ())[0]
    if std is not None:
        transform.std_value[:] = _numbers("std", std, shape)
        if min(transform.std_value) <= 0:
            raise Error("std must be positive")
    if bgr is not None:
        step.colour = step.BGR if bgr else step.RGB
        for own in (x.to_quaternion_param for x in model.net.layer if x.type == "ToQuaternion"):
            if not own.HasField("channel_order"):
                own.channel_order = own.BGR if bgr else own.RGB
    if resize is not None:
        if len(shape) != 3 or shape[1] != shape[2] or resize < shape[1] or step.HasField("mean"):
            raise Error(f"resize needs square images no larger than it, and no mean image: {shape}")
        step.ClearField("record_shape")
        transform.resize_shorter_side, transform.crop_size = resize, shape[1]
    if any(setting is not None for setting in (mean, scale, std, bgr, resize)):
        step.white = step.white or 255


def _add_softmax(model: Message) -> None:
    layers, outputs = model.net.layer, prediction.outputs_of(model.net.layer)
    if len(outputs) == 1 and layers[-1].type in _GIVE_SCORES:
        judge = caffe_pb2.LayerParameter(type="SoftmaxWithLoss")
        layers.append(prediction.activation_for(judge, outputs[0]))


def load(
    weights: StrPath | Sequence[StrPath],
    model: NetSource | None = None,
    *,
    mean: ArrayLike | StrPath | None = None,
    scale: float | None = None,
    std: ArrayLike | None = None,
    bgr: bool | None = None,
    resize: int | None = None,
    classes: Sequence[str] | StrPath | None = None,
) -> Model:
    """Open a trained model. Weights that qcaffe trained need no other argument.

    Others need their prototxt as `model`, and for pictures their preprocessing: the net gets
    (pixel - mean) * scale / std, with pixels from 0 to 255, in RGB order unless `bgr`. `mean` is in
    that order too, and may be an image or its file. Pictures are stretched to the input's size, or
    with `resize` brought to that shorter side and cropped. `classes` are names, or a file with one
    on each line.
    """
    files = [weights] if isinstance(weights, str | os.PathLike) else list(weights)
    if not files:
        raise Error("no weights were given")
    if model is None:
        stated, origin = _stored_in(files[-1]), os.fspath(files[-1])
    else:
        stated, origin = _described_by(model, files)
    _set_preprocessing(stated, mean, scale, std, bgr, resize)
    if isinstance(classes, str | os.PathLike):
        classes = [line.strip() for line in read_utf8(classes).splitlines() if line.strip()]
    if classes is not None:
        _add_softmax(stated)
    for layer in stated.net.layer:  # drawing weights that are about to be replaced takes time
        for own in (layer.convolution_param, layer.inner_product_param):
            if own.weight_filler.type in ("gaussian", "msra", "uniform", "xavier"):
                own.ClearField("weight_filler")
    loaded = Model(stated, files, origin, exact=bool(prediction.predictions(stated.net.layer)))
    if classes is not None:
        loaded.classes = list(classes)
    return loaded
