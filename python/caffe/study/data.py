"""A study's images, held in memory so that they can be sent to workers."""

import hashlib
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe import _core
from caffe._core import ColourOrder, Error
from caffe.data import catalogue, folders, images, named, sources
from caffe.data.readers import DatabaseReader
from caffe.support.errors import at_place, suggestion
from caffe.support.file_kinds import not_a
from caffe.support.files import read_bytes

Split = tuple[NDArray[Any], NDArray[Any]]

_lending = threading.Lock()


class StudyData:
    def __init__(self, name: str, splits: dict[str, Split], colour: ColourOrder) -> None:
        self.name, self.splits, self.colour = name, splits, colour.name
        self.shape = splits["train"][0].shape[1:]
        self.classes = 1 + max(int(labels.max()) for _, labels in splits.values())
        checksum = hashlib.sha256(repr((self.shape, self.colour)).encode())
        for array in (array for split in splits.values() for array in split):
            checksum.update(np.ascontiguousarray(array).data)
        self.checksum = checksum.hexdigest()
        self._records: dict[object, _core.Records] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_records": {}}

    def size(self, split: str) -> int:
        return len(self.splits[split][1])

    def source(self, split: str, backend: _core.Backend, rows: range | None = None) -> str:
        """A Data layer's source for some rows. All runs on a device share one copy of them."""
        rows = rows or range(self.size(split))
        source = f"study:{self.checksum}/{split}/{rows.start}-{rows.stop}"
        key = sources.sharing_key(source, backend)
        with _lending:
            if key not in self._records:
                pixels, labels = (array[rows.start : rows.stop] for array in self.splits[split])
                self._records[key] = sources.records_of(pixels, labels, ColourOrder[self.colour])
            sources.resident[key] = self._records[key]
        return source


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


def _as_split(x: NDArray[Any], y: NDArray[Any]) -> Split:
    if x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] not in (1, 3):
        x = x.transpose(0, 3, 1, 2)
    x = x[:, None] if x.ndim == 3 else x[..., None, None] if x.ndim == 2 else x
    if x.ndim != 4 or y.size != len(x) or not y.size:
        raise Error(f"images of shape {x.shape} do not go with labels of shape {y.shape}")
    if y.dtype.kind not in "iufb" or (y < 0).any() or (y != np.round(y * 1.0)).any():
        raise Error("the labels must be whole numbers from 0 up")
    return x if x.dtype == np.uint8 else x.astype(np.float32), y.ravel().astype(np.int64)


def _read_npz(path: Path) -> dict[str, Split]:
    pairs = {
        "train": [("x_train", "y_train"), ("x", "y"), ("images", "labels")],
        "test": [("x_test", "y_test")],
    }
    if not zipfile.is_zipfile(path):
        other = not_a("an .npz file", read_bytes(path, 2000))
        raise Error(f"{path} {other or 'is cut short, or not an .npz file'}")
    with at_place(path):
        try:
            with np.load(path) as file:
                found = (
                    (s, x, y)
                    for s, names in pairs.items()
                    for x, y in names
                    if x in file and y in file
                )
                splits = {split: _as_split(file[x], file[y]) for split, x, y in found}
        except (ValueError, zipfile.BadZipFile, EOFError) as error:
            raise Error(str(error)) from None
        if "train" not in splits:
            raise Error("it needs the arrays x_train, y_train, x_test and y_test, or just x and y")
    return splits


def _read(path: Path, side: int) -> tuple[dict[str, Split], ColourOrder]:
    if path.is_file():
        return _read_npz(path), ColourOrder.RGB
    parts = folders.split_folders(path)
    if folders.is_database(parts["train"]):
        databases = {split: _read_database(folder) for split, folder in parts.items()}
        return {split: read[0] for split, read in databases.items()}, databases["train"][1]
    return {s: _read_class_folders(f, side) for s, f in parts.items()}, ColourOrder.RGB


def _hold_out(splits: dict[str, Split], name: str, share: float) -> None:
    images, labels = splits["train"]
    count = round(share * len(labels))
    if not 0 < count < len(labels):
        raise Error(f"{len(labels)} training images are too few to hold out {share:.0%} for {name}")
    # RandomState's stream is frozen, so a study keeps its split across NumPy versions.
    order = np.random.RandomState(0).permutation(len(labels))
    for split, rows in (("train", np.sort(order[count:])), (name, order[:count])):
        splits[split] = images[rows], labels[rows]


def load_data(
    source: str, folder: Path = Path(), validation: float = 0, image_size: int = 0
) -> StudyData:
    """A named set, an LMDB, class folders or an .npz file. A missing test part is held out."""
    name, path = source.removeprefix(sources.NAMED_PREFIX), folder / source
    splits: dict[str, Split]
    if name in catalogue.DATA_SETS:
        splits, colour = {s: named.load(name, s) for s in ("train", "test")}, ColourOrder.RGB
    elif path.exists():
        (splits, colour), name = _read(path, image_size), path.resolve().name
    else:
        raise Error(
            f"{path} is neither a named data set nor a file{suggestion(name, catalogue.DATA_SETS)}"
        )
    if "test" not in splits:
        _hold_out(splits, "test", 0.2)
    if validation:
        _hold_out(splits, "validation", validation)
    if len({images.shape[1:] for images, _ in splits.values()}) > 1:
        raise Error(f"the training and test images of {path} differ in shape")
    return StudyData(name, splits, colour)
