"""A trained model: a net, its weights, and how data is prepared for it."""

import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from caffe._core import Error
from caffe.engine import device, prediction
from caffe.engine.description import Description
from caffe.engine.net import TEST, Net
from caffe.engine.scoring import Tally
from caffe.engine.trained import read as read_trained
from caffe.engine.weights import load_weights
from caffe.export import export
from caffe.models import exporting, feeding, labelled
from caffe.models.detection import passes_for
from caffe.models.passes import Passes, Rows
from caffe.models.preprocessing import Preprocessing
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block
from caffe.support.errors import some_of
from caffe.support.files import StrPath
from caffe.training.binding import by_name


def _net_of(layers: Sequence[Message], name: str, origin: str) -> Net:
    param = caffe_pb2.NetParameter(name=name, layer=layers)
    state = caffe_pb2.NetState(phase=TEST)
    return Net.from_description(Description(param, Block(origin)), state, 0)


def _joined(parts: Sequence[Any], shape: Sequence[int]) -> Any:
    if len({x.shape[1:] for x in parts}) > 1:
        return [row for part in parts for row in part]
    return np.concatenate(parts) if parts else np.empty((0, *shape[1:]), np.float32)


class Model:
    """What caffe.load and caffe.fit give. It runs on the device that was selected at the time.

    `net` is the caffe.Net that predicts, from inputs that have been preprocessed to `outputs`.
    """

    def __init__(
        self, trained: Message, weights: Sequence[StrPath], origin: str, exact: bool = True
    ) -> None:
        """`trained` is a TrainedModel. If `exact`, batches are as large as its net states."""
        self.trained, self._origin, self._exact = trained, origin, exact
        layers, self.outputs = prediction.predicting(trained.net.layer)
        if not any(layer.type == "Input" for layer in layers):
            raise Error(f"{origin}: the net has no Input that its predictions depend on")
        self.net = _net_of(layers, trained.net.name, origin)
        for file in weights:
            self.net.advice.note_loaded(load_weights(file, self.net.graph, uses_all=not exact))
        self.net.advice.require_complete(weights)
        self.net.trained = trained
        self._passes = passes_for(self.net, self.outputs, exact)
        self.finds_boxes = self._passes.finds_boxes
        self.inputs = self._preprocessing(self._passes)
        self.inputs[0].limits = self._passes.limits
        self._lock = threading.Lock()

    @property
    def classes(self) -> list[str]:
        """The name of each column of the probabilities, if they are known. It can be set."""
        return list(self.trained.class_name)

    @classes.setter
    def classes(self, names: Sequence[str]) -> None:
        shape = self.net.blobs[self.outputs[0]].shape
        if names and self.takes_any_batch and shape[1:2] != (len(names),):
            raise Error(f"there are {len(names)} class names, but the model gives {shape[1:]}")
        self.trained.class_name[:] = map(str, names)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (b"".join(self.net.serialised()), self._origin, self._exact)

    def __repr__(self) -> str:
        def shapes(names: Sequence[str]) -> str:
            return ", ".join(f"{name} {self.net.blobs[name].shape[1:]}" for name in names)

        classes = f", for the classes {some_of(self.classes)}" if self.classes else ""
        return (
            f"<caffe.Model{f' {self.net.name!r}' * bool(self.net.name)} with "
            f"{self.net.learned_parameters():,} parameters, from {shapes(self.net.inputs)} to "
            f"{shapes(self.outputs)}{classes}>"
        )

    def _preprocessing(self, passes: Passes) -> list[Preprocessing]:
        stated = {step.input: step for step in self.trained.preprocessing}
        shapes = (self.net.blobs[name].shape for name in self.outputs)
        is_dense = self.takes_any_batch and all(np.prod(x[2:]) > 1 for x in shapes)
        # A net that only has a prototxt may work at its stated size alone.
        is_dense &= bool(prediction.predictions(self.trained.net.layer))
        return [
            Preprocessing(
                stated.get(name) or caffe_pb2.Preprocessing(input=name, white=0),
                passes.net.blobs[name].shape[1:],
                is_dense,
            )
            for name in passes.inputs
        ]

    def items(self, *inputs: Any) -> list[feeding.Items]:
        """What `predict` would run on, in order. Their `names` are the files' paths."""
        given = by_name(self._passes.inputs, inputs)
        return [feeding.items_of(given[own.stated.input], own) for own in self.inputs]

    def batches(
        self, *inputs: Any, on_error: Callable[[Error], None] | None = None
    ) -> Iterator[tuple[Sequence[int], Rows]]:
        """Like `predict`, a batch at a time: the items' indices, and each output's rows.

        With `on_error`, a file that cannot be read is reported to it and left out.
        """
        fed = list(zip(self.items(*inputs), self.inputs, strict=True))
        for indices, batch in feeding.batches(fed, self._passes.size, self._is_on_gpu, on_error):
            with self._lock:
                self._passes.run(self.inputs, batch)
                results = self._passes.results(len(indices))
            yield indices, results

    @property
    def takes_any_batch(self) -> bool:
        """Whether the net gives a row for each item, however many there are."""
        return self._passes.follows_batch and not self._passes.finds_boxes

    @property
    def _is_on_gpu(self) -> bool:
        return self.net.runner.core.backend.is_gpu

    def predict(self, *inputs: Any) -> Any:
        """An array with a row for each item: class probabilities, or what the loss was given.

        An input is a path, a folder, an image, a list of those, or an array like the training
        data. Several go in order or in a dict. Several outputs give a dict, and rows of different
        shapes a list. A detector gives a list of arrays, whose rows are a class, its probability,
        and a box's left, top, right and bottom as shares of the input's size.
        """
        parts = [results for _, results in self.batches(*inputs)]
        if self.finds_boxes:
            return [boxes for part in parts for boxes in part["boxes"]]
        joined = {
            name: _joined([part[name] for part in parts], self.net.blobs[name].shape)
            for name in self.outputs
        }
        return joined if len(joined) > 1 else joined[self.outputs[0]]

    @cached_property
    def _test(self) -> tuple[Passes, list[Preprocessing]]:
        layers = labelled.with_judge(self.trained.net.layer, self.net, self.outputs)
        with device.using(self.net.runner.core.backend):
            net = _net_of(layers, self.net.name, self._origin)
        net.share_with(self.net)
        passes = Passes(net, (), exact=False)
        passes.size = self._passes.size
        return passes, self._preprocessing(passes)

    def evaluate(self, *data: Any) -> dict[str, Any]:
        """The mean of each output of the test net, such as accuracy and loss, over all the data.

        That is class folders, a named set, an .npz file or an LMDB, or else inputs and targets.
        """
        passes, inputs = self._test
        fed = list(zip(labelled.items_of(data, inputs, self.classes), inputs, strict=True))
        tally = Tally()
        for indices, batch in feeding.batches(fed, passes.size, self._is_on_gpu, None):
            if len(indices) < passes.size and not passes.follows_batch:
                raise Error(f"the net takes only whole batches of {passes.size}")
            with self._lock:
                passes.run(inputs, batch)
                tally.add_last_pass(passes.net.graph, len(indices))
        return {name: x.item() if x.ndim == 0 else x for name, x in tally.means().items()}

    def save(self, path: StrPath) -> None:
        """Write one file, which caffe.load opens. Its name may end in .h5."""
        (self.net.save_hdf5 if Path(path).suffix == ".h5" else self.net.save)(path)

    def export(self, path: StrPath, format: str = "onnx", **options: Any) -> list[Path]:
        """Write it for ONNX or BVLC Caffe, with its mean and scale, and return the files.

        The options are those of caffe.export.export, such as overwrite.
        """
        net, about = exporting.with_preprocessing(self), exporting.about(self)
        with self._lock:
            return export(net, self.net, format, path, about=about, **options)


def _unpickled(content: bytes, origin: str, exact: bool) -> Model:
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        return Model(read_trained(file.name), [file.name], origin, exact)
