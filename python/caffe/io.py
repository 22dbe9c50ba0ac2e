"""Images as pycaffe holds them, (height, width, channels) floats, and their way into a net."""

import os
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe._core import Error
from caffe.data.images import decode
from caffe.proto import caffe_pb2
from caffe.proto.arrays import (
    array_to_blobproto,
    array_to_datum,
    arraylist_to_blobprotovector_str,
    blobproto_to_array,
    blobprotovector_str_to_arraylist,
    datum_to_array,
)
from caffe.support.errors import FileError
from caffe.support.files import StrPath, read_bytes

__all__ = [
    "Transformer",
    "array_to_blobproto",
    "array_to_datum",
    "arraylist_to_blobprotovector_str",
    "blobproto_to_array",
    "blobprotovector_str_to_arraylist",
    "caffe_pb2",
    "datum_to_array",
    "load_image",
    "oversample",
    "resize",
    "resize_image",
]

Image = NDArray[np.float32]


def load_image(filename: StrPath | bytes | IO[bytes], color: bool = True) -> Image:
    """RGB, or one grey channel, from 0 to 1."""
    if isinstance(filename, str | bytes | os.PathLike):
        content = read_bytes(place := os.fsdecode(filename))
    else:
        content, place = filename.read(), getattr(filename, "name", "the image")
    try:
        image = decode(content, True)[::-1].transpose(1, 2, 0).astype(np.float32, order="C")
    except Error as error:
        raise FileError(f"{place}: {error}") from None
    image /= 255
    # The weights are scikit-image's, which pycaffe used.
    return image if color else image @ np.array([[0.2125], [0.7154], [0.0721]], np.float32)


def resize_image(im: ArrayLike, new_dims: Sequence[int], interp_order: int = 1) -> Image:
    """Resize by the nearest pixel (order 0), linearly (1) or cubically (2 and up)."""
    import cv2

    method = (cv2.INTER_NEAREST_EXACT, cv2.INTER_LINEAR, cv2.INTER_CUBIC)[min(interp_order, 2)]
    image, size = np.asarray(im, np.float32), (int(new_dims[1]), int(new_dims[0]))
    planes = [
        cv2.resize(plane, size, interpolation=method)
        for plane in np.moveaxis(np.atleast_3d(image), 2, 0)
    ]
    return np.stack(planes, 2).astype(np.float32).reshape(*size[::-1], *image.shape[2:])


resize = resize_image


def centre_crop(image: Image, crop_dims: Sequence[int]) -> Image:
    height, width = map(int, crop_dims)
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


def oversample(images: Sequence[Image], crop_dims: Sequence[int]) -> Image:
    """Ten crops of each image: the corners and the centre, then their mirrors."""
    height, width = map(int, crop_dims)
    crops = []
    for image in images:
        y, x = image.shape[0] - height, image.shape[1] - width
        five = [image[top : top + height, left : left + width] for top in (0, y) for left in (0, x)]
        five.append(centre_crop(image, crop_dims))
        crops += five + [crop[:, ::-1] for crop in five]
    return np.array(crops, np.float32)


class Transformer:
    """Resizes, transposes, swaps channels, scales, subtracts the mean and scales again."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, NDArray[Any]] = {}
        self.input_scale: dict[str, float] = {}

    def _shape(self, in_: str) -> tuple[int, ...]:
        if in_ not in self.inputs:
            raise ValueError(f"{in_} is not one of the inputs: {list(self.inputs)}")
        return tuple(self.inputs[in_])

    def preprocess(self, in_: str, data: ArrayLike) -> Image:
        image, size = np.asarray(data, np.float32), self._shape(in_)[2:]
        image = np.atleast_3d(image) if image.ndim == 2 and in_ in self.transpose else image
        if image.shape[:2] != size:
            image = resize_image(image, size)
        if in_ in self.transpose:
            image = image.transpose(self.transpose[in_])
        if in_ in self.channel_swap:
            image = image[list(self.channel_swap[in_])]
        image = image * self.raw_scale.get(in_, 1) - self.mean.get(in_, 0)
        return np.asarray(image * self.input_scale.get(in_, 1), np.float32)

    def deprocess(self, in_: str, data: ArrayLike) -> Image:
        """The inverse of preprocess, but for the resizing."""
        image = np.asarray(data).reshape(self._shape(in_)[1:]) / self.input_scale.get(in_, 1)
        image = (image + self.mean.get(in_, 0)) / self.raw_scale.get(in_, 1)
        if in_ in self.channel_swap:
            image = image[np.argsort(self.channel_swap[in_])]
        if in_ in self.transpose:
            image = image.transpose(np.argsort(self.transpose[in_]))
        return np.asarray(image, np.float32)

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        if len(order) != len(self._shape(in_)) - 1:
            raise ValueError(f"the order {order} does not fit one item of {self._shape(in_)}")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        if len(order) != self._shape(in_)[1]:
            raise ValueError(f"the order {order} does not fit the channels of {self._shape(in_)}")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_input_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.input_scale[in_] = scale

    def set_mean(self, in_: str, mean: ArrayLike) -> None:
        """A value for each channel, or an image, which is resized to fit."""
        values, shape = np.asarray(mean), self._shape(in_)
        if values.ndim == 4 and len(values) == 1:  # as a binaryproto has it
            values = values[0]
        values = values[:, None, None] if values.ndim == 1 else values
        values = values[None] if values.ndim == 2 else values
        if values.ndim != 3 or len(values) != shape[1]:
            raise ValueError(
                f"a mean of shape {np.shape(mean)} does not fit {in_}, which takes one of "
                f"{shape[1:2]} or {shape[1:]}"
            )
        if values.shape[1:] not in ((1, 1), shape[2:]):
            values = resize_image(values.transpose(1, 2, 0), shape[2:]).transpose(2, 0, 1)
        self.mean[in_] = values
