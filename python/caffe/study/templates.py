"""Fits a design's net and solver to the study's data."""

import math

from caffe._core import Error
from caffe.engine.description import may_run_in
from caffe.proto import Message, caffe_pb2
from caffe.study.data import StudyData


def data_layers(net: Message, phase: int) -> list[Message]:
    """The Data layers that a phase reads."""
    return [layer for layer in net.layer if layer.type == "Data" and may_run_in(layer, phase)]


def read_from(layer: Message, source: str, phase: int) -> None:
    layer.data_param.source = source
    # Class folders and many arrays come sorted by label.
    if phase == caffe_pb2.TRAIN and not layer.data_param.HasField("shuffle"):
        layer.data_param.shuffle = True


def file_fields(net: Message) -> list[tuple[Message, str]]:
    """The messages and fields that name a file which the net reads."""
    for layer in net.layer:
        if layer.data_param.validation:
            raise Error(f'layer "{layer.name}": in a study, validation is a key of the design')
        if layer.type in ("HDF5Data", "ImageData"):
            raise Error(
                f'layer "{layer.name}": a study gives its nets their data, through Data layers'
            )
    fields = (("transform_param", "mean_file"), ("infogain_loss_param", "source"))
    found = ((getattr(layer, block), name) for layer in net.layer for block, name in fields)
    return [(message, name) for message, name in found if getattr(message, name)]


def batch_size(net: Message, phase: int) -> int:
    layers = data_layers(net, phase)
    if len(layers) != 1 or not layers[0].data_param.batch_size:
        raise Error(
            f"the net needs one Data layer with a batch_size in phase {caffe_pb2.Phase.Name(phase)}"
        )
    return int(layers[0].data_param.batch_size)


def epoch_length(solver: Message, net: Message, data: StudyData) -> int:
    images = batch_size(net, caffe_pb2.TRAIN) * max(int(solver.iter_size), 1)
    return math.ceil(data.size("train") / images)


def fit_schedule(solver: Message, net: Message, data: StudyData, epochs: int) -> None:
    """Set the run's length. Without a policy, the rate is cut tenfold at 70% and 90% of it."""
    solver.max_iter = length = epochs * epoch_length(solver, net, data)
    if not solver.lr_policy:
        solver.MergeFrom(
            caffe_pb2.SolverParameter(
                lr_policy="multistep", gamma=0.1, stepvalue=[length * 7 // 10, length * 9 // 10]
            )
        )
