"""Tells the losses of a net how mixup and cutmix have mixed its labels."""

from caffe._core import Error
from caffe.data.sources import MIXTURE_SUFFIX
from caffe.engine.description import Description
from caffe.engine.net_source import description_of
from caffe.proto import Message, caffe_pb2


def _mixes(layer: Message, phase: int) -> bool:
    own = layer.transform_param
    is_training = (layer.phase if layer.HasField("phase") else phase) == caffe_pb2.TRAIN
    return bool(is_training and (own.mixup_alpha or own.cutmix_alpha))


def wired(description: Description, state: Message) -> Description:
    """A source that mixes gets one more top, which each loss of its labels reads."""
    if not any(_mixes(layer, state.phase) for layer in description.param.layer):
        return description
    description, mixed = description_of(description.param, description.origin), set[str]()
    for placed in description.included(state):
        layer, labels = placed.param, mixed.intersection(placed.param.bottom)
        if _mixes(layer, state.phase) and not any(x.endswith(MIXTURE_SUFFIX) for x in layer.top):
            if len(layer.top) != 2:
                raise Error(f"{placed.place}: mixup and cutmix need two tops: images and labels")
            mixed.add(layer.top[1])
            layer.top.append(layer.top[1] + MIXTURE_SUFFIX)
        elif labels and layer.type == "SoftmaxWithLoss":
            layer.bottom.append(labels.pop() + MIXTURE_SUFFIX)
            layer.propagate_down.extend([False] * bool(layer.propagate_down))
        elif labels and layer.type not in ("Accuracy", "Silence"):
            raise Error(
                f"{placed.place}: {layer.type} cannot read labels that mixup or cutmix has mixed. "
                "Only SoftmaxWithLoss can learn from them"
            )
    return description
