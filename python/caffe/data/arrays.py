"""Arrays as a source: in memory, in an .npz file, or in an .npy file for each top."""

import secrets
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe._core import Error
from caffe.support.errors import at_place, some_of, suggestion
from caffe.support.file_kinds import not_a
from caffe.support.files import StrPath, read_bytes

Array = NDArray[Any]

MOST_AXES = 5  # items, channels and three of space

_LENT_PREFIX = "arrays:"
_PARTS = {"train": ("train",), "test": ("test", "val", "valid", "validation")}
_USUAL_NAMES = (("x", "y"), ("images", "labels"), ("data", "label"), ("data", "target"))
_LEAST_PICTURE_SIDE = 8


@dataclass
class ArraySet:
    """Arrays with one row for each record, as bytes or float32, with their channels first."""

    arrays: list[Array]
    classes: list[str] = field(default_factory=list)

    @property
    def labels(self) -> Array | None:
        """The last array, if it has one whole number from 0 up for each record."""
        last = self.arrays[-1]
        if len(self.arrays) < 2 or last.size != len(last) or (last < 0).any():
            return None
        return None if (last != np.floor(last)).any() else last.ravel()


_lent = WeakValueDictionary[str, ArraySet]()


def source_for(arrays: ArraySet) -> str:
    """A Data layer's `source`, which nets can open for as long as these arrays are held."""
    _lent[source := _LENT_PREFIX + secrets.token_hex(8)] = arrays
    return source


def is_source(source: str) -> bool:
    return source.startswith(_LENT_PREFIX) or (
        source.lower().endswith((".npz", ".npy")) and not Path(source).is_dir()
    )


def as_array(values: ArrayLike) -> Array:
    try:
        return np.asarray(values)
    except ValueError:
        raise Error("its items differ in shape") from None


def as_numbers(values: ArrayLike) -> Array:
    """Bytes, or else float32."""
    array = as_array(values)
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "biufO":
        raise Error(f"it holds {array.dtype.name}, not real numbers")
    try:
        with np.errstate(over="ignore"):
            return array.astype(np.float32, copy=False)
    except (TypeError, ValueError):
        raise Error("it holds things that are not numbers") from None


def require_finite(array: Array) -> None:
    if array.dtype.kind == "f" and array.size and not np.isfinite([array.min(), array.max()]).all():
        row = np.argmin(np.isfinite(array).reshape(len(array), -1).all(1))
        raise Error(f"its item {row} has a value that is not a finite float32")


def has_channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3) and shape[2] > 1


def fitted(array: Array, record: Sequence[int]) -> Array | None:
    """The array as records of a shape, if it differs at most by where its channels are."""
    item, record = array.shape[1:], tuple(record)
    if array.ndim and [n for n in item if n != 1] == [n for n in record if n != 1]:
        return array.reshape(len(array), *record)
    if len(item) > 1 and (item[-1], *item[:-1]) == record:
        return np.moveaxis(array, -1, 1)
    is_flat = array.ndim > 1 and 1 in (len(item), len(record))
    if is_flat and np.prod(item) == np.prod(record) and (len(record) == 1 or record[0] == 1):
        return array.reshape(len(array), *record)
    return None


def _with_channels_first(arrays: list[Array], are_pictures: bool) -> list[Array]:
    first = arrays[0]
    lacks_channels = first.ndim == 3 and (
        are_pictures or (first.dtype == np.uint8 and min(first.shape[1:]) >= _LEAST_PICTURE_SIDE)
    )
    return [
        np.moveaxis(x, -1, 1)
        if has_channels_last(x.shape)
        else x[:, None]
        if lacks_channels and x.shape == first.shape
        else x
        for x in arrays
    ]


def _is_text(array: Array) -> bool:
    return array.dtype.kind in "US" or (array.size > 0 and isinstance(array.flat[0], str))


def class_names(labels: Sequence[ArrayLike]) -> list[str]:
    """The sorted names in those arrays that hold text."""
    texts = (array for array in map(as_array, labels) if _is_text(array))
    return sorted({str(name) for array in texts for name in np.unique(array.astype(str))})


def numbered(names: Array, classes: Sequence[str]) -> Array:
    numbers = {name: number for number, name in enumerate(classes)}
    present, inverse = np.unique(names.astype(str), return_inverse=True)
    if unknown := [name for name in present if name not in numbers]:
        raise Error(f"it has classes that the model lacks: {some_of(unknown)}")
    return np.array([numbers[name] for name in present], np.float32)[inverse].reshape(names.shape)


def gather(
    named: Mapping[str, ArrayLike],
    classes: Sequence[str] = (),
    records: Sequence[Sequence[int]] = (),
    are_pictures: bool = False,
) -> ArraySet:
    """Checks and converts arrays. `records` are the shapes that a net has stated for them."""
    arrays, classes = [], list(classes or class_names(list(named.values())[1:]))
    for index, (name, values) in enumerate(named.items()):
        with at_place(name):
            array = as_array(values)
            array = as_numbers(numbered(array, classes) if index and _is_text(array) else array)
            if not 0 < array.ndim <= MOST_AXES or not array.size:
                raise Error(f"its shape is {array.shape}. It needs items, with up to 4 axes each")
            require_finite(array)
            if records and (as_stated := fitted(array, records[index])) is None:
                raise Error(
                    f"its items have shape {array.shape[1:]}, but the net takes "
                    f"{tuple(records[index])}"
                )
            arrays.append(as_stated if records and as_stated is not None else array)
    if len({len(array) for array in arrays}) > 1:
        lengths = ", ".join(f"{name} has {len(x)}" for name, x in zip(named, arrays, strict=True))
        raise Error(f"the arrays need the same number of items, but {lengths}")
    return ArraySet(arrays if records else _with_channels_first(arrays, are_pictures), classes)


