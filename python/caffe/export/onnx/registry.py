"""Each layer type's export, or the reason that it has none."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from caffe.export.onnx.nodes import Tensor

# Takes the Nodes, the Layer and a Tensor for each bottom, and gives the tops.
Export = Callable[..., Tensor | Sequence[Tensor]]
_Export = TypeVar("_Export", bound=Export)

EXPORTS: dict[str, Export] = {}
# For the types whose tops have a size that depends on the data: its axis.
COUNTED_AXES: dict[str, int] = {}

REASONS = {
    "Python": "its code runs only in Python",
    "HDF5Output": "it only writes a file, so it is dropped",
    **dict.fromkeys(("Data", "ImageData"), "it reads files, so it becomes an input"),
    **dict.fromkeys(("HDF5Data", "MemoryData"), "it feeds the net, as an Input layer would"),
    **dict.fromkeys(
        ("SigmoidCrossEntropyLoss", "SoftmaxWithLoss"),
        "it needs labels, so it becomes its probabilities",
    ),
    **dict.fromkeys(
        (
            "Accuracy",
            "CenterLoss",
            "ContrastiveLoss",
            "EuclideanLoss",
            "GeodesicLoss",
            "HingeLoss",
            "InfogainLoss",
            "IoU",
            "L1Loss",
            "MultinomialLogisticLoss",
            "PSNR",
            "SmoothL1Loss",
        ),
        "it needs labels, so it is dropped",
    ),
}


def exports(*types: str, counted_axis: int | None = None) -> Callable[[_Export], _Export]:
    def register(export: _Export) -> _Export:
        EXPORTS.update(dict.fromkeys(types, export))
        if counted_axis is not None:
            COUNTED_AXES.update(dict.fromkeys(types, counted_axis))
        return export

    return register
