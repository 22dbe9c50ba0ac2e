"""Turns a NetParameter into the list of layers that runs: filtered by state, with its splits."""

from collections import defaultdict
from dataclasses import dataclass

from caffe import _core
from caffe._core import Error
from caffe.errors import suggestion
from caffe.files import StrPath
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block, read_text


@dataclass
class PlacedLayer:
    param: Message
    place: str


@dataclass
class Description:
    param: Message
    origin: Block

    @staticmethod
    def read(path: StrPath) -> "Description":
        param = caffe_pb2.NetParameter()
        return Description(param, read_text(path, param))

    def layers(self, state: Message) -> list[PlacedLayer]:
        if self.param.layers or self.param.input:
            raise Error(f"{self.origin}: the older `layers` and `input` fields are not supported")
        placed = [
            PlacedLayer(layer, f'{self.origin.child("layer", i)}: layer "{layer.name}"')
            for i, layer in enumerate(self.param.layer)
        ]
        included = [layer for layer in placed if _is_included(layer, state)]
        if not included:
            phase = caffe_pb2.Phase.Name(state.phase)
            raise Error(f"{self.origin}: the net has no layers in phase {phase}")
        _check_names(included)
        return _insert_splits(included)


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


def _check_names(layers: list[PlacedLayer]) -> None:
    types = set(_core.layer_types())
    names: set[str] = set()
    tops: set[str] = set()
    for layer in layers:
        param = layer.param
        if param.type not in types:
            hint = suggestion(param.type, types)
            raise Error(f'{layer.place}: unknown layer type "{param.type}"{hint}')
        if param.name in names:
            raise Error(f"{layer.place}: an earlier layer has the same name")
        for bottom in param.bottom:
            if bottom not in tops:
                hint = suggestion(bottom, tops)
                raise Error(f'{layer.place}: no earlier layer has a top named "{bottom}"{hint}')
        if param.name:
            names.add(param.name)
        tops.update(param.top)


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
            result.append(PlacedLayer(split, layer.place))
    return result
