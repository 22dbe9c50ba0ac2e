"""pycaffe's Net."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe import _core, device, weights
from caffe._core import Blob, Error
from caffe.data.sources import attach_source
from caffe.description import Description
from caffe.errors import at_place, suggestion
from caffe.files import StrPath
from caffe.io import array_to_blobproto
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import write_binary
from caffe.proto.params import to_params
from caffe.seeds import next_seed

TRAIN, TEST = caffe_pb2.TRAIN, caffe_pb2.TEST

Arrays = dict[str, NDArray[np.float32]]


def layer_type_list() -> list[str]:
    return _core.layer_types()


@dataclass(frozen=True)
class Layer:
    """A layer of a net, and its parameters."""

    type: str
    blobs: list[Blob]


class Net:
    """A net on the device that was selected when it was created.

    Net(prototxt, phase, weights=None, level=0, stages=None), or Net(prototxt, weights, phase).
    """

    def __init__(
        self,
        network_file: StrPath,
        phase: int | StrPath = TEST,
        level: int | None = None,
        stages: Iterable[str] | None = None,
        weights: StrPath | None = None,
    ) -> None:
        if not isinstance(phase, int):
            weights, phase, level = phase, TEST if level is None else level, None
        if phase not in (TRAIN, TEST):
            raise Error(f"the phase must be caffe.TRAIN or caffe.TEST, not {phase}")
        description = Description.read(network_file)
        state = caffe_pb2.NetState()
        state.CopyFrom(description.param.state)
        state.MergeFrom(caffe_pb2.NetState(phase=phase, level=level, stage=stages))
        self._build(description, state, next_seed())
        if weights is not None:
            self.copy_from(weights)

    @classmethod
    def _described(cls, description: Description, state: Message, seed: int, passes: int) -> "Net":
        net = cls.__new__(cls)
        net._build(description, state, seed, passes)
        return net

    def _build(self, description: Description, state: Message, seed: int, passes: int = 1) -> None:
        placed = description.layers(state)
        backend = device.backend()
        specs = []
        for layer in placed:
            spec = _core.LayerSpec(to_params(layer.param), layer.place)
            spec.passes_at_once = passes
            with at_place(layer.place):
                attach_source(spec, layer.param, backend)
            specs.append(spec)
        optimise = device.setting("CAFFE_PLAN", "on", "off") == "on"
        force_backward = description.param.force_backward
        core = _core.Net(specs, state.phase == TRAIN, force_backward, backend, seed, optimise)

        self._core = core
        self._layer_params = [layer.param for layer in placed]
        self._layer_names = [param.name for param in self._layer_params]
        self._blob_names = names = core.blob_names
        self.name: str = description.param.name
        self.layers = [Layer(p.type, core.parameters(i)) for i, p in enumerate(self._layer_params)]
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.blobs = OrderedDict(zip(names, core.blobs(), strict=True))
        self.params = OrderedDict((n, x.blobs) for n, x in self.layer_dict.items() if x.blobs)
        self.outputs = [names[i] for i in core.outputs]
        self.inputs = [top for p in self._layer_params if p.type == "Input" for top in p.top]
        self.bottom_names: dict[str, list[str]] = OrderedDict()
        self.top_names: dict[str, list[str]] = OrderedDict()
        self.blob_loss_weights = OrderedDict.fromkeys(names, 0.0)
        for name, wiring in zip(self._layer_names, core.wiring, strict=True):
            self.bottom_names[name] = [names[i] for i in wiring.bottom]
            self.top_names[name] = [names[i] for i in wiring.top]
            self.blob_loss_weights.update(
                zip(self.top_names[name], wiring.loss_weights, strict=True)
            )
        with at_place(description.origin):
            preset = [param for param in self._layer_params if param.blobs]
            weights.assign(weights.match_layers(preset, self.params))

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: ArrayLike,
    ) -> Arrays:
        """Run layers `start` to `end`, and return views of the outputs and of `blobs`."""
        self._set(inputs, self.inputs, "data")
        self._core.forward(self._index(start, 0), self._index(end, len(self.layers) - 1))
        names = [*(self.outputs if end is None else self.top_names[end]), *(blobs or [])]
        return {name: self.blobs[name].data for name in names}

    def backward(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **outputs: ArrayLike,
    ) -> Arrays:
        """Run layers `start` down to `end`, and return the gradients of the inputs and `diffs`."""
        self._set(outputs, self.outputs, "diff")
        self._core.backward(self._index(start, len(self.layers) - 1), self._index(end, 0))
        names = [*(self.inputs if end is None else self.bottom_names[end]), *(diffs or [])]
        return {name: self.blobs[name].diff for name in names}

    def forward_all(self, blobs: Iterable[str] | None = None, **inputs: ArrayLike) -> Arrays:
        """Run any number of items through the net, a batch at a time."""
        extra = list(blobs or [])
        return _join(
            (count, self.forward(extra, **batch)) for count, batch in self._batches(inputs)
        )

    def reshape(self) -> None:
        """Pass on changes to the shapes of the inputs, as each forward pass also does."""
        self._core.reshape()

    def clear_param_diffs(self) -> None:
        self._core.clear_gradients()

    def copy_from(self, weights_file: StrPath) -> None:
        weights.load_weights(weights_file, self.params)

    def share_with(self, other: "Net") -> None:
        """Use the very weights of the layers of the same name in `other`."""
        theirs = {name: index for index, name in enumerate(other._layer_names)}
        for index, name in enumerate(self._layer_names):
            if name in theirs and self.layers[index].blobs:
                self._core.share_weights(index, other._core, theirs[name])

    def save(self, weights_file: StrPath, with_diffs: bool = False) -> None:
        model = caffe_pb2.NetParameter(name=self.name)
        for param, layer in zip(self._layer_params, self.layers, strict=True):
            saved = model.layer.add()
            saved.CopyFrom(param)
            del saved.blobs[:]
            for blob in layer.blobs:
                saved.blobs.append(array_to_blobproto(blob.data, blob.diff if with_diffs else None))
        write_binary(weights_file, model)

    def _index(self, layer: str | None, default: int) -> int:
        if layer is None:
            return default
        if layer not in self.layer_dict:
            raise Error(f'the net has no layer "{layer}"{suggestion(layer, self.layer_dict)}')
        return self._layer_names.index(layer)

    def _set(self, given: Mapping[str, ArrayLike], expected: Sequence[str], side: str) -> None:
        if given and given.keys() != set(expected):
            raise Error(f"arrays were given for {sorted(given)}, but the net needs {expected}")
        for name, values in given.items():
            blob, shape = self.blobs[name], np.shape(values)
            if shape[:1] != blob.shape[:1] or np.size(values) != blob.count:
                raise Error(f'the array for "{name}" is {shape}, but the blob is {blob.shape}')
            getattr(blob, side)[...] = values

    def _batches(self, arrays: Mapping[str, ArrayLike]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Full batches, the last padded with zeros, and how many real items each has."""
        items = {name: np.asarray(values) for name, values in arrays.items()}
        size = self.blobs[next(iter(items))].shape[0]
        total = len(next(iter(items.values())))
        for first in range(0, total, size):
            count = min(size, total - first)
            batch = {name: np.zeros((size, *v.shape[1:]), np.float32) for name, v in items.items()}
            for name, values in items.items():
                batch[name][:count] = values[first : first + count]
            yield count, batch


def _join(batches: Iterable[tuple[int, Arrays]]) -> Arrays:
    """Concatenate the real items of each batch. A scalar gives one value for each batch."""
    parts: dict[str, list[NDArray[np.float32]]] = {}
    for count, arrays in batches:
        for name, values in arrays.items():
            parts.setdefault(name, []).append(np.atleast_1d(values)[:count].copy())
    return {name: np.concatenate(pieces) for name, pieces in parts.items()}
