"""A net as the exporters see it: from inputs to outputs, with its weights and shapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from numpy.typing import NDArray

from caffe import _core
from caffe._core import Blob, ColourOrder, Error
from caffe.data.sources import open_records
from caffe.engine import device
from caffe.engine.description import Description
from caffe.engine.net import TEST, Net
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block
from caffe.support.errors import at_place
from caffe.support.files import StrPath
from caffe.support.logs import log

Array = NDArray[Any]
Shape = tuple[int, ...]

_ACTIVATIONS_OF_LOSSES = {"SoftmaxWithLoss": "Softmax", "SigmoidCrossEntropyLoss": "Sigmoid"}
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

    @property
    def inputs(self) -> list[str]:
        return [top for x in self.layers if x.param.type == "Input" for top in x.param.top]

    def names(self) -> Names:
        return Names(n for x in self.layers for n in (x.param.name, *x.param.top))


def check_size(arrays: Iterable[Array]) -> None:
    if (size := 4 * sum(array.size for array in arrays)) >= MOST_BYTES:
        raise Error(f"the weights take {size >> 20} MiB, over the format's limit of 2 GiB")


def _as_input(layer: Message, item_shape: Sequence[int]) -> ColourOrder:
    """Turn a data layer into an Input for its images, and return their colour order."""
    colour, crop = ColourOrder.UNKNOWN, layer.transform_param.crop_size
    if not item_shape:
        try:
            records = open_records(layer, False, _core.cpu_backend())
        except Error as error:
            raise Error(f"{error}. Without the data, give its shape as --input-shape") from None
        colour = records.colour
        item_shape = [records.shape[0], *(crop or n for n in records.shape[1:])]
    if layer.HasField("transform_param"):
        log.warning(
            'The export takes images that have been through the transform of "%s"', layer.name
        )
    shape = {"shape": [{"dim": [1, *item_shape]}]}
    layer.CopyFrom(
        caffe_pb2.LayerParameter(
            name=layer.name, type="Input", top=layer.top[:1], input_param=shape
        )
    )
    return colour if item_shape[0] == 3 else ColourOrder.RGB


def without_training(
    description: Description, state: Message, item_shape: Sequence[int]
) -> list[tuple[Message, str]]:
    """Data layers become inputs, and whatever needs labels gives its predictions or goes."""
    kept, labels, colour = [], set[str](), ColourOrder.RGB
    for placed in description.included(state):
        layer = placed.param
        if layer.type in ("Data", "ImageData"):
            labels.update(layer.top[1:])
            with at_place(placed.place):
                colour = _as_input(layer, item_shape)
        elif layer.type in _ACTIVATIONS_OF_LOSSES:
            layer.type = _ACTIVATIONS_OF_LOSSES[layer.type]
            layer.top[:] = [f"{layer.bottom[0]}_prob"]
            del layer.bottom[1:]
        elif (
            layer.type == "Accuracy"
            or layer.type.endswith("Loss")
            or labels.intersection(layer.bottom)
        ):
            labels.update(layer.top)
            continue
        elif not layer.bottom and layer.type not in ("Input", "Parameter"):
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
        for field in ("include", "exclude", "loss_weight", "propagate_down", "loss_param", "phase"):
            layer.ClearField(field)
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


def _for_inference(
    description: Description, state: Message, item_shape: Sequence[int]
) -> list[tuple[Message, str]]:
    """Also keeps the constants that a DummyData layer gives beside real inputs, and no writers."""
    params = description.param.layer
    has_inputs = any(param.type in ("Input", "Data", "ImageData") for param in params)
    constants = [
        param
        for param in params
        if param.type == "DummyData"
        and has_inputs
        and all(filler.type == "constant" for filler in param.dummy_data_param.data_filler)
    ]
    for param in constants:
        param.type = "Parameter"  # which is let through
    kept = without_training(description, state, item_shape)
    for param in constants:
        param.type = "DummyData"
    for param, _ in kept:
        if param.type == "HDF5Output":
            param.type = "Silence"
            param.ClearField("hdf5_output_param")
    return kept


def deploy(
    model: StrPath,
    weight_files: Sequence[StrPath],
    item_shape: Sequence[int],
    level: int | None,
    stages: Sequence[str],
) -> Deployed:
    description = Description.read(model)
    state = description.state(TEST, level, stages)
    kept = _for_inference(description, state, item_shape)
    param = caffe_pb2.NetParameter(layer=[layer for layer, _ in kept])
    net = on_the_cpu(Description(param, Block(str(model))), state)
    for file in weight_files:
        net.copy_from(file)
    net.advice.require_complete(weight_files, is_trained=False)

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
            shape, axis = layer.bottom_shapes[0], layer.param.inner_product_param.axis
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
