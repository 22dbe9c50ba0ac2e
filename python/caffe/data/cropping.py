"""The transforms that change an image's size, which run on the threads that read it."""

import math
import random
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from caffe._core import Error
from caffe.data import images
from caffe.proto import Message

# As in Szegedy and others' Inception recipe, which torchvision follows.
AREAS, ASPECTS, ATTEMPTS = (0.08, 1.0), (3 / 4, 4 / 3), 10


def random_box(height: int, width: int, draws: random.Random) -> tuple[slice, slice]:
    for _ in range(ATTEMPTS):
        area = height * width * draws.uniform(*AREAS)
        aspect = math.exp(draws.uniform(*map(math.log, ASPECTS)))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            y, x = draws.randint(0, height - rows), draws.randint(0, width - columns)
            break
    else:
        rows = min(height, round(width / ASPECTS[0]))
        columns = min(width, round(height * ASPECTS[1]))
        y, x = (height - rows) // 2, (width - columns) // 2
    return slice(y, y + rows), slice(x, x + columns)


@dataclass(frozen=True)
class Cropping:
    size: int = 0
    at_random: bool = False
    shorter_side: int = 0
    any_box: bool = False

    @staticmethod
    def of(transform: Message, training: bool) -> "Cropping":
        cropping = Cropping(
            transform.crop_size,
            training,
            transform.resize_shorter_side,
            training and transform.random_resized_crop,
        )
        if cropping.resizes and (not cropping.size or transform.mean_file or transform.pad):
            raise Error(
                "random_resized_crop and resize_shorter_side need a crop_size, and take no "
                "mean_file or pad"
            )
        if 0 < cropping.shorter_side < cropping.size:
            raise Error(f"resize_shorter_side is less than crop_size, which is {cropping.size}")
        return cropping

    @property
    def resizes(self) -> bool:
        return self.any_box or self.shorter_side > 0

    def scaled(self, image: NDArray[Any]) -> NDArray[Any]:
        shorter = min(image.shape[1:])
        if self.any_box or self.shorter_side in (0, shorter):
            return image
        return images.resize(image, *(n * self.shorter_side // shorter for n in image.shape[1:]))

    def cut(self, image: NDArray[Any], bits: int) -> NDArray[Any]:
        """From a scaled image. `bits` has 32 random bits for each of the two offsets."""
        if self.any_box:
            box = random_box(image.shape[1], image.shape[2], random.Random(bits))
            return images.resize(image[:, *box], self.size, self.size)
        if not self.size:
            return image
        rooms = [side - self.size for side in image.shape[1:]]
        if min(rooms) < 0:
            raise Error(f"it is {image.shape}, smaller than crop_size")
        y, x = (
            draw * (room + 1) >> 32 if self.at_random else room // 2
            for draw, room in zip(divmod(bits, 1 << 32), rooms, strict=True)
        )
        return image[:, y : y + self.size, x : x + self.size].copy()
