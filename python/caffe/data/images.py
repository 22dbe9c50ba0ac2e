"""Image files and lists of them."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe._core import Error
from caffe.support.files import read_lines

MOST_RESIZED_PIXELS = 1 << 26


def _check_size(height: int, width: int) -> None:
    if height * width > MOST_RESIZED_PIXELS:
        raise Error(f"resizing to {height} x {width} is over the limit of 2^26 pixels")


def decode(content: bytes, colour: bool | None, size: tuple[int, int] = (0, 0)) -> NDArray[Any]:
    """(channels, height, width) bytes in BGR order. Without `colour`, grey images stay grey."""
    import cv2

    flags = {True: cv2.IMREAD_COLOR, False: cv2.IMREAD_GRAYSCALE, None: cv2.IMREAD_UNCHANGED}
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), flags[colour])
    except cv2.error:  # it is empty, or claims an absurd size
        image = None
    if image is None or image.dtype != np.uint8:
        raise Error("it is damaged, or not an 8-bit image")
    if all(size):
        _check_size(*size)
        image = cv2.resize(image, size[::-1])
    return np.atleast_3d(image).transpose(2, 0, 1)


def decode_photo(content: bytes) -> NDArray[Any]:
    """(3, height, width) bytes in RGB order, whatever the file's colours."""
    import cv2

    return cv2.cvtColor(decode(content, True).transpose(1, 2, 0), cv2.COLOR_BGR2RGB).transpose(
        2, 0, 1
    )


def resize(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Averages when it shrinks an image, where Caffe's own resizing would skip pixels."""
    import cv2

    _check_size(height, width)
    shrinks = height < image.shape[1] and width < image.shape[2]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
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
    return cv2.imencode(f".{extension}", image.transpose(1, 2, 0))[1].tobytes()
