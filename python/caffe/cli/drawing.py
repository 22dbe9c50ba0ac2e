"""caffe predict --draw: a copy of each picture with its class, its boxes or its mask."""

import colorsys
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from caffe._core import Error
from caffe.cli.answers import Answers, Boxes, Classes, Masks, Pictures
from caffe.data import images
from caffe.data.arrays import Array
from caffe.models.passes import Rows
from caffe.support.files import as_text, read_bytes, replacing

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIX = ".drawn.jpg"

Batches = Iterator[tuple[Sequence[int], Rows]]


def _colour(number: int) -> tuple[int, ...]:
    """Steps of the golden angle keep any few classes apart."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb(number * 0.381966 % 1, 0.8, 1))


def _label(picture: "Image", at: Sequence[float], text: str, colour: tuple[int, ...]) -> None:
    from PIL import ImageDraw, ImageFont

    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(max(max(picture.size) // 45, 10))
    *_, width, height = pen.textbbox((0, 0), text, font)
    left, top = max(min(at[0], picture.width - width - 4), 0), max(at[1] - height - 2, 0)
    pen.rectangle((left, top, left + width + 4, top + height + 2), colour)
    pen.text((left + 2, top), text, "black", font)


def _draw_boxes(picture: "Image", answers: Boxes, boxes: Array) -> None:
    from PIL import ImageDraw

    for label, chance, *corners in boxes[::-1].tolist():
        colour, box = _colour(int(label)), np.sort(np.reshape(corners, (2, 2)), 0).ravel().tolist()
        ImageDraw.Draw(picture).rectangle(box, outline=colour, width=max(picture.size) // 400 + 1)
        _label(picture, box, as_text(f"{answers.class_name(int(label))} {chance:.0%}"), colour)


def _draw_mask(picture: "Image", mask: Array, seen: Sequence[float]) -> None:
    """Class 0 is taken for the background."""
    from PIL import Image

    colours = np.array([(*_colour(n), 128 * (n > 0)) for n in range(mask.max() + 1)], np.uint8)
    left, top, width, height = map(round, seen)
    overlay = Image.fromarray(colours[mask]).resize((width, height), Image.Resampling.NEAREST)
    picture.paste(overlay, (left, top), overlay)


def _drawing(answers: Answers, index: int, outputs: dict[str, Array]) -> "Image":
    from PIL import Image

    own = answers.model.inputs[0]
    if isinstance(answers, Pictures):
        (values,) = outputs.values()
        values = values[:: -1 if own.is_bgr else 1] * (255 if values.mean() <= 1 else 1)
        return Image.fromarray(
            values.round().clip(0, 255).astype("u1").transpose(1, 2, 0).squeeze()
        )
    pixels = images.decode_photo(read_bytes(answers.items.name(index)))
    picture = Image.fromarray(pixels.transpose(1, 2, 0).clip(0, 255).astype(np.uint8))
    if isinstance(answers, Boxes):
        _draw_boxes(picture, answers, answers.boxes(index, outputs))
    elif isinstance(answers, Masks):
        _draw_mask(picture, answers.mask(outputs), own.seen_of(pixels.shape[1:]))
    else:
        text = ", ".join(f"{name} {chance:.0%}" for name, chance in answers.cells(index, outputs))
        _label(picture, (0, 0), as_text(text), _colour(1))
    return picture


def _each_drawn(batches: Batches, answers: Answers, targets: Sequence[Path]) -> Batches:
    for indices, results in batches:
        for row, index in enumerate(indices):
            picture = _drawing(answers, index, {name: own[row] for name, own in results.items()})
            with replacing(targets[index]) as file:
                picture.save(file, "JPEG", quality=92)
        yield indices, results


def drawn(batches: Batches, answers: Answers, folder: Path) -> Batches:
    """The copies keep the pictures' places below their common folder."""
    if not isinstance(answers, Boxes | Classes | Masks | Pictures):
        raise Error("--draw needs a model that gives classes, boxes, a mask or an image")
    if not all(isinstance(record, str) for record in answers.items.records):
        raise Error("--draw needs image files")
    files = [Path(os.path.abspath(name)) for name in answers.items.names]  # noqa: PTH100
    root = os.path.commonpath([file.parent for file in files])
    return _each_drawn(batches, answers, [folder / f"{x.relative_to(root)}{SUFFIX}" for x in files])
