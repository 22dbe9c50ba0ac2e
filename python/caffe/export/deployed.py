"""A net as the exporters see it: from inputs to outputs, with its weights and shapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from numpy.typing import NDArray

from caffe import _core
from caffe._core import Blob, ColourOrder, Error
from caffe.data import sources
from caffe.engine import device
from caffe.engine.description import Description
from caffe.engine.net import TEST, Net
from caffe.engine.net_source import NetSource, description_of
from caffe.engine.prediction import METRICS, SEQUENCE_TYPES, activation_for
from caffe.engine.weights import assign
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block
from caffe.support.errors import at_place
from caffe.support.files import StrPath
from caffe.support.logs import log

Array = NDArray[Any]
Shape = tuple[int, ...]

RECURRENT_TYPES = {"LSTM", "RNN"}
MOST_BYTES = 1 << 31  # of a protobuf message


class Names:
    """Hands out names that differ from each other."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def new(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            name = f"{wanted}_{(number := number + 1)}"
        self._taken.add(name)
        return name


@dataclass
class Layer:
    param: Message  # no top has the name of another
    place: str
    blobs: list[Array]
    bottom_shapes: list[Shape]
    top_shapes: list[Shape]
    index: int  # in the net's graph
    input_channels: int = 0  # that a fully connected layer sees, through any Flatten
    open_top_axes: Sequence[set[int]] = ()  # whose sizes are only examples

    def refuse(self, where: str, what: str = "") -> NoReturn:
        raise Error(f"{self.place}: {what or self.param.type} cannot be expressed in {where}")


@dataclass
class Deployed:
    name: str
    layers: list[Layer]
    outputs: list[str]
    net: Net
    blobs: dict[str, Blob]  # the net's, by the names that the layers here use
    about: dict[str, str] = field(default_factory=dict)

    @property
    def inputs(self) -> list[str]:
        return [top for x in self.layers if x.param.type == "Input" for top in x.param.top]

    def names(self) -> Names:
        return Names(n for x in self.layers for n in (x.param.name, *x.param.top))


def is_time_first(layer: Layer) -> bool:
    return any(getattr(own, "time_first", False) for _, own in layer.param.ListFields())


def check_size(arrays: Iterable[Array]) -> None:
    if (size := 4 * sum(array.size for array in arrays)) >= MOST_BYTES:
        raise Error(f"the weights take {size >> 20} MiB, over the format's limit of 2 GiB")


def _other_inputs(layer: Message, needed: set[str], has_data: bool) -> dict[str, Shape]:
    """The shape of an item of each such top. Without the data, they are taken for lengths."""
    places = {top: i for i, top in enumerate(layer.top) if i > 0 and top in needed}
    if not (places and has_data):
        return dict.fromkeys(places, ())
    shapes = sources.open_reader(layer, False).other_shapes
    return {top: tuple(shapes[i - 1]) for top, i in places.items()}


def _as_input(layer: Message, item_shape: Sequence[int], needed: set[str]) -> ColourOrder:
    """Turn a data layer into an Input for its images and any `needed` tops.

    Returns the images' colour order.
    """
    colour, crop = ColourOrder.UNKNOWN, layer.transform_param.crop_size
    has_data = not item_shape
    if not item_shape:
        try:
            records = sources.open_records(layer, False, _core.cpu_backend())
        except Error as error:
            raise Error(f"{error}. Without the data, give its shape as --input-shape") from None
        colour = records.colour
        item_shape = [*records.shape[:1], *(crop or n for n in records.shape[1:])]
    if layer.HasField("transform_param"):
        log.warning(
            'The export takes images that have been through the transform of "%s"', layer.name
        )
    items = {layer.top[0]: item_shape, **_other_inputs(layer, needed, has_data)}
    shapes = {"shape": [{"dim": [1, *item]} for item in items.values()]}
    layer.CopyFrom(
        caffe_pb2.LayerParameter(name=layer.name, type="Input", top=items, input_param=shapes)
    )
    return colour if [*item_shape[:1]] == [3] else ColourOrder.RGB


def _is_constant(layer: Message) -> bool:
    fillers = layer.dummy_data_param.data_filler
    return layer.type == "DummyData" and all(filler.type == "constant" for filler in fillers)


