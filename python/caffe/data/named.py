"""The named sets as arrays, stored once in the data folder."""

import contextlib
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from caffe._core import Error
from caffe.data import catalogue, official
from caffe.data.official import Split
from caffe.support.files import cache_folder, replacing


def folder_of(name: str) -> Path:
    if not catalogue.find(name).files:
        return Path(__file__).parent / name
    return cache_folder("CAFFE_DATA_DIR", "data") / name


def install(name: str, source: Path | None = None) -> None:
    """Store a set, from its official files in `source` or else from the internet."""
    data_set = catalogue.find(name)
    if not data_set.files:
        raise Error(f"{name} is part of the package, so there is nothing to import")
    try:
        folder_of(name).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"cannot store {name} in {folder_of(name)}: {error.strerror}. Set CAFFE_DATA_DIR"
        ) from None
    with tempfile.TemporaryDirectory() as downloads:
        if source is None:
            from caffe.data.download import download

            download(data_set, source := Path(downloads))
        splits = official.read(data_set, source)
    for split, (images, labels) in splits.items():
        with replacing(folder_of(name) / f"{split}.npz") as file:
            np.savez(file, images=images, labels=labels)


def load(name: str, split: str) -> Split:
    """The images, as (count, channels, height, width) bytes in RGB order, and their labels."""
    splits = catalogue.find(name).sizes
    if split not in splits:
        raise Error(
            f'{name} has no part "{split}": use {" or ".join(f"{name}/{s}" for s in splits)}'
        )
    path = folder_of(name) / f"{split}.npz"
    with contextlib.suppress(OSError, zipfile.BadZipFile, EOFError, ValueError):
        return _read(path)
    install(name)  # the stored copy is missing or damaged
    return _read(path)


def _read(path: Path) -> Split:
    with path.open("rb") as file, np.load(file) as arrays:
        return arrays["images"], arrays["labels"]
