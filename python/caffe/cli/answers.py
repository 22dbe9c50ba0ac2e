"""What `caffe predict` makes of each kind of model's results: rows of a table, and a picture."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from caffe._core import Error
from caffe.data.arrays import Array
from caffe.engine import prediction
from caffe.engine.scoring import producer
from caffe.models.feeding import Items
from caffe.models.model import Model
from caffe.models.passes import Rows

MOST_COLUMNS = 10_000


def _number(value: float) -> float:
    return float(f"{value:.7g}")


class Answers:
    """Every value of every output."""

    header: Sequence[str] = ()

    def __init__(self, model: Model, items: Items, top: int, threshold: float) -> None:
        self.model, self.items, self._top, self._threshold = model, items, top, threshold
        self._classes = model.classes

    def class_name(self, number: int) -> str | int:
        return self._classes[number] if 0 <= number < len(self._classes) else number

    def rows(self, indices: Sequence[int], results: Rows) -> list[tuple[Any, ...]]:
        return [
            (self.items.name(index), *cells)
            for row, index in enumerate(indices)
            for cells in self.cells(index, {name: own[row] for name, own in results.items()})
        ]

    def cells(self, index: int, outputs: dict[str, Array]) -> Iterator[Sequence[Any]]:
        count = sum(values.size for values in outputs.values())
        if count > MOST_COLUMNS or len(self.header) not in (0, 1 + count):
            raise Error("the output is too large, or too varied, for a table. Give --out FILE.npz")
        self.header = self.header or ["file"] + [
            f"{name}[{i}]" if values.size > 1 else name
            for name, values in outputs.items()
            for i in range(values.size)
        ]
        yield [_number(value) for values in outputs.values() for value in values.ravel().tolist()]


class Classes(Answers):
    header = ("file", "class", "probability")

    def cells(self, index: int, outputs: dict[str, Array]) -> Iterator[Sequence[Any]]:
        (scores,) = (values.ravel() for values in outputs.values())
        for best in np.argsort(-scores, kind="stable")[: self._top].tolist():
            yield self.class_name(best), _number(scores[best])


class Boxes(Answers):
    header = ("file", "class", "probability", "left", "top", "right", "bottom")

    def boxes(self, index: int, outputs: dict[str, Array]) -> Array:
        """The likeliest first, in the picture's pixels."""
        own, boxes = self.model.inputs[0], outputs["boxes"].astype(float)
        boxes = boxes[np.argsort(-boxes[:, 1], kind="stable")]
        if size := self.items.sizes.get(index):
            left, top, width, height = own.seen_of(size)
        else:
            (left, top), (height, width) = (0, 0), (size := np.shape(self.items.records[index])[1:])
        corners = boxes[:, 2:].reshape(-1, 2, 2) * [width, height] + [left, top]
        boxes[:, 2:] = corners.clip(0, size[::-1]).reshape(-1, 4)
        return boxes[boxes[:, 1] >= self._threshold]

    def cells(self, index: int, outputs: dict[str, Array]) -> Iterator[Sequence[Any]]:
        for label, chance, *corners in self.boxes(index, outputs).tolist():
            yield self.class_name(int(label)), _number(chance), *(round(x, 1) for x in corners)


class Masks(Answers):
    header = ("file", "class", "share")

    def mask(self, outputs: dict[str, Array]) -> Array:
        ((name, scores),) = outputs.items()
        if producer(self.model.net.graph, name).type == "ArgMax":
            return np.asarray(scores[0], int)
        return np.asarray(
            scores[0] > self._threshold if len(scores) == 1 else scores.argmax(0), int
        )

    def cells(self, index: int, outputs: dict[str, Array]) -> Iterator[Sequence[Any]]:
        counts = np.bincount(self.mask(outputs).ravel())
        for label in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
            yield self.class_name(label), _number(counts[label] / counts.sum())


class Pictures(Answers):
    """Of a net that makes an image from an image."""

    header = ("file", "least", "mean", "most")

    def cells(self, index: int, outputs: dict[str, Array]) -> Iterator[Sequence[Any]]:
        (values,) = outputs.values()
        yield list(map(_number, (values.min(), values.mean(), values.max())))


def answers_for(model: Model, items: Items, top: int, threshold: float) -> Answers:
    name, *others = model.outputs
    last, shape = producer(model.net.graph, name), model.net.blobs[name].shape
    judges = prediction.predictions(model.trained.net.layer)
    names_classes = model.classes or last.type in ("Softmax", "ArgMax")
    names_classes = names_classes or (last.type == "Sigmoid" and name not in judges)
    kind = Answers
    if model.finds_boxes:
        kind = Boxes
    elif not others and len(shape) == 4 and min(shape[2:]) > 1:
        is_picture = shape[1] in (1, 3) and not names_classes
        kind = Pictures if is_picture else Masks if names_classes or not judges else Answers
    elif not others and names_classes and last.type != "ArgMax" and np.prod(shape[2:]) == 1:
        kind = Classes
    return kind(model, items, top, threshold)