def without_training(
    description: Description, state: Message, item_shape: Sequence[int]
) -> list[tuple[Message, str]]:
    """Data layers become inputs, and whatever needs labels gives its predictions or goes."""
    kept, labels, colour = [], set[str](), ColourOrder.RGB
    has_inputs = any(x.type in ("Input", *sources.TYPES) for x in description.param.layer)
    included = description.included(state)
    needed = {b for x in included if x.param.type in SEQUENCE_TYPES for b in x.param.bottom[1:]}
    for placed in included:
        layer = placed.param
        if layer.type in sources.TYPES:
            labels.update(set(layer.top[1:]) - needed)
            sources.find_beside(layer, description.origin.file)
            with at_place(placed.place):
                colour = _as_input(layer, item_shape, needed)
        elif layer.type.endswith("Loss") and (own := activation_for(layer, layer.bottom[0])):
            own.name = layer.name
            layer = own
        elif (
            layer.type in METRICS
            or layer.type.endswith("Loss")
            or labels.intersection(layer.bottom)
        ):
            labels.update(layer.top)
            continue
        elif layer.type == "HDF5Output":
            layer = caffe_pb2.LayerParameter(name=layer.name, type="Silence", bottom=layer.bottom)
        elif not (
            layer.bottom
            or layer.type in ("Input", "Parameter")
            or (has_inputs and _is_constant(layer))
        ):
            raise Error(
                f"{placed.place}: {layer.type} cannot be exported. Put an Input layer in its place"
            )
        own = layer.to_quaternion_param
        if layer.type == "ToQuaternion" and not own.HasField("channel_order"):
            if colour == ColourOrder.UNKNOWN:
                raise Error(
                    f"{placed.place}: the images may be RGB or BGR. Give its channel_order, or "
                    "export a deploy net"
                )
            own.channel_order = own.BGR if colour == ColourOrder.BGR else own.RGB
        for name in ("include", "exclude", "loss_weight", "propagate_down", "loss_param", "phase"):
            layer.ClearField(name)
        kept.append((layer, placed.place))
    return kept


def _rename_versions(layers: list[Message]) -> dict[str, str]:
    """Give each in-place top a name of its own. An input keeps its name, or else the last top."""
    keeper = {top: layer for layer in layers for top in layer.top}
    keeper |= {top: layer for layer in layers if layer.type == "Input" for top in layer.top}
    names, current = Names(keeper), dict[str, str]()
    for layer in layers:
        layer.bottom[:] = [current[bottom] for bottom in layer.bottom]
        for top in layer.top:
            current[top] = top if keeper[top] is layer else names.new(f"{top}_{layer.name}")
        layer.top[:] = [current[top] for top in layer.top]
    return current


def on_the_cpu(description: Description, state: Message) -> Net:
    with device.using(_core.cpu_backend()):
        return Net.from_description(description, state, 0)


def _fill(net: Net, weights: Sequence[StrPath] | Net) -> None:
    if isinstance(weights, Net):
        for name, blobs in weights.params.items():
            assign([(own, x.read()) for own, x in zip(net.params[name], blobs, strict=True)])
        return
    for file in weights:
        net.copy_from(file)
    net.advice.require_complete(weights, is_trained=False)


def deploy(
    model: NetSource,
    weights: Sequence[StrPath] | Net,
    item_shape: Sequence[int],
    level: int | None,
    stages: Sequence[str],
) -> Deployed:
    description = description_of(model)
    state = description.state(TEST, level, stages)
    kept = without_training(description, state, item_shape)
    param = caffe_pb2.NetParameter(layer=[layer for layer, _ in kept])
    param.require_trained_layers = description.param.require_trained_layers
    _fill(net := on_the_cpu(Description(param, Block(description.origin.file)), state), weights)
    for layer, _ in kept:
        layer.ClearField("blobs")

    shapes = {name: blob.shape for name, blob in net.blobs.items()}
    nodes = [node for node in net.graph.nodes if not node.is_inserted]
    layers = [
        Layer(
            layer,
            place,
            [blob.data for blob in node.blobs],
            [shapes[n] for n in layer.bottom],
            [shapes[n] for n in layer.top],
            node.index,
        )
        for (layer, place), node in zip(kept, nodes, strict=True)
    ]
    for layer in layers:
        if layer.param.type in ("QFC", "PHM"):
            own = getattr(
                layer.param, "phm_param" if layer.param.type == "PHM" else "inner_product_param"
            )
            shape, axis = layer.bottom_shapes[0], own.axis
            unflattened = net.blobs[layer.param.bottom[0]].shape_before_flatten
            layer.input_channels = (unflattened if axis % len(shape) == 1 else shape)[
                axis % len(shape)
            ]
    current = _rename_versions([layer.param for layer in layers])
    blobs = {
        top: net.graph.blobs[index]
        for layer, node in zip(layers, nodes, strict=True)
        for top, index in zip(layer.param.top, node.top, strict=True)
    }
    outputs = [current[name] for name in net.outputs]
    return Deployed(description.param.name, layers, outputs, net, blobs)
