"""A whole data set in memory, in the parts that a study trains, validates and tests on."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe import _core
from caffe._core import ColourOrder, Error
from caffe.data import arrays, catalogue, folders, images, named
from caffe.data.catalogue import NAMED_PREFIX
from caffe.data.readers import ArrayReader, DatabaseReader
from caffe.support.errors import at_place, suggestion
from caffe.support.files import read_bytes, read_utf8

# A source of the form FOLDER/data.json#PART is a part of the set that this file describes.
DESCRIPTION = "data.json"

Split = tuple[NDArray[Any], ...]


@dataclass(frozen=True)
class Origin:
    source: str  # a named set, an LMDB, class folders or an .npz file
    validation: float = 0
    image_size: int = 0
    pictures: bool = True  # whether arrays of two axes are grey images


def _stack(records: list[tuple[NDArray[Any], int]], names: list[str]) -> Split:
    for name, (image, _) in zip(names, records, strict=True):
        if image.shape != records[0][0].shape:
            raise Error(
                f"{name} is {image.shape}, but {names[0]} is {records[0][0].shape}. Set image_size"
            )
    return np.array([image for image, _ in records]), np.array([label for _, label in records])


def _read_database(path: Path) -> tuple[Split, ColourOrder]:
    reader = DatabaseReader(str(path))
    indices = range(reader.count)
    return _stack(
        list(map(reader.read, indices)), list(map(reader.describe, indices))
    ), reader.colour


def _read_class_folders(folder: Path, side: int) -> Split:
    files = [(folder / name, label) for name, label in folders.list_folder(folder).files]
    files.sort(key=lambda entry: entry[::-1])  # by path component, as stored checksums expect

    def read(entry: tuple[Path, int]) -> tuple[NDArray[Any], int]:
        with at_place(entry[0]):
            return images.decode(read_bytes(entry[0]), True, (side, side))[::-1], entry[1]

    with ThreadPoolExecutor(_core.cpu_threads()) as pool:
        return _stack(list(pool.map(read, files)), [str(path) for path, _ in files])


def _as_split(stored: arrays.ArraySet, pictures: bool) -> Split:
    """Stored checksums depend on these shapes and types."""
    first, *others = stored.arrays
    if pictures and first.ndim == 2:
        first = first[..., None, None]
    elif pictures and first.shape[2:] in ((1, 1), (1, 3)) and first.shape[1] not in (1, 3):
        first = first.transpose(0, 3, 1, 2)
    if (labels := stored.labels) is not None:
        others[-1] = labels.astype(np.int64)
    return first, *others


def _read(path: Path, origin: Origin) -> tuple[dict[str, Split], ColourOrder, list[str]]:
    if path.is_file():
        wanted = ("train", "test")[: 1 + arrays.has_test_part(str(path), any_name=True)]
        sets = {
            part: arrays.read_npz(str(path), part, are_pictures=origin.pictures) for part in wanted
        }
        splits = {part: _as_split(stored, origin.pictures) for part, stored in sets.items()}
        return splits, ColourOrder.RGB, sets["train"].classes
    parts = folders.split_folders(path)
    if folders.is_database(parts["train"]):
        databases = {split: _read_database(folder) for split, folder in parts.items()}
        return {split: read[0] for split, read in databases.items()}, databases["train"][1], []
    splits = {s: _read_class_folders(f, origin.image_size) for s, f in parts.items()}
    return splits, ColourOrder.RGB, folders.class_names(parts["train"])


def _hold_out(splits: dict[str, Split], name: str, share: float) -> None:
    whole = splits["train"]
    count = round(share * (total := len(whole[0])))
    if not 0 < count < total:
        raise Error(f"{total} training images are too few to hold out {share:.0%} for {name}")
    # RandomState's stream is frozen, so a study keeps its split across NumPy versions.
    order = np.random.RandomState(0).permutation(total)
    for split, rows in (("train", np.sort(order[count:])), (name, order[:count])):
        splits[split] = tuple(array[rows] for array in whole)


class Splits:
    """A missing test part is held out."""

    def __init__(self, origin: Origin) -> None:
        name, path = origin.source.removeprefix(NAMED_PREFIX), Path(origin.source)
        splits: dict[str, Split]
        if known := catalogue.DATA_SETS.get(name):
            splits = {part: tuple(named.load(name, part)) for part in ("train", "test")}
            colour, self.class_names = ColourOrder.RGB, list(known.classes)
        elif path.exists():
            (splits, colour, self.class_names), name = _read(path, origin), path.resolve().name
            origin = replace(origin, source=str(path.resolve()))
        else:
            hint = suggestion(path.name, catalogue.DATA_SETS)
            raise Error(f"{path} is neither a named data set nor a file{hint}")
        if "test" not in splits:
            _hold_out(splits, "test", 0.2)
        if origin.validation:
            _hold_out(splits, "validation", origin.validation)
        if len({tuple(array.shape[1:] for array in split) for split in splits.values()}) > 1:
            raise Error(f"the training and test images of {path} differ in shape")
        self.origin, self.name, self.splits, self.colour = origin, name, splits, colour.name
        self.shape = splits["train"][0].shape[1:]
        labels = [x[-1] for x in splits.values() if len(x) > 1 and x[-1].ndim == 1]
        self.classes = 1 + max(int(x.max()) for x in labels) if labels else 0
        checksum = hashlib.sha256(repr((self.shape, self.colour)).encode())
        for array in (array for split in splits.values() for array in split):
            checksum.update(np.ascontiguousarray(array).data)
        self.checksum = checksum.hexdigest()

    def size(self, split: str) -> int:
        return len(self.splits[split][0])

    def reader(self, split: str, rows: slice = slice(None)) -> ArrayReader:
        stored = arrays.ArraySet([array[rows] for array in self.splits[split]], self.class_names)
        reader = ArrayReader(self.name, stored, ColourOrder[self.colour])
        reader.resizes_as_caffe = bool(self.origin.image_size) or self.colour == "BGR"
        return reader

    def description(self) -> bytes:
        sizes = {split: self.size(split) for split in self.splits}
        about = {"checksum": self.checksum, "shape": self.shape, "sizes": sizes}
        return json.dumps(asdict(self.origin) | about, indent=2).encode()


def is_part(source: str) -> bool:
    return f"{DESCRIPTION}#" in source


def open_part(source: str) -> ArrayReader:
    file, _, part = source.rpartition("#")
    try:
        about = json.loads(read_utf8(file))
        origin, checksum = Origin(*(about[x.name] for x in fields(Origin))), about["checksum"]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise Error(f"{file} is damaged: {error}") from None
    with at_place(file):
        if (found := Splits(origin)).checksum != checksum:
            raise Error(f"{origin.source} has changed since the study")
        if part not in found.splits:
            raise Error(f'it has no part "{part}", but {" and ".join(found.splits)}')
    return found.reader(part)
