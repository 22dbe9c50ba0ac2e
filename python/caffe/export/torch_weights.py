"""Exchanges weights with a PyTorch model, whose quaternion channels come in r|i|j|k blocks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffe._core import Blob, Error
from caffe.engine import weights
from caffe.engine.graph import Node
from caffe.engine.net import Net
from caffe.export.torch_matching import Array, Module, modules_of, pairs, scales_norm
from caffe.proto import Message
from caffe.support.errors import at_place
from caffe.support.logs import log

_COMPONENTS = tuple(f"{component}_weight" for component in "rijk")
# Statistics count as so many batches', so that training goes on as it would in PyTorch.
_BATCHES = 10
_STATISTICS = {"BatchNorm": (0,), "QuaternionBatchNorm": (2,), "AxialAttention": (8, 11, 14)}


def _components(layer: Message) -> tuple[int, int]:
    """How many components a layer sees in the numbers of its bottom and its top, or 0 for any."""
    if layer.type.startswith("PHM"):
        return layer.phm_param.n, layer.phm_param.n
    if layer.type == "AxialAttention":
        return 0, 4 * layer.axial_attention_param.quaternion_output
    if layer.type == "QuaternionNorm":
        return 4, 0
    is_quaternion = layer.type.startswith("Quaternion") or layer.type in (
        "QFC",
        "FQReLU",
        "ModReLU",
    )
    return (4, 4) if is_quaternion else (0, 0)


def _may_move_channels(node: Node) -> bool:
    """Unless a layer is known to keep their order, or its weights show it."""
    is_known = node.traits.keeps_channel_order or node.blobs or not node.bottom
    return not is_known and node.type not in ("ToQuaternion", "QuaternionNorm")


class _Orders:
    """For each blob, which PyTorch channel each of ours is."""

    def __init__(self, net: Net) -> None:
        self._blobs, nodes = net.graph.blobs, net.graph.nodes
        self._parents = list(range(len(self._blobs)))
        for node in nodes:
            for blob in node.bottom + node.top if node.traits.keeps_channel_order else ():
                self._parents[self._source(blob)] = self._source(node.bottom[0])
        self._components: dict[int, int] = {}
        for node in nodes:
            for blobs, n in zip((node.bottom, node.top), _components(node.param), strict=True):
                if n and self._components.setdefault(self._source(blobs[0]), n) != n:
                    raise Error(
                        f'layer "{node.name}" groups channels differently from its neighbour'
                    )
        # After the last weights, such as in a Slice of the scores, the order is only reported.
        weighted: set[int] = set()
        for node in reversed(nodes):
            if not node.blobs and weighted.isdisjoint(node.top):
                continue
            weighted.update(node.bottom)
            if _may_move_channels(node) and any(map(self.changes, node.bottom + node.top)):
                raise Error(
                    f"the weights do not show how PyTorch orders the channels around {node.type} "
                    f'layer "{node.name}"'
                )

    def _source(self, blob: int) -> int:
        while self._parents[blob] != blob:
            blob = self._parents[blob]
        return blob

    def of(self, blob: int) -> Array:
        source = self._source(blob)
        shape, n = self._blobs[source].shape, self._components.get(source, 1)
        order = np.arange(shape[1] if len(shape) > 1 else 1).reshape(n, -1).T.ravel()
        # After a Flatten, each channel has become a run of pixels.
        pixels = self._blobs[blob].shape[1] // len(order) if len(shape) > 1 else 1
        return (order[:, None] * pixels + np.arange(pixels)).ravel()

    def changes(self, blob: int) -> bool:
        return self._source(blob) in self._components and bool((np.diff(self.of(blob)) < 0).any())


@dataclass
class _Converter:
    module: Module
    inputs: Array
    outputs: Array
    shape: tuple[int, ...]  # of the layer's first blob

    def get(self, name: str, order: Array | None = None) -> Array:
        if name not in self.module:
            raise Error(f'it has no "{name}"')
        values = self.module[name]
        if order is not None and len(values) != len(order):
            raise Error(f'its "{name}" is {values.shape}, but the layer has {len(order)} channels')
        return values if order is None else values[order]

    def optional(self, *names: str) -> list[Array]:
        return [self.get(name, self.outputs) for name in names if name in self.module]

    def statistics(self, prefix: str = "", order: Array | None = None) -> list[Array]:
        return [
            *(self.get(f"{prefix}running_{name}", order) for name in ("mean", "var")),
            np.zeros(1),
        ]

    def real(self, layer: Message) -> Array:
        rows, columns = (
            (self.inputs, self.outputs)
            if layer.type == "Deconvolution"
            else (self.outputs, self.inputs)
        )
        values = self.get("weight", rows)
        if layer.convolution_param.group > 1:
            if values.shape[1] > 1 and any((np.diff(order) < 0).any() for order in (rows, columns)):
                raise Error("its groups would cut across the quaternions")
            return values
        if values[0].size % len(columns):
            raise Error(
                f'its "weight" is {values.shape}, but the layer has {len(columns)} channels'
            )
        values = values.reshape(len(rows), len(columns), -1)[:, columns].reshape(values.shape)
        return values.T if layer.inner_product_param.transpose else values

    def quaternion(self, layer: Message) -> Array:
        parts = [self.get(name) for name in _COMPONENTS]
        if len({part.shape for part in parts}) > 1 or parts[0].ndim < 2:
            raise Error("its four components differ in shape, or are no matrices")
        if layer.type == "QFC":
            return self._fully_connected(parts, layer)
        if layer.type == "QuaternionDeconvolution":
            parts[1:] = [-part for part in parts[1:]]  # PyTorch's multiplies by the conjugate
        return np.stack(parts, 2).reshape(len(parts[0]), -1, *parts[0].shape[2:])

    def _fully_connected(self, parts: list[Array], layer: Message) -> Array:
        outputs = len(self.outputs) // 4
        if (
            parts[0].ndim != 2
            or parts[0].shape[1] != outputs
            or 4 * len(parts[0]) % len(self.inputs)
        ):
            raise Error(
                f"its weights are {parts[0].shape}, but the layer needs (inputs, {outputs})"
            )
        values = (
            np.concatenate(parts)
            .T.reshape(outputs, len(self.inputs), -1)[:, self.inputs]
            .reshape(outputs, -1)
        )
        return values.T if layer.inner_product_param.transpose else values

    def attention(self) -> list[Array]:
        norms = ("bn_qkv.", "bn_similarity.", "bn_output.")
        projection = self.get("qkv_transform.weight")
        if projection[0].size != len(self.inputs):
            raise Error(
                f"its projection is {projection.shape}, but the layer has {len(self.inputs)} "
                "channels"
            )
        return [
            projection.reshape(len(projection), -1)[:, self.inputs],
            self.get("relative"),
            *(self.get(norm + name) for norm in norms for name in ("weight", "bias")),
            *(values for norm in norms for values in self.statistics(norm)),
        ]

    def blobs(self, layer: Message) -> list[Array]:
        match layer.type:
            case "AxialAttention":
                if (
                    np.diff(self.outputs) < 0
                ).any() and not layer.axial_attention_param.quaternion_output:
                    raise Error("its output is used as quaternions, so set quaternion_output")
                return self.attention()
            case "BatchNorm":
                return self.statistics(order=self.outputs) + self.optional("weight", "bias")
            case "QuaternionBatchNorm":
                self.module = {name: values.ravel() for name, values in self.module.items()}
                gamma, variance = self.get("gamma"), self.get("running_var")
                if not gamma.size == variance.size == np.prod(self.shape):
                    raise Error(f'its "gamma" and "running_var" must fit the layer\'s {self.shape}')
                return [
                    gamma.reshape(self.shape),
                    self.get("beta", self.outputs),
                    self.get("running_mean", self.outputs),
                    variance.reshape(self.shape),
                    np.zeros(1),
                ]
            case "PHM" | "PHMConvolution":
                return [
                    *map(self.get, "as" if layer.type == "PHM" else "AF"),
                    *self.optional("bias"),
                ]
            case "PReLU" if self.shape == ():
                return [self.get("weight").reshape(())]
            case "PReLU" | "Scale":
                return self.optional("weight", "bias")
        convert = self.quaternion if "r_weight" in self.module else self.real
        return [convert(layer), *self.optional("bias")]


def _converted(
    net: Net, state: Mapping[str, Any], names: Mapping[str, str] | None, orders: _Orders
) -> Iterator[tuple[Node, list[Blob], list[Array]]]:
    """The values for each layer's blobs. They are only moved about and negated."""
    modules = modules_of(state)
    for index, module in list(pairs(net, modules, names or {}, list(state))):
        node = net.graph.nodes[index]
        blobs = list(net.layers[index].blobs)
        if scales_norm(net, index + 1):
            blobs += net.layers[index + 1].blobs
        with at_place(f'module "{module}", for layer "{node.name}"'):
            converter = _Converter(
                modules[module], orders.of(node.bottom[0]), orders.of(node.top[0]), blobs[0].shape
            )
            arrays = converter.blobs(node.param)
            weights.match_blobs([weights.Stored(values) for values in arrays], blobs)
        yield node, blobs, arrays


