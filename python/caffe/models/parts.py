"""What the builders of both papers' models share."""

from collections.abc import Callable, Sequence
from typing import Any

from caffe.net_spec import NetSpec, Top, layers
from caffe.proto import Message, caffe_pb2

# Adds the layers from `net.data` to the class scores.
Classifier = Callable[[NetSpec], Top]


def keep_first_scores(net: NetSpec, top: Top, classes: int) -> Top:
    parts: tuple[Top, Top] = layers.Slice(top, slice_point=classes, ntop=2)
    net.scores, net.unused, net.silence = *parts, layers.Silence(parts[1], ntop=0)
    return parts[0]


def data_layer(phase: int, source: str, batch: int, transform: dict[str, Any]) -> NetSpec:
    net = NetSpec()
    net.data, net.label = layers.Data(
        source=source,
        batch_size=batch,
        transform_param=transform,
        include={"phase": phase},
        ntop=2,
        **({"shuffle": True} if phase == caffe_pb2.TRAIN else {}),
    )
    return net


def train_test_net(
    training: NetSpec, testing: NetSpec, classifier: Classifier, top_five: bool = False
) -> Message:
    """From the two phases' data layers."""
    net, in_tests = training, {"phase": caffe_pb2.TEST}
    scores = classifier(net)
    net.accuracy = layers.Accuracy(scores, net.label, include=in_tests)
    if top_five:
        net.top5 = layers.Accuracy(scores, net.label, top_k=5, include=in_tests)
    net.loss = layers.SoftmaxWithLoss(scores, net.label)
    param = net.to_proto()
    param.layer.insert(1, testing.to_proto().layer[0])
    return param


def deploy_net(image_shape: Sequence[int], classifier: Classifier) -> Message:
    net = NetSpec()
    net.data = layers.Input(shape={"dim": [1, *image_shape]})
    net.prob = layers.Softmax(classifier(net))
    return net.to_proto()


def solver(**settings: Any) -> Message:
    return caffe_pb2.SolverParameter(
        net="train_test.prototxt",
        paths_from_solver_folder=True,
        momentum=0.9,
        display=100,
        snapshot_prefix="snapshots/model",
        **settings,
    )
