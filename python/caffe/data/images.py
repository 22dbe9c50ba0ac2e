"""Image files and lists of them."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe._core import Error
from caffe.support.file_kinds import not_a
from caffe.support.files import read_lines

MOST_RESIZED_PIXELS = 1 << 26
JPEG_START = b"\xff\xd8"


def _check_size(height: int, width: int) -> None:
    if height * width > MOST_RESIZED_PIXELS:
        raise Error(f"resizing to {height} x {width} is over the limit of 2^26 pixels")


def _read(content: bytes, flags: int) -> NDArray[Any]:
    import cv2

    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error:  # it is empty, or claims an absurd size
        image = None
    if image is None:
        raise Error(f"it {not_a('an image', content) or 'is damaged, or not an image'}")
    return image


def _at_full_depth(stored: NDArray[Any], colour: bool | None) -> NDArray[np.float32]:
    """From 0 to 255, and over white where it is transparent."""
    import cv2

    full = np.iinfo(stored.dtype).max if stored.dtype.kind in "iu" else 1
    image = np.atleast_3d(stored).astype(np.float32) / np.float32(full / 255)
    if image.shape[2] == 4:
        image, opacity = image[..., :-1], image[..., -1:] / 255
        image = image * opacity + 255 * (1 - opacity)
    if colour is not None and image.shape[2] != (3 if colour else 1):
        return np.asarray(cv2.cvtColor(image, cv2.COLOR_GRAY2BGR if colour else cv2.COLOR_BGR2GRAY))
    return image


def _may_be_turned(content: bytes) -> bool:
    """Whether a PNG or WebP has room for an orientation, which an unchanged read leaves out."""
    if content.startswith(b"\x89PNG"):
        return b"eXIf" in content[: content.find(b"IDAT")]
    return content[8:16] == b"WEBPVP8X"


def decode(content: bytes, colour: bool | None, size: tuple[int, int] = (0, 0)) -> NDArray[Any]:
    """(channels, height, width) in BGR order. Without `colour`, the channels are the file's.

    The values are bytes, or for a file with more than 8 bits floats over the same range.
    """
    import cv2

    flags = {True: cv2.IMREAD_COLOR, False: cv2.IMREAD_GRAYSCALE, None: cv2.IMREAD_UNCHANGED}
    is_jpeg = content.startswith(JPEG_START)  # which has neither depth nor transparency
    image = _read(content, flags[colour if is_jpeg else None])
    channels = np.atleast_3d(image).shape[2]
    if image.dtype != np.uint8:
        keeps_alpha = colour is None and channels == 4
        image = (image / 257).astype(np.float32) if keeps_alpha else _at_full_depth(image, colour)
    elif colour is not None and not is_jpeg:
        if channels == 4 and cv2.extractChannel(image, 3).min() < 255:
            image = _at_full_depth(image, colour).round().astype(np.uint8)
        elif _may_be_turned(content) or (channels > 1 and not colour):
            image = _read(content, flags[colour])
        elif colour and channels != 3:
            image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR if channels == 1 else cv2.COLOR_BGRA2BGR)
    image = np.atleast_3d(image).transpose(2, 0, 1)
    return resize_as_caffe(image, *size) if all(size) else image


def with_channels(picture: NDArray[Any], channels: int) -> NDArray[Any]:
    """(channels, height, width), from a grey, RGB or RGBA picture with its channels last."""
    import cv2

    if picture.shape[2] == 4:
        opacity = picture[..., 3:] / np.float32(white := 255 if picture.max() > 1 else 1)
        blended = picture[..., :3] * opacity + white * (1 - opacity)
        picture = blended.round().astype(np.uint8) if picture.dtype == np.uint8 else blended
    if picture.shape[2] != channels:
        picture = cv2.cvtColor(picture, cv2.COLOR_GRAY2RGB if channels == 3 else cv2.COLOR_RGB2GRAY)
    return np.atleast_3d(picture).transpose(2, 0, 1)


def decode_photo(content: bytes) -> NDArray[Any]:
    """(3, height, width) in RGB order, whatever the file's colours."""
    import cv2

    return cv2.cvtColor(decode(content, True).transpose(1, 2, 0), cv2.COLOR_BGR2RGB).transpose(
        2, 0, 1
    )


def resize_as_caffe(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Bilinear, which skips pixels when it shrinks an image."""
    return resize(image, height, width, averages=False)


def resize(image: NDArray[Any], height: int, width: int, averages: bool = True) -> NDArray[Any]:
    import cv2

    _check_size(height, width)
    shrinks = height < image.shape[1] and width < image.shape[2]
    method = cv2.INTER_AREA if shrinks and averages else cv2.INTER_LINEAR
    resized = cv2.resize(image.transpose(1, 2, 0), (width, height), interpolation=method)
    return np.atleast_3d(resized).transpose(2, 0, 1)


def read_image_list(path: str) -> list[tuple[str, int]]:
    """Each line is a file name, which may have spaces in it, and a label."""
    entries = []
    for number, line in read_lines(path):
        try:
            name, label = line.rsplit(maxsplit=1)
            entries.append((name, int(label)))
        except ValueError:
            raise Error(
                f'{path}:{number}: "{line}" is not a file name and a whole number'
            ) from None
    if not entries:
        raise Error(f"{path} lists no images")
    return entries


def locate(root: str, name: str) -> str:
    """Caffe joins the two as text, but a folder's closing slash is easy to forget."""
    return f"{root}/{name}" if root and Path(root).is_dir() and root[-1] != "/" else root + name


def encode(image: NDArray[Any], extension: str) -> bytes:
    import cv2

    if not cv2.haveImageWriter(f"image.{extension}"):
        raise Error(f'cannot encode images as "{extension}"')
    if image.dtype != np.uint8:
        if extension not in ("png", "tif", "tiff") or not 0 <= image.min() <= image.max() <= 255:
            raise Error(f'"{extension}" cannot hold its depth')
        image = (image * 257).round().astype(np.uint16)
    return cv2.imencode(f".{extension}", image.transpose(1, 2, 0))[1].tobytes()
