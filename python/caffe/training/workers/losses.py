"""How a net's values depend on the size of its batch.

Gradients are averaged over the workers. That gives the whole batch's for a loss that is a mean over
the items, but one that is their sum has to weigh as many times more as there are workers.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum

from caffe.engine.description import Description
from caffe.engine.net_source import description_of
from caffe.proto import Message, caffe_pb2

_NORMALISING = ("SoftmaxWithLoss", "SigmoidCrossEntropyLoss", "InfogainLoss")


class Kind(IntEnum):
    """A layer's top is of the last of its bottoms' kinds, unless it reduces the batch."""

    SAME = 0  # for any batch
    MEAN = 1
    SUM = 2
    ITEMS = 3


def _kind(layer: Message, top: int, given: Kind) -> Kind:
    if not layer.bottom:
        return Kind.SAME if layer.type == "Parameter" else Kind.ITEMS
    if given != Kind.ITEMS:
        return given
    if layer.type == "Reduction" and (own := layer.reduction_param).axis == 0:
        return Kind.MEAN if own.operation == own.MEAN else Kind.SUM
    if layer.type in _NORMALISING and top == 0:
        is_sum = layer.loss_param.normalization == caffe_pb2.LossParameter.NONE
        return Kind.SUM if is_sum else Kind.MEAN
    is_loss = layer.type.endswith("Loss") and top == 0
    is_own_loss = layer.type == "Python" and any(layer.loss_weight[top : top + 1])
    return Kind.MEAN if is_loss or is_own_loss or layer.type == "Accuracy" else given


def _kinds_of_tops(layers: Iterable[Message]) -> Iterator[tuple[Message, list[Kind]]]:
    known: dict[str, Kind] = {}
    for layer in layers:
        given = max((known.get(name, Kind.ITEMS) for name in layer.bottom), default=Kind.SAME)
        own = [_kind(layer, top, given) for top in range(len(layer.top) or 1)]
        known.update(zip(layer.top, own, strict=False))
        yield layer, own


def kinds(layers: Iterable[Message]) -> dict[str, Kind]:
    return {
        name: kind
        for layer, own in _kinds_of_tops(layers)
        for name, kind in zip(layer.top, own, strict=False)
    }


def with_sums_weighted(description: Description, state: Message, workers: int) -> Description:
    description = description_of(description.param, description.origin)
    for layer, own in _kinds_of_tops(placed.param for placed in description.included(state)):
        if own[0] == Kind.SUM and layer.type in _NORMALISING and not layer.loss_weight:
            layer.loss_weight.extend([1, 0][: len(own)])
        for top, kind in enumerate(own[: len(layer.loss_weight)]):
            layer.loss_weight[top] *= workers if kind >= Kind.SUM else 1
    return description
