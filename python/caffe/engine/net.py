"""pycaffe's Net."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe import _core
from caffe._core import Error
from caffe.data.sources import attach_files
from caffe.engine import device, diagnosis, positions, python_layers, weights
from caffe.engine.description import Description, PlacedLayer
from caffe.engine.layer import BlobVec, Layer
from caffe.engine.ranges import Callback, Passes
from caffe.engine.seeds import next_seed
from caffe.proto import Message, caffe_pb2
from caffe.proto.arrays import array_to_blobproto
from caffe.proto.files import write_binary
from caffe.proto.params import to_params
from caffe.support.errors import at_place, suggestion
from caffe.support.files import StrPath
from caffe.support.hdf5 import create_hdf5

TRAIN, TEST = caffe_pb2.TRAIN, caffe_pb2.TEST

Arrays = dict[str, NDArray[np.float32]]


def layer_type_list() -> list[str]:
    return _core.layer_types()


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
        self._build(description, description.state(phase, level, stages), next_seed())
        if weights is not None:
            self.copy_from(weights)

    @classmethod
    def _described(
        cls,
        stated: tuple[Description, Message],
        seed: int,
        passes: int = 1,
        planned: bool | None = None,
    ) -> "Net":
        net = cls.__new__(cls)
        net._build(*stated, seed, passes, planned)
        return net

    def _build(
        self,
        description: Description,
        state: Message,
        seed: int,
        passes: int = 1,
        planned: bool | None = None,
    ) -> None:
        placed = description.layers(state)
        backend = device.backend()
        specs, hosts = [], {}
        for index, layer in enumerate(placed):
            specs.append(spec := _core.LayerSpec(to_params(layer.param), layer.place))
            spec.passes_at_once = passes
            with at_place(layer.place):
                attach_files(spec, layer.param, state.phase, backend)
                if layer.param.type in python_layers.TYPES:
                    hosts[index] = python_layers.Host(layer.param, layer.place, state.phase)
                    hosts[index].attach(spec, backend)
        optimise = device.setting("CAFFE_PLAN", "on", "off") == "on" if planned is None else planned
        force_backward = description.param.force_backward
        self._core = _core.Net(specs, state.phase == TRAIN, force_backward, backend, seed, optimise)
        self._passes = Passes(self._core, hosts, any(spec.has_varying_records for spec in specs))
        self.name: str = description.param.name
        self.layers = [
            hosts[i].layer if i in hosts else Layer(x.param) for i, x in enumerate(placed)
        ]
        self._index_layers(placed)
        self._index_blobs()
        positions.start(self)
        self._training = state.phase == TRAIN
        self._has_run = self._has_run_backward = False
        with at_place(description.origin):
            weights.assign(weights.match_layers(weights.stored_in(self._layer_params), self.params))

    def _index_layers(self, placed: list[PlacedLayer]) -> None:
        self._wiring = self._core.wiring
        self._layer_params = [layer.param for layer in placed]
        self._layer_names = [param.name for param in self._layer_params]
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.params: dict[str, BlobVec] = OrderedDict()
        self._borrowed: dict[str, list[bool]] = {}  # which blobs an earlier layer owns
        owned = 0
        for index, (name, layer) in enumerate(zip(self._layer_names, self.layers, strict=True)):
            if not layer.blobs:
                layer.blobs += self._core.parameters(index)
            if not layer.blobs:
                continue
            if name in self.params:
                raise Error(f"{placed[index].place}: an earlier layer has the same name")
            learnables = self._wiring[index].learnables
            self.params[name], self._borrowed[name] = layer.blobs, [i < owned for i in learnables]
            owned = max(owned, max(learnables) + 1)

    def _index_blobs(self) -> None:
        self._blob_names = names = self._core.blob_names
        self._blobs = self._core.blobs()
        self.blobs = OrderedDict(zip(names, self._blobs, strict=True))
        self.outputs = [names[i] for i in self._core.outputs]
        self.inputs = [top for p in self._layer_params if p.type == "Input" for top in p.top]
        self.bottom_names: dict[str, list[str]] = OrderedDict()
        self.top_names: dict[str, list[str]] = OrderedDict()
        self._blob_loss_weights = [0.0] * len(names)
        for name, wiring in zip(self._layer_names, self._wiring, strict=True):
            self.bottom_names[name] = [names[i] for i in wiring.bottom]
            self.top_names[name] = [names[i] for i in wiring.top]
            for top, weight in zip(wiring.top, wiring.loss_weights, strict=True):
                self._blob_loss_weights[top] = weight
        self.blob_loss_weights = OrderedDict(zip(names, self._blob_loss_weights, strict=True))

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: ArrayLike,
    ) -> Arrays:
        """Run layers `start` to `end`, and return views of the outputs and of `blobs`."""
        self._set(inputs, self.inputs, "data")
        self._check_once()
        self._forward(self._index(start, 0), self._index(end, len(self.layers) - 1))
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
        if not self._has_run_backward:
            diagnosis.warn_if_no_gradient(self)
            self._has_run_backward = True
        self._backward(self._index(start, len(self.layers) - 1), self._index(end, 0))
        names = [*(self.inputs if end is None else self.bottom_names[end]), *(diffs or [])]
        return {name: self.blobs[name].diff for name in names}

    def forward_all(self, blobs: Iterable[str] | None = None, **inputs: ArrayLike) -> Arrays:
        """Run any number of items through the net, a batch at a time."""
        extra = list(blobs or [])
        return _join(
            (count, self.forward(extra, **batch)) for count, batch in self._batches(inputs)
        )

    def forward_backward_all(
        self,
        blobs: Iterable[str] | None = None,
        diffs: Iterable[str] | None = None,
        **arrays: ArrayLike,
    ) -> tuple[Arrays, Arrays]:
        """Like forward_all, with a backward pass from any arrays that are named after outputs."""
        extra_blobs, extra_diffs, data, gradients = list(blobs or []), list(diffs or []), [], []
        for count, batch in self._batches(arrays):
            seeds = {name: batch.pop(name) for name in self.outputs if name in batch}
            data.append((count, _join([(count, self.forward(extra_blobs, **batch))])))
            gradients.append((count, _join([(count, self.backward(extra_diffs, **seeds))])))
        return _join(data), _join(gradients)

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Give the net's MemoryData layer its items."""
        layer: Any = next((layer for layer in self.layers if layer.type == "MemoryData"), None)
        if layer is None:
            raise Error("set_input_arrays needs a MemoryData layer")
        layer.set_arrays(data, labels)

    def before_forward(self, callback: Callback) -> None:
        """Call this with each layer's index. A net with callbacks runs layer by layer."""
        self._passes.before_forward.append(callback)

    def after_forward(self, callback: Callback) -> None:
        self._passes.after_forward.append(callback)

    def before_backward(self, callback: Callback) -> None:
        self._passes.before_backward.append(callback)

    def after_backward(self, callback: Callback) -> None:
        self._passes.after_backward.append(callback)

    def reshape(self) -> None:
        """Pass on changes to the shapes of the inputs, as each forward pass also does."""
        self._core.reshape()

    def learned_parameters(self) -> int:
        """How many numbers the solver learns: no running statistics, and shared ones once."""
        counts = {
            i: blob.count
            for layer, wiring in zip(self.layers, self._wiring, strict=True)
            for i, blob in zip(wiring.learnables, layer.blobs, strict=True)
        }
        return sum(counts[i] for i, rate in enumerate(self._core.lr_mults) if rate)

    def clear_param_diffs(self) -> None:
        self._core.clear_gradients()

    def copy_from(self, weights_file: StrPath) -> None:
        weights.load_weights(weights_file, self.params, self._borrowed)

    load_hdf5 = copy_from

    def share_with(self, other: "Net") -> None:
        """Use the very weights of the layers of the same name in `other`."""
        theirs = {name: index for index, name in enumerate(other._layer_names)}
        for index, name in enumerate(self._layer_names):
            if name in theirs and self.layers[index].blobs:
                self._core.share_weights(index, other._core, theirs[name])

    def save(self, weights_file: StrPath, with_diffs: bool = False) -> None:
        write_binary(weights_file, self._to_proto(with_diffs))

    def _to_proto(self, with_diffs: bool = False) -> Message:
        model = caffe_pb2.NetParameter(name=self.name)
        for param, layer in zip(self._layer_params, self.layers, strict=True):
            saved = model.layer.add()
            saved.CopyFrom(param)
            del saved.blobs[:]
            for blob in layer.blobs:
                saved.blobs.append(array_to_blobproto(blob.data, blob.diff if with_diffs else None))
        return model

    def save_hdf5(self, weights_file: StrPath, with_diffs: bool = False) -> None:
        with create_hdf5(weights_file) as file:
            for side in ("data", "diff")[: 1 + with_diffs]:
                layers = file.create_group(side)
                for name, blobs in self.params.items():
                    group = layers.require_group(name)
                    for index, blob in enumerate(blobs):
                        if not self._borrowed[name][index]:
                            group[str(index)] = getattr(blob, side)

    def _check_once(self) -> None:
        if not self._has_run:
            diagnosis.warn_of_empty_layers(self)
            self._has_run = True

    def _forward(self, first: int, last: int) -> None:
        self._passes.forward(first, last)

    def _backward(self, first: int, last: int) -> None:
        self._passes.backward(first, last)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._wiring[layer].bottom

    def _top_ids(self, layer: int) -> list[int]:
        return self._wiring[layer].top

    def _loss(self) -> float:
        weighted = zip(self._blobs, self._blob_loss_weights, strict=True)
        return sum(weight * float(blob.data.sum()) for blob, weight in weighted if weight)

    def _mean_outputs(self, passes: int) -> Arrays:
        if self._passes.need_python:
            runs = ({n: v.astype(float) for n, v in self.forward().items()} for _ in range(passes))
            totals = reduce(lambda a, b: {name: a[name] + b[name] for name in a}, runs)
            return {name: np.asarray(total / passes, np.float32) for name, total in totals.items()}
        flat, means = np.array(self._core.evaluate(passes), np.float32), {}
        for name in self.outputs:
            values, flat = np.split(flat, [self.blobs[name].count])
            means[name] = values.reshape(self.blobs[name].shape)
        return means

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
            view, array = getattr(self.blobs[name], side), np.asarray(values)
            if array.shape[:1] != view.shape[:1] or array.size != view.size:
                raise Error(
                    f'the array for "{name}" is {array.shape}, but the blob is {view.shape}'
                )
            view[...] = array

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
