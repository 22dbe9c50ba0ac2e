"""The TEST net, preprocessing and class names that trained weights carry with them."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from google.protobuf.message import DecodeError

from caffe._core import Error
from caffe.data import sources
from caffe.engine import prediction
from caffe.engine.description import Description, may_run_in
from caffe.engine.graph import Node
from caffe.engine.weights import TRAINED_IN_HDF5, by_parameter_name
from caffe.proto import Message, caffe_pb2
from caffe.proto.fields import read_field
from caffe.proto.files import Block
from caffe.support.files import StrPath
from caffe.support.hdf5 import is_hdf5, open_hdf5

if TYPE_CHECKING:
    from caffe.engine.net import Net

# Settings that do not change what a trained net predicts.
_FOR_TRAINING = (
    "blobs", "dropout_param", "engine", "exclude", "include", "loss_weight", "name",
    "moving_average_fraction", "param", "propagate_down",
)  # fmt: skip


def _sources(net: "Net") -> list[Node]:
    starts = [node for node in net.graph.nodes if not node.bottom and not node.blobs]
    return [node for node in starts if node.type != "DummyData"] or starts


def _as_input(node: Node, net: "Net") -> Message:
    layer = caffe_pb2.LayerParameter(name=node.name, type="Input")
    for top, name in zip(node.top, node.param.top, strict=True):
        if not name.endswith(sources.MIXTURE_SUFFIX):
            layer.top.append(name)
            layer.input_param.shape.add(dim=net.graph.blobs[top].shape)
    return layer


def _test_layers(net: "Net") -> list[Message]:
    """Also of a TRAIN net, whose sources then stand in for the test's."""
    inputs = [_as_input(node, net) for node in _sources(net)]
    fed = {top for layer in inputs for top in layer.top}
    rest = (x for x in net.description.param.layer if x.bottom or fed.isdisjoint(x.top))
    (state := caffe_pb2.NetState()).CopyFrom(net.state)
    state.phase = caffe_pb2.TEST
    whole = caffe_pb2.NetParameter(layer=[*inputs, *rest])
    layers = [x.param for x in Description(whole, Block(net.name)).included(state)]
    for layer in layers:
        for field in ("include", "exclude", "blobs"):
            layer.ClearField(field)
    return layers


def _without_side_heads(layers: list[Message], weighted: set[str]) -> Iterator[Message]:
    """Leaves out what writes files, and what needs weights that the prediction does not."""
    predicting = {layer.name for layer in prediction.predicting(layers)[0]}
    lost: set[str] = set()
    for layer in layers:
        is_idle = layer.name in weighted or (not layer.bottom and layer.type != "Input")
        if (is_idle and layer.name not in predicting) or lost.intersection(layer.bottom):
            lost.update(layer.top)
        elif layer.type != "HDF5Output":
            yield layer


def _test_transform(node: Node, net: "Net") -> Message:
    twins = (
        layer
        for layer in net.description.param.layer
        if layer.top[:1] == node.param.top[:1] and may_run_in(layer, caffe_pb2.TEST)
    )
    is_test = net.graph.phase == caffe_pb2.TEST
    layer = prediction.copied(node.param if is_test else next(twins, node.param))
    sources.find_beside(layer, net.description.origin.file)
    return sources.for_tests(layer.transform_param)


def describe(net: "Net") -> Message | None:
    """A TrainedModel, unless this is a TRAIN net whose description has no TEST net."""
    try:
        layers = list(_without_side_heads(_test_layers(net), set(net.params)))
    except Error:
        return None
    model = caffe_pb2.TrainedModel(net={"name": net.name, "layer": layers})
    colour = "RGB"
    for node in _sources(net):
        if records := net.runner.records.get(node.index):
            steps = sources.preprocessing(node.param, _test_transform(node, net), records)
            model.preprocessing.extend(steps)
            model.class_name[:] = model.class_name[:] or sources.facts_of(records).classes
            colour = "BGR" if records.colour.name == "BGR" else colour
    for layer in model.net.layer:
        own = layer.to_quaternion_param
        if layer.type == "ToQuaternion" and colour == "BGR" and not own.HasField("channel_order"):
            own.channel_order = own.BGR
    return model


def to_save(net: "Net") -> Message | None:
    """A test layer that shares its weights under another name than the net's gets a copy."""
    if net.trained is None:
        return None
    (model := caffe_pb2.TrainedModel()).CopyFrom(net.trained)
    shared = by_parameter_name(net.graph)
    for layer in (layer for layer in model.net.layer if layer.name not in net.params):
        for values in (shared[spec.name].read() for spec in layer.param if spec.name in shared):
            layer.blobs.add(shape={"dim": values.shape}, data=values.ravel().tolist())
    return model


def read(path: StrPath) -> Message | None:
    """Without reading the weights."""
    if is_hdf5(path):
        with open_hdf5(path) as file:
            content = file[TRAINED_IN_HDF5][()].tobytes() if TRAINED_IN_HDF5 in file else None
    else:
        number = caffe_pb2.NetParameter.DESCRIPTOR.fields_by_name["trained"].number
        content = read_field(path, number)
    try:
        return None if content is None else caffe_pb2.TrainedModel.FromString(content)
    except DecodeError:
        raise Error(f"{path} is damaged") from None


def _settings(message: Message) -> dict[str, Any]:
    found = {
        field.name: _settings(value) if field.message_type and not field.is_repeated else value
        for field, value in message.ListFields()
        if field.name not in _FOR_TRAINING
        and not field.name.endswith("filler")
        and value != field.default_value
    }
    return {name: value for name, value in found.items() if value != {}}


def _acting(layers: Sequence[Message], blobs: Sequence[str]) -> dict[str, Message]:
    return {
        layer.name: layer
        for layer in prediction.needed_for(layers, blobs)
        if layer.type != "Input" and not ("Dropout" in layer.type and layer.top == layer.bottom)
    }


def _difference(model: Message, layers: Sequence[Message]) -> str | None:
    """The first way in which these layers would predict otherwise than the trained ones."""
    blobs = list(prediction.predictions(model.net.layer)) or prediction.outputs_of(model.net.layer)
    trained, own = _acting(model.net.layer, blobs), _acting(layers, blobs)
    for name in (name for name in trained if name in own):
        if trained[name].type != own[name].type:
            return (
                f'layer "{name}" was a {trained[name].type} there, and is a {own[name].type} here'
            )
    for name in own | trained:
        if name not in own or name not in trained:
            where = "only here" if name in own else "only there"
            return f'the {(own | trained)[name].type} layer "{name}" is {where}'
        del own[name].top[len(trained[name].top) :]  # more tops only report
        theirs, ours = _settings(trained[name]), _settings(own[name])
        if fields := [field for field in theirs | ours if theirs.get(field) != ours.get(field)]:
            return f'the {own[name].type} layer "{name}" had another {fields[0]} there'
    return None if list(own) == list(trained) else "the layers ran in another order there"


def require_same_layers(path: StrPath, description: Description, state: Message) -> None:
    layers = [placed.param for placed in description.included(state)]
    if (model := read(path)) and (difference := _difference(model, layers)):
        raise Error(
            f"{description.origin} is not the net that {path} was trained as: {difference}. "
            "caffe.load needs only the weights. To use this net all the same, remove its line "
            "require_trained_layers"
        )