def torch_weights_of(
    net: Net, like: Mapping[str, Any], names: Mapping[str, str] | None = None
) -> dict[str, Array]:
    """A state dict of arrays with a net's weights: the reverse of load_torch_weights.

    `like` is the model's state dict, which gives the keys, the shapes and any values that the net
    has no place for, such as counts of batches.
    """
    state = {key: np.asarray(values).copy() for key, values in like.items()}
    # Loading the elements' numbers shows where each one goes, and with which sign.
    ends = np.cumsum([1, *(values.size for values in state.values())])
    spans = dict(zip(state, map(np.arange, ends, ends[1:]), strict=True))
    numbers = {key: span.reshape(state[key].shape) for key, span in spans.items()}
    found, is_found = np.zeros(ends[-1], np.float32), np.zeros(ends[-1], bool)
    for node, blobs, arrays in _converted(net, numbers, names, _Orders(net)):
        values = [np.array(blob.read()).ravel() for blob in blobs]
        for first in _STATISTICS.get(node.type, ()):
            if not (batches := values[first + 2][0]):
                raise Error(f'layer "{node.name}" has seen no batch, so it has no statistics')
            values[first : first + 2] = [sums / batches for sums in values[first : first + 2]]
        for own, array in zip(values, arrays, strict=True):
            places = np.abs(array).astype(np.int64).ravel()
            found[places], is_found[places] = np.sign(array).ravel() * own, True
    for key, span in spans.items():
        if is_found[span].all():
            state[key] = found[numbers[key]]
    return state


