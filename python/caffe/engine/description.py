"""Turns a NetParameter into the list of layers that runs: filtered by state, with its splits."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from caffe import _core
from caffe._core import Error
from caffe.engine import forks, rpn
from caffe.engine.prediction import METRICS
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block, read_text
from caffe.proto.upgrade import upgrade_net
from caffe.support.errors import at_place, suggestion
from caffe.support.files import StrPath

_PLAIN_LOSSES = ("ContrastiveLoss", "EuclideanLoss", "HingeLoss", "MultinomialLogisticLoss")
_LABELLED_LOSSES = ("InfogainLoss", "SigmoidCrossEntropyLoss", "SoftmaxWithLoss")
_COMPARISONS = ("GeodesicLoss", "L1Loss")

# A block, the fields that count (or all), what takes them, and the types that do not.
_ONLY_FOR: tuple[tuple[str, tuple[str, ...], str, tuple[str, ...]], ...] = (
    ("transform_param", (), "Data and ImageData", ("DummyData", "HDF5Data", "Input", "MemoryData")),
    (
        "loss_param",
        ("ignore_label",),
        ", ".join(_LABELLED_LOSSES),
        METRICS + _PLAIN_LOSSES + _COMPARISONS,
    ),
    (
        "loss_param",
        ("normalization",),
        ", ".join(_LABELLED_LOSSES + _COMPARISONS),
        METRICS + _PLAIN_LOSSES,
    ),
    (
        "accuracy_param",
        ("ignore_label",),
        "Accuracy",
        ("IoU", "PSNR", *_LABELLED_LOSSES, *_PLAIN_LOSSES, *_COMPARISONS),
    ),
    ("recurrent_param", (), "LSTM and RNN", ("QuaternionGRU", "QuaternionLSTM", "QuaternionRNN")),
    ("quaternion_recurrent_param", (), "the quaternion layers", ("LSTM", "RNN")),
    ("convolution_param", ("output_padding", "product"), "convolutions", ("Im2col",)),
)


@dataclass
class PlacedLayer:
    param: Message
    place: str
    is_inserted: bool = False


class Description:
    """A NetParameter, upgraded in place, and where each of its layers was written."""

    def __init__(self, param: Message, origin: Block) -> None:
        self.param, self.origin = param, origin
        with at_place(origin):
            self._blocks = [origin.child(*where) for where in upgrade_net(param)]

    @staticmethod
    def read(path: StrPath) -> "Description":
        try:
            origin = read_text(path, param := caffe_pb2.NetParameter())
        except Error as error:
            # An unknown field is often the first sign of layers from another fork.
            fields = re.findall(r'has no field "(\w+)"', str(error))
            error = Error(f"{error}{forks.origins(fields)}") if fields else error
            with contextlib.suppress(Error):
                read_text(path, param := caffe_pb2.NetParameter(), allow_unknown_field=True)
                if unknown := _unknown_types(param.layer):
                    error = Error(f"{error}. {_needs(unknown)}")
            raise error from None
        return Description(param, origin)

    def state(self, phase: int, level: int | None, stages: Iterable[str] | None) -> Message:
        state = caffe_pb2.NetState()
        state.CopyFrom(self.param.state)
        state.MergeFrom(caffe_pb2.NetState(phase=phase, level=level, stage=stages))
        return state

    def layers(self, state: Message) -> list[PlacedLayer]:
        return _insert_splits(self.included(state))

    def included(self, state: Message) -> list[PlacedLayer]:
        placed = [
            PlacedLayer(layer, f'{block}: layer "{layer.name}"')
            for layer, block in zip(self.param.layer, self._blocks, strict=True)
        ]
        included = [layer for layer in placed if _is_included(layer, state)]
        if not included:
            phase = caffe_pb2.Phase.Name(state.phase)
            raise Error(f"{self.origin}: the net has no layers in phase {phase}")
        _check_names(included)
        for layer in included:
            _refuse_idle_settings(layer)
            with at_place(layer.place):
                layer.param = rpn.replace_missing(layer.param, state.phase)
        return included


def _meets(rule: Message, state: Message) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage).issubset(state.stage)
        and set(rule.not_stage).isdisjoint(state.stage)
    )


def _is_included(layer: PlacedLayer, state: Message) -> bool:
    include, exclude = layer.param.include, layer.param.exclude
    if include and exclude:
        raise Error(f"{layer.place}: give include rules or exclude rules, not both")
    if include:
        return any(_meets(rule, state) for rule in include)
    return not any(_meets(rule, state) for rule in exclude)


def may_run_in(layer: Message, phase: int) -> bool:
    """Judges by the phases in a layer's rules alone, for when no stage or level is known."""
    if any(rule.HasField("phase") and rule.phase == phase for rule in layer.exclude):
        return False
    return not layer.include or any(
        not rule.HasField("phase") or rule.phase == phase for rule in layer.include
    )


