"""Says what a module computes, in plain values: a net, and how PyTorch keeps each of its arrays.

Modules hold nothing but their tensors and settings, so they copy and pickle like any other.
"""

from collections.abc import Sequence
from typing import NamedTuple

# An array's form is the number of blocks that its channels come in, or one of these.
STATISTIC = 0  # in Caffe's order, and the layer updates it
PARTS = -1  # quaternion weights as four tensors
CONJUGATE_PARTS = -2
TRANSPOSED_PARTS = -3  # each with a row for each input


class Recipe(NamedTuple):
    net: str  # a prototxt, whose Input layers have shapes that give the weights theirs
    inputs: tuple[int, ...]  # forms, in the order of caffe.Net's attributes
    weights: tuple[int, ...]
    outputs: tuple[int, ...]
    training: bool = False
    axis: int = 1  # of the channels that come in blocks
    draws: bool = False  # random numbers


def tensors_in(form: int) -> int:
    return 4 if form < 0 else 1


def one_layer(name: str, kind: str, shape: Sequence[int], settings: str = "") -> str:
    """The prototxt of a layer from "input" to "output". Errors call it by its name."""
    return (
        f'input: "input" input_shape {{ dim: {list(shape)} }} '
        f'layer {{ name: "{name}" type: "{kind}" bottom: "input" top: "output" {settings} }}'
    )