def load_torch_weights(
    net: Net, state: Mapping[str, Any], names: Mapping[str, str] | None = None
) -> dict[str, Array]:
    """Fill a net from a state dict of arrays. Nothing changes unless every layer is filled.

    `names` gives the layer for a module. Any other module goes to the layer of the same name, or
    else to the first one left of its kind. Returns an index for each input and output whose
    channels are in another order than PyTorch's: `ours == theirs[:, index]`.
    """
    orders, assignments = _Orders(net), []
    for node, blobs, arrays in _converted(net, state, names, orders):
        for first in _STATISTICS.get(node.type, ()):
            sums = [_BATCHES * values for values in arrays[first : first + 2]]
            arrays[first : first + 3] = [*sums, np.full(1, _BATCHES)]
        assignments += weights.match_blobs([weights.Stored(values) for values in arrays], blobs)
    weights.assign(assignments)

    sliced = [blob for node in net.graph.nodes if _may_move_channels(node) for blob in node.bottom]
    ends = [net.graph.blob_names.index(name) for name in net.inputs + net.outputs] + sliced
    changed = {net.graph.blob_names[blob]: orders.of(blob) for blob in ends if orders.changes(blob)}
    if changed:
        log.warning(
            "These blobs have interleaved channels where PyTorch has blocks: %s", ", ".join(changed)
        )
    return changed
