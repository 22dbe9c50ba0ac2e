"""What the builders of both papers' models share."""

from collections.abc import Callable, Sequence
from typing import Any

from caffe.models.images import Images
from caffe.net_spec import NetSpec, Top, layers
from caffe.proto import Message, caffe_pb2
from caffe.support.files import as_text

MOST_OWN_SIDE = 256

# Adds the layers from `net.data` to the class scores.
Classifier = Callable[[NetSpec], Top]


def keep_first_scores(net: NetSpec, top: Top, classes: int) -> Top:
    parts: tuple[Top, Top] = layers.Slice(top, slice_point=classes, ntop=2)
    net.scores, net.unused, net.silence = *parts, layers.Silence(parts[1], ntop=0)
    return parts[0]


def data_layers(
    images: Images, batches: Sequence[int], transforms: Sequence[dict[str, Any]]
) -> list[NetSpec]:
    """For training and for testing. The transforms are for pixels from 0 to 255."""
    nets = [NetSpec(), NetSpec()]
    for phase, net in enumerate(nets):
        net.data, net.label = layers.Data(
            source=as_text(images.sources[phase]),
            batch_size=batches[phase],
            transform_param=_in_range(transforms[phase], images),
            include={"phase": phase},
            ntop=2,
            **({"shuffle": True} if phase == caffe_pb2.TRAIN else {}),
            **({"validation": images.validation} if images.validation else {}),
        )
    return nets


def _in_range(transform: dict[str, Any], images: Images) -> dict[str, Any]:
    if images.channels == 1 and not images.is_named:
        transform = transform | {"force_gray": True}
    if not images.white:
        return transform | {"scale": 1, "mean_value": images.mean, "std_value": images.deviation}
    if (factor := 255 / images.white) == 1:
        return transform
    means = [mean / factor for mean in transform["mean_value"]]
    return transform | {"scale": transform.get("scale", 1) * factor, "mean_value": means}


def input_size(images: Images, stated: int | None, usual: int) -> tuple[int, int]:
    """The images' own, if they have one that is not too large."""
    if not stated and images.size and max(images.size) <= MOST_OWN_SIDE:
        return images.size
    return stated or usual, stated or usual


def test_passes(images: Images, batch: int) -> int:
    """Either way, a test sees each image once."""
    return 0 if images.counts[1] % batch else images.counts[1] // batch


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
    param = net.to_proto()
    param.require_trained_layers = True
    return param


def solver(**settings: Any) -> Message:
    return caffe_pb2.SolverParameter(
        net="train_test.prototxt",
        paths_from_solver_folder=True,
        momentum=0.9,
        display=100,
        snapshot_prefix="snapshots/model",
        **settings,
    )
