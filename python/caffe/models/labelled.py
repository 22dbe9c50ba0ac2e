"""Data with targets, for scoring a model."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe._core import ColourOrder, Error
from caffe.data import arrays, sources
from caffe.data.readers import ArrayReader, FolderReader, Reader
from caffe.engine import prediction
from caffe.engine.net import Net
from caffe.models import feeding
from caffe.models.feeding import Items
from caffe.models.preprocessing import Preprocessing
from caffe.proto import Message, caffe_pb2
from caffe.support.errors import at_place
from caffe.support.files import as_text
from caffe.training.binding import by_name


def with_judge(layers: Sequence[Message], net: Net, outputs: Sequence[str]) -> Sequence[Message]:
    """A net that has neither a loss nor an accuracy is taken for a classifier."""
    if prediction.predictions(layers):
        return layers
    batch, _, *rest = (*net.blobs[outputs[0]].shape, 1)
    label = caffe_pb2.LayerParameter(name="(label)", type="Input", top=["(label)"])
    label.input_param.shape.add(dim=[batch, *(rest if np.prod(rest) > 1 else ())])
    judge = {"name": "accuracy", "type": "Accuracy", "top": ["accuracy"]}
    judged = prediction.needed_for(layers, outputs[:1])
    return [*judged, label, caffe_pb2.LayerParameter(**judge, bottom=[outputs[0], "(label)"])]


class _Records(Sequence[Any]):
    """Those of a database, read when they are asked for."""

    def __init__(self, reader: Reader, own: Preprocessing, part: int) -> None:
        self._reader, self._own, self._part = reader, own, part

    def __len__(self) -> int:
        return self._reader.count

    def __getitem__(self, index: Any) -> Any:
        record = np.asarray(self._reader.read(range(len(self))[index])[self._part])
        known = ColourOrder.UNKNOWN.name not in (self._reader.colour.name, self._own.colour)
        flips = self._part == 0 and known and self._reader.colour.name != self._own.colour
        return self._own.from_array((record[::-1] if flips else record)[None])[0]


def _from_source(source: str, inputs: Sequence[Preprocessing], classes: Sequence[str]) -> list[Any]:
    layer = caffe_pb2.LayerParameter(type="Data", top=[own.stated.input for own in inputs])
    layer.data_param.source = as_text(next(filter(None, sources.parts_of(source)[::-1])))
    reader = sources.open_reader(layer, False)
    if isinstance(reader, ArrayReader):
        given: list[Any] = [*reader.stored.arrays[: len(inputs)]]
        if inputs[0].is_bgr and given[0].shape[1] == 3:
            given[0] = given[0][:, ::-1]
    elif isinstance(reader, FolderReader):
        files = list(map(reader.describe, range(reader.count)))
        given = [Items(files, files), reader.labels()][: len(inputs)]
    else:
        return [Items([], _Records(reader, own, part)) for part, own in enumerate(inputs[:2])]
    if reader.classes and classes and len(given) > 1 and list(reader.classes) != classes:
        given[-1] = np.array(reader.classes)[given[-1].astype(int)]
    return given


def items_of(
    data: Sequence[Any], inputs: Sequence[Preprocessing], classes: Sequence[str]
) -> list[Items]:
    if len(data) == 1 and isinstance(data[0], tuple):
        data = data[0]
    if len(data) == 1 and isinstance(data[0], str | os.PathLike):
        data = _from_source(os.fspath(data[0]), inputs, classes)
    found = []
    for own, values in zip(inputs, by_name([x.stated.input for x in inputs], data).values()):  # noqa: B905
        if np.prod(own.shape) == 1 and not isinstance(values, Items | str | os.PathLike):
            with at_place(f'the target "{own.stated.input}"'):
                if arrays.class_names([values]):
                    values = arrays.numbered(np.asarray(values), classes)
        found.append(feeding.items_of(values, own))
    if not len(found[0]):
        raise Error("there are no items to evaluate")
    return found
