"""Gives a net its data: a Data layer for each phase takes the place of its inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from caffe._core import Error
from caffe.data import arrays, sources
from caffe.engine.description import may_run_in
from caffe.engine.prediction import copied
from caffe.net_spec import assign_all
from caffe.proto import Message, caffe_pb2
from caffe.support.files import as_text

USUAL_BATCH = 64


def _feeders(net: Message) -> list[Message]:
    return [x for x in net.layer if x.type in ("Input", "MemoryData", "HDF5Data", *sources.TYPES)]


def inputs_of(net: Message) -> dict[str, Sequence[int] | None]:
    """The names of the training net's inputs, with their shapes if it states them."""
    found: dict[str, Sequence[int] | None] = {}
    for layer in (x for x in _feeders(net) if may_run_in(x, caffe_pb2.TRAIN)):
        shapes = layer.input_param.shape
        for index, top in enumerate(layer.top):
            found[top] = shapes[min(index, len(shapes) - 1)].dim if shapes else None
    if not found:
        raise Error("the net has no Input or Data layer to give the data to")
    return found


def by_name(names: Sequence[str], given: Sequence[Any]) -> dict[str, Any]:
    """Dicts name their arrays, and the others go to the remaining inputs in order."""
    named = {k: v for group in given if isinstance(group, Mapping) for k, v in group.items()}
    ordered = [array for array in given if not isinstance(array, Mapping)]
    rest = [name for name in names if name not in named]
    if named.keys() - set(names) or len(ordered) != len(rest):
        got = ", ".join([*named, *[f"{len(ordered)} without a name"] * bool(ordered)])
        raise Error(f"the net needs an array for each of {', '.join(names)}, but got {got}")
    named |= dict(zip(rest, ordered, strict=True))
    return {name: named[name] for name in names}


def gather(net: Message, given: Sequence[Any], classes: Sequence[str]) -> arrays.ArraySet:
    inputs = inputs_of(net)
    stated = [shape[1:] for shape in inputs.values() if shape]
    records = stated if len(stated) == len(inputs) else ()
    read = (sources.own_settings(x).source for x in net.layer if x.type in sources.TYPES)
    read_pictures = any(source and not arrays.is_source(source) for source in read)
    return arrays.gather(by_name(list(inputs), given), classes, records, read_pictures)


def bind(
    net: Message,
    training: str,
    testing: str | None,
    batch: int | None,
    transform: Mapping[str, Any],
) -> Message:
    """The sources are as a Data layer takes them. A Data layer of the net keeps its settings."""
    inputs, old, layers = inputs_of(net), _feeders(net), []
    stated = max((shape[0] for shape in inputs.values() if shape), default=0)
    for phase, source in ((caffe_pb2.TRAIN, training), (caffe_pb2.TEST, testing or training)):
        own = next((x for x in old if may_run_in(x, phase)), old[0])
        layer = caffe_pb2.LayerParameter(name=own.name, type="Data", top=list(inputs))
        layer.include.add(phase=phase)
        if own.type == "Data":
            layer.data_param.CopyFrom(own.data_param)
            layer.data_param.ClearField("validation")
        layer.transform_param.CopyFrom(own.transform_param)
        assign_all(layer.transform_param, transform)
        if phase == caffe_pb2.TEST:
            layer.transform_param.CopyFrom(sources.for_tests(layer.transform_param))
        usual = layer.data_param.batch_size or (stated if stated > 1 else USUAL_BATCH)
        layer.data_param.source, layer.data_param.batch_size = as_text(source), batch or usual
        layers.append(layer)
    (bound := caffe_pb2.NetParameter()).CopyFrom(net)
    del bound.layer[:]
    bound.layer.extend([*layers, *(copied(x) for x in net.layer if x not in old)])
    return bound
