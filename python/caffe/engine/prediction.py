"""Finds the part of a test net that predicts: from its inputs to what its loss was given."""

from collections.abc import Iterable, Sequence

from caffe.proto import Message, caffe_pb2

# They judge predictions without being losses, and higher is better.
METRICS = ("Accuracy", "IoU", "PSNR")
# Their bottoms after the first may be lengths or masks.
SEQUENCE_TYPES = {
    "MultiHeadAttention",
    "QuaternionGRU",
    "QuaternionLSTM",
    "QuaternionRNN",
    "SequenceMean",
}

_ACTIVATIONS = {
    "SoftmaxWithLoss": "Softmax",
    "SigmoidCrossEntropyLoss": "Sigmoid",
    "Accuracy": "Softmax",
}
# A loss that is built from ordinary layers ends in these.
_LOSS_PARTS = ("AbsVal", "Flatten", "Power", "Reduction", "Reshape")


def copied(layer: Message) -> Message:
    (copy := caffe_pb2.LayerParameter()).CopyFrom(layer)
    return copy


def is_loss(layer: Message) -> bool:
    return bool(layer.type.endswith("Loss") or any(layer.loss_weight))


def is_lower_better(layer: Message) -> bool | None:
    """For its top, or None if the layer does not show it."""
    return False if layer.type in METRICS else is_loss(layer) or None


def weight_of_loss(layer: Message) -> float:
    return float(max(map(abs, layer.loss_weight), default=is_loss(layer)))


def needed_for(layers: Sequence[Message], blobs: Iterable[str]) -> list[Message]:
    """Copies of the layers that these blobs depend on. An Input loses its other tops."""
    needed, kept = set(blobs), []
    for layer in map(copied, reversed(layers)):
        if not needed.intersection(layer.top):
            continue
        needed.update(layer.bottom)
        shapes = layer.input_param.shape
        for index in reversed(range(len(layer.top))) if layer.type == "Input" else ():
            if layer.top[index] not in needed:
                del layer.top[index]
                del shapes[index : index + (len(shapes) > 1)]
        del layer.loss_weight[:]
        kept.append(layer)
    return kept[::-1]


def outputs_of(layers: Sequence[Message]) -> list[str]:
    unread: dict[str, None] = {}
    for layer in layers:
        for bottom in layer.bottom:
            unread.pop(bottom, None)
        unread |= dict.fromkeys(layer.top)
    return list(unread)


def _given_to(loss: Message, earlier: Sequence[Message]) -> list[str]:
    """A prediction has passed through more layers than the target that it is compared with."""
    if loss.type in (*_ACTIVATIONS, *METRICS):
        return [loss.bottom[0]]
    depths: dict[str, int] = {}
    for layer in earlier:
        depth = 1 + max((depths[bottom] for bottom in layer.bottom), default=0)
        depths |= dict.fromkeys(layer.top, depth)
    for layer in reversed(earlier) if loss.type in _LOSS_PARTS else ():
        if loss.type in _LOSS_PARTS and loss.bottom[0] in layer.top:
            loss = layer
    if len(loss.bottom) < 2:
        return []  # a penalty
    deepest = max(depths[bottom] for bottom in loss.bottom)
    return [bottom for bottom in loss.bottom if depths[bottom] == deepest]


def predictions(layers: Sequence[Message]) -> dict[str, Message]:
    """The blobs that the weightiest losses were given, or else the metrics, with each judge."""
    judges = [
        (weight_of_loss(layer) if is_loss(layer) else -1, layer, given)
        for index, layer in enumerate(layers)
        if (is_loss(layer) or layer.type in METRICS) and (given := _given_to(layer, layers[:index]))
    ]
    most = max((weight for weight, *_ in judges), default=0)
    return {blob: layer for weight, layer, given in judges if weight == most for blob in given}


def activation_for(judge: Message, blob: str) -> Message | None:
    """The layer that turns a loss's scores into probabilities."""
    if judge.type not in _ACTIVATIONS:
        return None
    name = f"{blob}_prob"
    layer = caffe_pb2.LayerParameter(
        name=name, type=_ACTIVATIONS[judge.type], bottom=[blob], top=[name]
    )
    axis = (judge.accuracy_param if judge.type == "Accuracy" else judge.softmax_param).axis
    if axis != layer.softmax_param.axis:
        layer.softmax_param.axis = axis
    return layer


def predicting(layers: Sequence[Message]) -> tuple[list[Message], list[str]]:
    """The layers and their outputs. A net without a loss keeps all its outputs."""
    if not (judged := predictions(layers)):
        return needed_for(layers, outputs := outputs_of(layers)), outputs
    kept, outputs = needed_for(layers, judged), []
    for blob, judge in judged.items():
        kept += filter(None, [activation := activation_for(judge, blob)])
        source = next(layer for layer in reversed(kept) if blob in layer.top)
        if activation and judge.type == "Accuracy" and source.type == "Softmax":
            kept.pop()
            activation = None
        outputs.append(activation.top[0] if activation else blob)
    if unused := [top for top in outputs_of(kept) if top not in outputs]:
        kept.append(caffe_pb2.LayerParameter(name="unused", type="Silence", bottom=unused))
    return kept, outputs
