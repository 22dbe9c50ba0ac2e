"""Folders of class folders, and the ImageNet300k selection from one."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from caffe._core import Error
from caffe.support.files import cache_folder, read_utf8, write_new

IMAGENET300K = "imagenet300k"
IMAGES_PER_CLASS = 300

_HELD_OUT = ("test", "val", "valid", "validation")
_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


@dataclass
class Listing:
    root: str
    classes: list[str]
    files: list[tuple[str, int]]  # a path from the root, and a label


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__"))


def class_names(folder: Path) -> list[str]:
    return sorted(p.name for p in folder.iterdir() if p.is_dir() and _is_visible(p.name))


def _images_in(folder: Path, name: str) -> list[str]:
    found = []
    for parent, folders, files in os.walk(folder / name):
        folders[:] = filter(_is_visible, folders)
        within = os.path.relpath(parent, folder)
        found += [f"{within}/{f}" for f in files if f.lower().endswith(_SUFFIXES) and f[0] != "."]
    return sorted(found)


def list_folder(folder: Path, most_in_class: int | None = None) -> Listing:
    """Classes are numbered by name, and those of a held-out folder as in `train` beside it."""
    training = folder.absolute().with_name("train")
    own = class_names(folder)
    if "train" in own and set(own).intersection(_HELD_OUT) and class_names(folder / "train"):
        raise Error(
            f"{folder} holds the parts of a data set, not classes. Give {folder / 'train'} or "
            "another part"
        )
    classes = class_names(training) if folder.name in _HELD_OUT and training.is_dir() else own
    if unknown := sorted(set(own) - set(classes)):
        raise Error(f"{folder} has classes that the training set lacks: {', '.join(unknown)}")
    files = [
        (file, label)
        for label, name in enumerate(classes)
        for file in _images_in(folder, name)[:most_in_class]
    ]
    if not files:
        raise Error(f"{folder} is no database, and has no class folders with images in them")
    return Listing(str(folder), classes, files)


def split_folders(root: Path) -> dict[str, Path]:
    """The folders `train` and `test` or `val`, or the root itself as the training set."""
    if not (root / "train").is_dir():
        return {"train": root}
    held_out = [root / name for name in _HELD_OUT if (root / name).is_dir()]
    # ImageNet's own test folder has no labels.
    labelled = sorted(
        held_out, key=lambda folder: not class_names(folder) and not is_database(folder)
    )
    return dict(zip(("train", "test"), [root / "train", *labelled], strict=False))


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