@contextmanager
def _opening(path: StrPath) -> Iterator[Any]:
    start = read_bytes(path, 2000)
    with at_place(path):
        if not start.startswith((b"\x93NUMPY", b"PK")):
            raise Error(f"it {not_a('a NumPy file', start) or 'is not a NumPy file'}")
        try:
            with Path(path).open("rb") as file:
                yield np.load(file)
        except Error:
            raise
        except (ValueError, zipfile.BadZipFile, EOFError, MemoryError, OSError) as error:
            pickled = "it holds Python objects, which are never unpickled. Save numbers or strings"
            damaged = f"it is damaged or cut short: {error}"
            raise Error(pickled if "pickle" in str(error) else damaged) from None


def read_npy(path: StrPath) -> Array:
    with _opening(path) as content:
        if not isinstance(content, np.ndarray):
            raise Error("it is an .npz file, whose name should end so")
        return content


def _names_of_part(stored: Sequence[str], stems: Sequence[str], words: Sequence[str]) -> list[str]:
    """Such as x_train and y_train, or train_x and train_y. Without words, the stems alone."""
    by_case = {name.lower(): name for name in stored} | {name: name for name in stored}
    for pattern in [p for w in words for p in (f"{{}}_{w}", f"{w}_{{}}")] or ["{}"]:
        names = [pattern.format(stem) for stem in stems]
        if all(name in by_case for name in names):
            return [by_case[name] for name in names]
    return []


def parts_of(stored: Sequence[str], tops: Sequence[str] = ()) -> dict[str, list[str]]:
    """The arrays of the parts "train" and "test" of an .npz file, or else of "whole"."""
    in_order = [f"arr_{i}" for i in range(len(tops) or len(stored))]
    usual = (names[: len(tops) or None] for names in _USUAL_NAMES if len(tops) <= len(names))
    for stems in filter(None, (tops, *usual, in_order)):
        parts = {part: _names_of_part(stored, stems, words) for part, words in _PARTS.items()}
        parts["train" if parts["test"] else "whole"] = parts["train"] or _names_of_part(
            stored, stems, ()
        )
        if parts["train"]:
            parts.pop("whole", None)
        if any(parts.values()):
            return {part: names for part, names in parts.items() if names}
    wanted = " and ".join(tops) if tops else "x and y"
    raise Error(
        f"it has the arrays {some_of(stored)}, but needs {wanted}, or such names as x_train, "
        "y_train, x_test and y_test"
    )


def has_test_part(source: str, any_name: bool = False) -> bool:
    if not any_name and not source.lower().endswith(".npz"):
        return False
    with _opening(source) as file:
        return "test" in parts_of(getattr(file, "files", ()))


def read_npz(
    path: str,
    part: str,
    tops: Sequence[str] = (),
    chosen: Sequence[str] = (),
    are_pictures: bool = False,
) -> ArraySet:
    """`chosen` arrays are taken as they are. Without them, the tops' names find the arrays."""
    with _opening(path) as file:
        if isinstance(file, np.ndarray):
            raise Error("it is an .npy file, whose name should end so")
        if missing := [name for name in chosen if name not in file]:
            hint = suggestion(missing[0], file.files) or f". It has {some_of(file.files)}"
            raise Error(f'it has no array "{missing[0]}"{hint}')
        parts = {"whole": list(chosen)} if chosen else parts_of(file.files, tops)
        if not (names := parts.get(part) or parts.get("whole")):
            raise Error(f"it has no {part} part. Hold some records out with validation")
        named = {name: file[name] for name in names}
        if "classes" in file:
            classes = list(map(str, file["classes"].astype(str).flat))
        elif any(map(_is_text, named.values())):  # numbered alike in every part
            stored = (name for name in file.files if name not in named) if chosen else ()
            others = [*stored, *(name for own in parts.values() for name in own[1:])]
            classes = class_names([file[name] for name in others])
        else:
            classes = []
        stated = [array.shape[1:] for array in named.values()] if chosen else ()
        return gather(named, classes, stated, are_pictures)


def read(source: str, part: str, tops: Sequence[str], chosen: Sequence[str]) -> ArraySet:
    if source.startswith(_LENT_PREFIX):
        if source not in _lent:
            raise Error("its arrays are no longer in memory. Keep the NetSpec that has them")
        return _lent[source]
    if source.lower().endswith(".npz"):
        return read_npz(source, part, tops, chosen)
    files = [source] if Path(source).exists() else map(str.strip, source.split(","))
    return gather({path: read_npy(path) for path in files})


def white_of(array: Array) -> float:
    """The value of a white pixel, or 0 if the range is no picture's."""
    least, most = array.min(), array.max()
    if least < 0 or most > 255:
        return 0
    if most <= 1:
        return 1
    return 255 if array.dtype == np.uint8 or not (array[:64] % 1).any() else 0
