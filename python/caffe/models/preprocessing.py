"""Brings pictures and arrays into the form in which a model's tests saw its records."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from caffe._core import Error
from caffe.data import arrays, images
from caffe.data.arrays import Array
from caffe.proto import Message
from caffe.proto.arrays import blobproto_to_array
from caffe.support.errors import at_place
from caffe.support.files import read_bytes


def _centre(values: Array, size: Sequence[int], border: Any = 0) -> Array:
    """Of the last two axes. What lies outside them is `border`."""
    if values.shape[-2:] == tuple(size):
        return values
    y, x = ((have - want) // 2 for have, want in zip(values.shape[-2:], size, strict=True))
    part = values[..., max(y, 0) : y + size[0], max(x, 0) : x + size[1]]
    if min(y, x) >= 0:
        return part
    (whole := np.empty((*values.shape[:-2], *size), np.float32))[...] = border
    whole[..., max(-y, 0) :, max(-x, 0) :][..., : part.shape[-2], : part.shape[-1]] = part
    return whole


class Preprocessing:
    """That of one input. A record has its channels first, and the values that the source had.

    `shape` is that of an item of the net's input. If `keeps_size`, pictures are not resized to it.
    """

    def __init__(self, stated: Message, shape: Sequence[int], keeps_size: bool) -> None:
        self.stated, self.shape, transform = stated, tuple(shape), stated.transform
        self.colour: str = stated.ColourOrder.Name(stated.colour)
        self.is_bgr = self.colour == "BGR"
        self._has_size = stated.HasField("record_shape")
        self._record = tuple(stated.record_shape.dim) if self._has_size else self.shape
        self._is_picture = len(shape) == 3 and shape[0] in (1, 3)
        self._crop = (transform.crop_size,) * 2 if transform.crop_size else None
        self.limits: tuple[int, int] | None = None  # on the shorter side and the longer
        self._keeps_size = not self._crop and (keeps_size or not self._has_size)

        def by_channel(values: Sequence[float], usual: float) -> Array:
            ones = [1] * (len(shape) - 1)
            return np.array(values or [usual], np.float32).reshape([-1, *ones] if shape else [])

        self.mean = by_channel(transform.mean_value, 0)
        self.scale = np.float32(transform.scale) / by_channel(transform.std_value, 1)
        if stated.HasField("mean"):
            mean = blobproto_to_array(stated.mean).reshape(self._record)
            self.mean, self._keeps_size = _centre(mean, self._crop) if self._crop else mean, False

    def describe(self) -> str:
        """What has to be done to data before `write`."""
        sizes, white = " x ".join(map(str, self.shape)) or "one number", self.stated.white
        if not self._is_picture or not white:
            return f"items of {sizes}, with values like those that it was trained on"
        colours = self.colour.replace("UNKNOWN", "colour") if self.shape[0] == 3 else "grey"
        text = f"{colours} images of {sizes}, with values from 0 to {white:g}"
        if side := self.stated.transform.resize_shorter_side:
            return f"{text}: the centre of a picture whose shorter side has been made {side}"
        if self._record != self.shape:
            return f"{text}: the centre of a picture of {self._record[1]} x {self._record[2]}"
        return text

    def write(self, records: Array, to: Array) -> None:
        np.subtract(records, self.mean, to, dtype=np.float32)
        if (self.scale != 1).any():
            to *= self.scale

    def cropped(self, records: Array) -> Array:
        return _centre(records, self._crop, self.mean) if self._crop else records

    def _scaled_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """That to which a whole picture is brought, before its centre is taken."""
        wanted, shorter = self._record[1:], min(size)
        if side := self.stated.transform.resize_shorter_side:
            return tuple(n * side // shorter for n in size)
        if self.limits:
            factor = min(self.limits[0] / shorter, self.limits[1] / max(size))
            return tuple(round(n * factor) for n in size)
        if self._keeps_size or self.stated.resized_as_caffe:
            return tuple(size) if self._keeps_size else wanted
        factor = max(want / have for want, have in zip(wanted, size, strict=True))
        if factor <= 1 and not self._has_size:
            return tuple(size)  # it was trained on crops of pictures as they came
        return tuple(max(round(n * factor), want) for n, want in zip(size, wanted, strict=True))

    def _sized(self, picture: Array) -> Array:
        transform = self.stated.transform
        height, width = size = self._scaled_size(picture.shape[1:])
        if size != picture.shape[1:]:
            as_caffe = self.stated.resized_as_caffe and not transform.resize_shorter_side
            picture = images.resize(picture, height, width, averages=not as_caffe)
        is_free = transform.resize_shorter_side or self.limits or self._keeps_size
        return picture if is_free or not self._has_size else _centre(picture, self._record[1:])

    def seen_of(self, size: Sequence[int]) -> tuple[float, float, float, float]:
        """The left, top, width and height of the part of such a picture that the net sees."""
        scaled = self._scaled_size(size)
        taken = self._crop or (scaled if self.limits or self._keeps_size else self.shape[1:])
        height, width = (
            n * part / whole for n, part, whole in zip(size, taken, scaled, strict=True)
        )
        return (size[1] - width) / 2, (size[0] - height) / 2, width, height

    def require_pictures(self) -> None:
        if not self._is_picture:
            raise Error(
                f'the input "{self.stated.input}" takes arrays of {self.shape}, not pictures'
            )
        if not self.stated.white:
            raise Error(
                "the model does not say how pictures were prepared for it. Give its mean, scale "
                "and colour order (a scale of 1 for pixels as they are), or give arrays"
            )
        if self.shape[0] == 3 and self.colour == "UNKNOWN":
            raise Error("its training images may have been RGB or BGR. Say which, with bgr")

    def from_file(self, path: str) -> tuple[Array, tuple[int, ...]]:
        """With the picture's own height and width."""
        content = read_bytes(path)
        with at_place(path):
            is_rgb = self.shape[0] == 3 and not self.is_bgr
            picture = images.decode(content, self.shape[0] == 3)
            size = picture.shape[1:]
            picture = self.cropped(self._sized(picture)[:: -1 if is_rgb else 1])
        white = self.stated.white
        return picture if white == 255 else picture * np.float32(white / 255), size

    def _in_range(self, pictures: Array) -> Array:
        """Floats from 0 to 1 and bytes are both in use for pictures."""
        white = self.stated.white if self._is_picture else 0
        if white == 1 and pictures.dtype == np.uint8 and pictures.max() > 1:
            return pictures / np.float32(255)
        if white == 255 and pictures.dtype != np.uint8 and arrays.white_of(pictures) == 1:
            return pictures * np.float32(255) if (pictures % 1).any() else pictures
        return pictures

    def _as_pictures(self, given: Array) -> Array:
        """(items, channels, height, width), from any of the ways in which people hold them."""
        channels, shape = self.shape[0], given.shape
        if given.ndim == 3 and channels == 1 and shape[2] not in (1, 3, 4):
            return given[:, None]
        given = given[None, None] if given.ndim == 2 else given[None] if given.ndim == 3 else given
        if given.ndim == 4 and given.shape[1] == channels:
            return given
        if given.ndim == 4 and given.shape[3] in (1, 3, 4) and self.stated.white:
            rgb = np.stack([images.with_channels(picture, channels) for picture in given])
            return rgb[:, ::-1] if self.is_bgr else rgb
        if given.ndim == 4 and given.shape[1] == 1 and self.stated.white:
            return np.repeat(given, channels, 1)
        raise Error(f"its shape is {shape}, but the model takes pictures of {self.shape}")

    def from_array(self, values: ArrayLike) -> Sequence[Array] | Array:
        """Many records, or one. Pictures with their channels last are RGB."""
        if hasattr(values, "getbands"):  # from Pillow, perhaps with a palette
            self.require_pictures()
            values = values.convert("RGBA")  # type: ignore[union-attr]
        given = arrays.as_numbers(values)
        if not given.size:
            return []
        for shape in dict.fromkeys((self._record, self.shape)):
            for items in (given, given[None]):
                if (records := arrays.fitted(items, shape)) is not None:
                    arrays.require_finite(records)
                    flips = self.is_bgr and items.shape[1:] == (*shape[1:], 3) != shape
                    records = self._in_range(records[:, ::-1] if flips else records)
                    is_sized = not self.stated.transform.resize_shorter_side
                    return self.cropped(records) if is_sized else self._each_sized(records)
        arrays.require_finite(np.atleast_1d(given))
        if self._is_picture:
            return self._each_sized(self._in_range(self._as_pictures(given)))
        if given.ndim == len(self.shape) + 1 > 2 and given.shape[1] == self.shape[0]:
            return self.cropped(given)  # of another length, which the net may allow
        raise Error(f"its shape is {given.shape}, but the model takes items of {self.shape}")

    def _each_sized(self, pictures: Array) -> Sequence[Array] | Array:
        if not self.stated.white and not self.stated.transform.resize_shorter_side:
            return self.cropped(pictures)  # what is not known to be a picture is never resized
        return [self.cropped(self._sized(picture)) for picture in pictures]
