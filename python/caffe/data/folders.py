"""Folders of class folders, and the ImageNet300k selection from one."""

import json
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from caffe._core import Error
from caffe.support.errors import some_of
from caffe.support.files import cache_folder, read_utf8, write_new
from caffe.support.logs import log

IMAGENET300K = "imagenet300k"
IMAGES_PER_CLASS = 300

_TRAINING = ("train", "training")
_HELD_OUT = ("test", "testing", "val", "valid", "validation")
_PART = re.compile(f"(?<![a-z])({'|'.join(_TRAINING + _HELD_OUT)})(?![a-z])")
_SUFFIXES = (
    ".avif", ".bmp", ".dib", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm",
    ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp",
)  # fmt: skip
_LITTER = ("thumbs.db", "desktop.ini")


@dataclass
class Listing:
    root: str
    classes: list[str]
    files: list[tuple[str, int]]  # a path from the root, and a label


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__"))


def class_names(folder: Path) -> list[str]:
    return sorted(p.name for p in folder.iterdir() if p.is_dir() and _is_visible(p.name))


def _files_in(folder: Path, name: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise Error(f"cannot read {error.filename}: {error.strerror}")

    found, seen = [], {os.path.realpath(folder)} if name else set()
    for parent, folders, files in os.walk(folder / name, onerror=refuse, followlinks=True):
        folders[:] = sorted(filter(_is_visible, folders))
        if (real := os.path.realpath(parent)) in seen:  # links can form a loop
            folders.clear()
            continue
        seen.add(real)
        within = os.path.relpath(parent, folder)
        found += [f"{within}/{f}" for f in files if f[0] != "." and f.lower() not in _LITTER]
    return sorted(found)


def images_in(folder: Path) -> list[str]:
    """The paths of all images in a folder and below it."""
    found = _files_in(folder, "")
    return [str(folder / name) for name in found if name.lower().endswith(_SUFFIXES)]


def _parts_in(root: Path) -> dict[str, Path]:
    """By their words, the folders such as Train and Test, or seg_train and seg_val."""
    families: dict[str, dict[str, Path]] = {}
    for name in class_names(root):
        if word := _PART.search(name.lower()):
            families.setdefault(_PART.sub("/", name.lower()), {}).setdefault(word[0], root / name)
    for _, parts in sorted(families.items(), key=lambda family: len(family[0])):
        training = next((parts[word] for word in _TRAINING if word in parts), None)
        # A folder of pictures of trains is a class.
        if training and (class_names(training) or is_database(training)):
            return {"train": training} | {word: parts[word] for word in _HELD_OUT if word in parts}
    return {}


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def list_folder(folder: Path, most_in_class: int | None = None) -> Listing:
    """Classes are numbered by name, and those of a held-out folder as in `train` beside it."""
    if len(parts := _parts_in(folder)) > 1:
        raise Error(
            f"{folder} holds the parts of a data set, not classes. Give {parts['train']} or "
            "another part"
        )
    own, place = class_names(folder), Path(os.path.abspath(folder))  # noqa: PTH100
    beside = _parts_in(place.parent) if _PART.search(place.name.lower()) else {}
    classes = class_names(beside["train"]) if place in beside.values() else own
    labels = {_key(name): label for label, name in enumerate(classes)}
    labels |= {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in own if _key(name) not in labels]:
        raise Error(f"{folder} has classes that the training set lacks: {', '.join(unknown)}")
    files, left_out = (
        [],
        [p.name for p in folder.iterdir() if p.suffix.lower() in _SUFFIXES and p.is_file()],
    )
    for label, name in sorted((labels.get(name, labels[_key(name)]), name) for name in own):
        found = _files_in(folder, name)
        left_out += [file for file in found if not file.lower().endswith(_SUFFIXES)]
        images = [file for file in found if file.lower().endswith(_SUFFIXES)]
        files += [(file, label) for file in images[:most_in_class]]
    if not files:
        raise Error(f"{folder} is no database, and has no class folders with images in them")
    if left_out:
        log.warning(
            "%s: %d files are left out, as they are in no class or of no known image type: %s",
            folder,
            len(left_out),
            some_of(left_out),
        )
    return Listing(str(folder), classes, files)


def split_folders(root: Path) -> dict[str, Path]:
    """The folders `train` and `test` or `val`, or the root itself as the training set."""
    training, *held_out = list(_parts_in(root).values() if root.is_dir() else ()) or [root]
    # ImageNet's own test folder has no labels.
    held_out.sort(key=lambda folder: not class_names(folder) and not is_database(folder))
    return dict(zip(("train", "test"), [training, *held_out], strict=False))


def is_database(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("data.mdb", "CURRENT"))


def _selection_file(split: str) -> Path:
    return cache_folder("CAFFE_DATA_DIR", "data") / IMAGENET300K / f"{split}.json"


def select_imagenet300k(root: Path) -> Sequence[Listing]:
    """List the first images of each training class, by file name, and all validation images."""
    folders = split_folders(root.resolve())
    if "test" not in folders:
        raise Error(f"{root} needs the folders train and val, each with a folder for every class")
    listings = list_folder(folders["train"], IMAGES_PER_CLASS), list_folder(folders["test"])
    for split, listing in zip(folders, listings, strict=True):
        write_new(_selection_file(split), json.dumps(vars(listing)).encode(), overwrite=True)
    return listings


def has_imagenet300k() -> bool:
    return _selection_file("test").exists()


def imagenet300k(split: str) -> Listing:
    if split not in ("train", "test"):
        raise Error(f'{IMAGENET300K} has the parts train and test, not "{split}"')
    try:
        return Listing(**json.loads(read_utf8(_selection_file(split))))
    except (Error, ValueError, TypeError):
        raise Error(
            f"ImageNet cannot be downloaded. Run: caffe data {IMAGENET300K} --from FOLDER"
        ) from None
