"""pycaffe's Net."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffe import _core
from caffe._core import Error
from caffe.data.sources import attach_files, find_beside
from caffe.engine import batches, device, mixing, positions, python_layers, trained, weights
from caffe.engine.advice import Advice
from caffe.engine.description import Description
from caffe.engine.graph import Graph
from caffe.engine.layer import BlobVec, Layer
from caffe.engine.net_source import NetSource, description_of
from caffe.engine.runner import Arrays, Callback, Runner
from caffe.engine.seeds import next_seed
from caffe.proto import Message, caffe_pb2, wire
from caffe.proto.files import write_pieces
from caffe.proto.params import to_params
from caffe.support.errors import ArgumentError, at_place, suggestion
from caffe.support.files import StrPath

TRAIN, TEST = caffe_pb2.TRAIN, caffe_pb2.TEST


def layer_type_list() -> list[str]:
    return _core.layer_types()


class Net:
    """A net on the device that was selected when it was created.

    Net(prototxt, phase, weights=None, level=0, stages=None), or Net(prototxt, weights, phase).
    A NetSpec or a NetParameter can stand for the prototxt's path.

    `blobs` and `params` map names to blobs, whose `data` and `diff` are NumPy views. `inputs` and
    `outputs` are names of blobs, and `graph` has the layers and how they are joined.
    """

    def __init__(
        self,
        network_file: NetSource,
        phase: int | StrPath = TEST,
        level: int | None = None,
        stages: Iterable[str] | None = None,
        weights: StrPath | None = None,
    ) -> None:
        if not isinstance(phase, int):
            weights, phase, level = phase, TEST if level is None else level, None
        if phase not in (TRAIN, TEST):
            raise Error(f"the phase must be caffe.TRAIN or caffe.TEST, not {phase}")
        description = description_of(network_file)
        self._build(description, description.state(phase, level, stages), next_seed())
        if weights is not None:
            self.copy_from(weights)

    @classmethod
    def from_description(
        cls,
        description: Description,
        state: Message,
        seed: int,
        *,
        passes: int = 1,
        planned: bool | None = None,
    ) -> "Net":
        """`passes` is a solver's iter_size, and `planned` overrides CAFFE_PLAN."""
        net = cls.__new__(cls)
        net._build(description, state, seed, passes, planned)
        return net

    def _build(
        self,
        description: Description,
        state: Message,
        seed: int,
        passes: int = 1,
        planned: bool | None = None,
    ) -> None:
        self.description, self.state = description, state
        # A TrainedModel that is saved with the weights. A solver gives its nets one.
        self.trained: Message | None = None
        placed = mixing.wired(description, state).layers(state)
        backend = device.backend()
        specs, steps = [], {}
        for index, layer in enumerate(placed):
            if not layer.param.bottom or layer.param.type == "InfogainLoss":
                find_beside(layer.param, description.origin.file)
            specs.append(spec := _core.LayerSpec(to_params(layer.param), layer.place))
            spec.passes_at_once = passes
            with at_place(layer.place):
                attach_files(spec, layer.param, state.phase, backend)
                if layer.param.type in python_layers.TYPES:
                    steps[index] = python_layers.PythonStep(layer.param, layer.place, state.phase)
                    steps[index].attach(spec, backend)
        if planned is None:
            planned = device.setting("CAFFE_PLAN", "on", "off") == "on"
        force_backward = description.param.force_backward
        core = _core.Net(specs, state.phase == TRAIN, force_backward, backend, seed, planned)
        self.name: str = description.param.name
        self.layers = [
            steps[i].layer if i in steps else Layer(x.param) for i, x in enumerate(placed)
        ]
        self.graph = Graph(core, placed, self.layers, state.phase)
        self.runner = Runner(core, self.graph, steps, specs)
        self._index_by_name()
        positions.start(self.runner)
        self.advice = Advice(self.graph)
        with at_place(description.origin):
            weights.assign(
                weights.match_layers(weights.stored_in(x.param for x in placed), self.params)
            )

    def _index_by_name(self) -> None:
        """pycaffe's attributes, with the private ones that scripts use."""
        nodes = self.graph.nodes
        self._layer_names = [node.name for node in nodes]
        self._blob_names = names = self.graph.blob_names
        self._blobs = self.graph.blobs
        self._blob_indices = {name: index for index, name in enumerate(names)}
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.params: dict[str, BlobVec] = OrderedDict((n.name, n.blobs) for n in nodes if n.blobs)
        self.blobs = OrderedDict(zip(names, self._blobs, strict=True))
        self.outputs = [names[i] for i in self.graph.outputs]
        self.inputs = [names[top] for node in nodes if node.type == "Input" for top in node.top]
        self.bottom_names = OrderedDict((n.name, [names[i] for i in n.bottom]) for n in nodes)
        self.top_names = OrderedDict((n.name, [names[i] for i in n.top]) for n in nodes)
        self._blob_loss_weights = [0.0] * len(names)
        for node in nodes:
            for top, weight in zip(node.top, node.loss_weights, strict=True):
                self._blob_loss_weights[top] = weight
        self.blob_loss_weights = OrderedDict(zip(names, self._blob_loss_weights, strict=True))

    def __repr__(self) -> str:
        def shapes(names: Iterable[str]) -> str:
            return ", ".join(f"{name} {self.blobs[name].shape}" for name in names)

        starts = (node.name for node in self.graph.nodes if not node.bottom and not node.blobs)
        return (
            f"<caffe.Net{f' {self.name!r}' * bool(self.name)} in "
            f"{caffe_pb2.Phase.Name(self.graph.phase)} on {self.runner.core.backend.name}: "
            f"{sum(not node.is_inserted for node in self.graph.nodes)} layers and "
            f"{self.learned_parameters():,} parameters, from "
            f"{shapes(top for name in starts for top in self.top_names[name])} to "
            f"{shapes(self.outputs)}>"
        )

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: ArrayLike,
    ) -> Arrays:
        """Run layers `start` to `end`, and return views of the outputs and of `blobs`."""
        self._set(inputs, self.inputs, "data")
        extra = list(blobs) if blobs else []
        first, last = self._index(start, 0), self._index(end, self.runner.last)
        self.advice.before_forward(first, last)
        self.runner.forward(first, last, self._indices_of(extra) if extra else ())
        names = (self.outputs if end is None else self.top_names[end]) + extra
        return {name: self.blobs[name].data for name in names}

    def backward(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        *,
        param_diffs: bool = True,
        **outputs: ArrayLike,
    ) -> Arrays:
        """Run layers `start` down to `end`, and return the gradients of the inputs and `diffs`.

        Without `param_diffs` it is faster, and adds nothing to the built-in layers' gradients.
        """
        self._set(outputs, self.outputs, "diff")
        self.advice.before_backward()
        extra = list(diffs or ())
        first, last = self._index(start, self.runner.last), self._index(end, 0)
        self.runner.backward(first, last, self._indices_of(extra), param_diffs)
        if last > 0:
            self.runner.backward_through_splits(first, last, param_diffs)
        names = (self.inputs if end is None else self.bottom_names[end]) + extra
        return {name: self.blobs[name].diff for name in names}

    def forward_all(self, blobs: Iterable[str] | None = None, **inputs: ArrayLike) -> Arrays:
        """Run any number of items through the net, a batch at a time."""
        extra = list(blobs or [])
        with closing(batches.of(self, inputs, extra)) as each:
            return batches.join((count, self.forward(extra, **batch)) for count, batch in each)

    def forward_backward_all(
        self,
        blobs: Iterable[str] | None = None,
        diffs: Iterable[str] | None = None,
        **arrays: ArrayLike,
    ) -> tuple[Arrays, Arrays]:
        """Like forward_all, with a backward pass from any arrays that are named after outputs."""
        extra_blobs, extra_diffs, data, gradients = list(blobs or []), list(diffs or []), [], []
        with closing(batches.of(self, arrays, extra_blobs + extra_diffs)) as each:
            for count, batch in each:
                seeds = {name: batch.pop(name) for name in self.outputs if name in batch}
                data.append((count, batches.join([(count, self.forward(extra_blobs, **batch))])))
                gradients.append(
                    (count, batches.join([(count, self.backward(extra_diffs, **seeds))]))
                )
        return batches.join(data), batches.join(gradients)

    def set_input_arrays(self, data: ArrayLike, labels: ArrayLike) -> None:
        """Give the net's MemoryData layer its items."""
        layer: Any = next((layer for layer in self.layers if layer.type == "MemoryData"), None)
        if layer is None:
            raise Error("set_input_arrays needs a MemoryData layer")
        layer.set_arrays(data, labels)

    def before_forward(self, callback: Callback) -> None:
        """Call this with each layer's index. A net with callbacks runs layer by layer."""
        self.runner.before_forward.append(callback)

    def after_forward(self, callback: Callback) -> None:
        self.runner.after_forward.append(callback)

    def before_backward(self, callback: Callback) -> None:
        self.runner.before_backward.append(callback)

    def after_backward(self, callback: Callback) -> None:
        self.runner.after_backward.append(callback)

    def reshape(self) -> None:
        """Pass on changes to the shapes of the inputs, as each forward pass also does."""
        self.runner.core.reshape()

    def learned_parameters(self) -> int:
        """How many numbers the solver learns: no running statistics, and shared ones once."""
        return sum(
            blob.count
            for node in self.graph.nodes
            for blob, learns, borrowed in zip(node.blobs, node.learns, node.borrowed, strict=True)
            if learns and not borrowed
        )

    def clear_param_diffs(self) -> None:
        """Set the parameters' gradients to zero. Each backward pass adds to them."""
        self.runner.core.clear_gradients()

    def copy_from(self, weights_file: StrPath) -> None:
        """Load the weights of the layers that have the same names in a caffemodel."""
        if self.description.param.require_trained_layers:
            trained.require_same_layers(weights_file, self.description, self.state)
        self.advice.note_loaded(weights.load_weights(weights_file, self.graph))

    load_hdf5 = copy_from

    def fill_from(self, weight_files: Sequence[StrPath]) -> None:
        """Like copy_from, for a net that is to predict: the files must leave no layer out."""
        for file in weight_files:
            self.copy_from(file)
        self.advice.require_complete(weight_files)

    def share_with(self, other: "Net") -> None:
        """Use the very weights of the layers in `other` that have the same name, and of the
        parameters that do."""
        weights.share(self.runner.core, self.graph, other.graph)

    def save(self, weights_file: StrPath, with_diffs: bool = False) -> None:
        """Write a caffemodel. That of a solver's net is all that caffe.load needs."""
        pieces = self.serialised(with_diffs)
        wire.require_fit(wire.size_of(pieces), str(weights_file), "Use save_hdf5")
        write_pieces(weights_file, wire.sealed(pieces))

    def serialised(self, with_diffs: bool = False) -> wire.Pieces:
        """The content of a caffemodel, as views of the weights."""
        model = caffe_pb2.NetParameter(trained=trained.to_save(self)).SerializeToString()
        return [model, *weights.serialised(self.name, self.graph, with_diffs)]

    def to_proto(self, with_diffs: bool = False) -> Message:
        """A NetParameter with the layers and their weights."""
        pieces = weights.serialised(self.name, self.graph, with_diffs)
        return caffe_pb2.NetParameter.FromString(b"".join(pieces))

    def save_hdf5(self, weights_file: StrPath, with_diffs: bool = False) -> None:
        """Like save, in HDF5, which has no limit of size."""
        weights.write_hdf5(weights_file, self.graph, with_diffs, trained.to_save(self))

    def _forward(self, first: int, last: int) -> None:
        self.runner.forward(first, last)

    def _backward(self, first: int, last: int) -> None:
        self.runner.backward(first, last)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self.graph.nodes[layer].bottom

    def _top_ids(self, layer: int) -> list[int]:
        return self.graph.nodes[layer].top

    def _indices_of(self, blobs: list[str]) -> list[int]:
        for name in blobs:
            if name not in self._blob_indices:
                raise Error(f'the net has no blob "{name}"{suggestion(name, self.blobs)}')
        return [self._blob_indices[name] for name in blobs]

    def _index(self, layer: str | None, default: int) -> int:
        if layer is None:
            return default
        if layer not in self.layer_dict:
            raise ArgumentError(
                f'the net has no layer "{layer}"{suggestion(layer, self.layer_dict)}'
            )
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