def _unknown_types(layers: Iterable[Message]) -> list[str]:
    return sorted({layer.type for layer in layers}.difference(_core.layer_types()))


def _needs(types: list[str]) -> str:
    return (
        f"The net needs layers that qcaffe does not have: {', '.join(types)}{forks.origins(types)}"
    )


def _check_names(layers: list[PlacedLayer]) -> None:
    unknown = _unknown_types(layer.param for layer in layers)
    tops: set[str] = set()
    for layer in layers:
        param = layer.param
        if param.type == "WindowData":
            raise Error(
                f"{layer.place}: WindowData is not supported. Crop the windows into a database"
            )
        if param.type in unknown:
            hint = (
                f". {_needs(unknown)}"
                if unknown[1:]
                else forks.origins(unknown) or suggestion(param.type, _core.layer_types())
            )
            raise Error(f'{layer.place}: unknown layer type "{param.type}"{hint}')
        for bottom in param.bottom:
            if bottom not in tops:
                hint = suggestion(bottom, tops)
                raise Error(f'{layer.place}: no earlier layer has a top named "{bottom}"{hint}')
        tops.update(param.top)


def _refuse_idle_settings(layer: PlacedLayer) -> None:
    """Caffe passes over these, although they ask for another result."""
    if layer.param.loss_param.label_smoothing and layer.param.type != "SoftmaxWithLoss":
        raise Error(f"{layer.place}: label_smoothing is for SoftmaxWithLoss")
    for block, fields, takers, others in _ONLY_FOR:
        if layer.param.type not in others:
            continue
        own = getattr(layer.param, block)
        for field, value in own.ListFields():
            if (not fields or field.name in fields) and (fields or value != field.default_value):
                raise Error(
                    f"{layer.place}: {layer.param.type} cannot apply {field.name} in {block}, "
                    f"which is for {takers}"
                )


def _insert_splits(layers: list[PlacedLayer]) -> list[PlacedLayer]:
    """Give each reader of a blob a copy of its own, under the names that Caffe uses."""
    params = [caffe_pb2.LayerParameter() for _ in layers]
    writers: dict[str, tuple[int, int]] = {}
    readers: dict[tuple[int, int], list[tuple[Message, int]]] = defaultdict(list)
    for index, (param, layer) in enumerate(zip(params, layers, strict=True)):
        param.CopyFrom(layer.param)
        for position, bottom in enumerate(param.bottom):
            readers[writers[bottom]].append((param, position))
        writers.update({top: (index, position) for position, top in enumerate(param.top)})

    result = []
    for index, (param, layer) in enumerate(zip(params, layers, strict=True)):
        result.append(PlacedLayer(param, layer.place))
        for position, top in enumerate(param.top):
            weight = param.loss_weight[position] if position < len(param.loss_weight) else 0
            users = readers[index, position]
            copies = len(users) + bool(weight)
            if copies < 2:
                continue
            name = f"{top}_{param.name}_{position}_split"
            tops = [f"{name}_{i}" for i in range(copies)]
            split = caffe_pb2.LayerParameter(name=name, type="Split", bottom=[top], top=tops)
            if weight:
                split.loss_weight.extend([weight] + [0] * len(users))
                param.loss_weight[position] = 0
            for (user, slot), copy in zip(users, tops[bool(weight) :], strict=True):
                user.bottom[slot] = copy
            result.append(PlacedLayer(split, layer.place, is_inserted=True))
    return result
