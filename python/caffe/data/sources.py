"""Opens the files that a layer names: records, a mean image or an infogain matrix."""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe import _core
from caffe._core import ColourOrder, Error
from caffe.data import folders, named
from caffe.data.cropping import Cropping
from caffe.data.prefetch import Prefetcher
from caffe.data.readers import ArrayReader, DatabaseReader, FolderReader, ImageListReader, Reader
from caffe.proto import Message, caffe_pb2
from caffe.proto.arrays import blobproto_to_array
from caffe.proto.files import read_binary
from caffe.support.errors import at_place
from caffe.support.files import as_file_name

NAMED_PREFIX = "dataset:"

# A larger source is read as it is needed.
MOST_RESIDENT_BYTES = 1 << 30

# A record's index, and 32 random bits for each of its crop's two offsets.
Picks = Sequence[tuple[int, int]]
Batch = tuple[NDArray[Any], NDArray[np.float32]]

# Nets on one device share one copy of each resident source. A study puts its own here by name.
resident: "weakref.WeakValueDictionary[object, _core.Records]" = weakref.WeakValueDictionary()
_opening = threading.Lock()


class _UnequalShapesError(Error):
    pass


class _DeeperImageError(Error):
    pass


class _Batches:
    """Stacks a reader's records, cropping them first if asked to."""

    def __init__(self, reader: Reader, cropping: Cropping | None = None) -> None:
        self._reader, self._cropping = reader, cropping
        first = self._record((0, 0))[0]
        self.shape, self.dtype = first.shape, first.dtype

    @property
    def fit_memory(self) -> bool:
        return (
            self._reader.count * math.prod(self.shape) * self.dtype.itemsize <= MOST_RESIDENT_BYTES
        )

    def _record(self, pick: tuple[int, int]) -> tuple[NDArray[Any], int]:
        image, label = self._reader.read(pick[0])
        if not self._cropping:
            return image, label
        with at_place(self._reader.describe(pick[0])):
            return self._cropping(image, pick[1]), label

    def read(self, picks: Picks, any_shape: bool = False) -> Batch:
        reader = self._reader
        is_raw = not (reader.decodes or self._cropping) and self.dtype == np.uint8
        if (
            is_raw
            and isinstance(reader, DatabaseReader)
            and (alike := reader.read_alike([index for index, _ in picks], self.shape))
        ):
            return alike[0], np.array(alike[1], np.float32)
        if reader.decodes:
            with ThreadPoolExecutor(_core.cpu_threads()) as pool:
                records = list(pool.map(self._record, picks))
        else:
            records = list(map(self._record, picks))
        for (index, _), (image, _) in zip(picks, records, strict=True):
            if image.shape != self.shape and not any_shape:
                raise _UnequalShapesError(
                    f"{reader.describe(index)} is {image.shape}, but the first record is "
                    f"{self.shape}. Resize or crop the images"
                )
            if (
                self.dtype == np.uint8
                and image.dtype != np.uint8
                and (image % 256 // 1 != image).any()
            ):
                raise _DeeperImageError(
                    f"{reader.describe(index)} has more than 8 bits, but the first record has 8. "
                    "Store them all at one depth"
                )
        stacked = np.array([image for image, _ in records], self.dtype, order="C")
        return stacked, np.array([label for _, label in records], np.float32)

    def records(self, any_shape: bool = False) -> _core.Records:
        ahead = Prefetcher[Picks, Batch](lambda picks: self.read(picks, any_shape))
        reader = self._reader
        records = _core.Records(
            reader.count, self.shape, self.dtype != np.uint8, reader.colour, ahead.get
        )
        records.sorted_by_class = isinstance(reader, FolderReader)
        if any_shape:
            records.shape_of = lambda index: reader.read(index)[0].shape
        return records


def _stream(batches: _Batches, reader: Reader, any_shape: bool = False) -> _core.Records:
    if reader.may_be_deep:
        batches.dtype = np.dtype(np.float32)
    return batches.records(any_shape)


def _make_resident(batches: _Batches) -> _core.Records:
    try:
        (records := batches.records()).make_resident()
    except _DeeperImageError:
        batches.dtype = np.dtype(np.float32)
        (records := batches.records()).make_resident()
    return records


def records_of(images: NDArray[Any], labels: NDArray[Any], colour: ColourOrder) -> _core.Records:
    """Resident records from (count, channels, height, width) bytes or float32."""

    def read(picks: Picks, _: Picks) -> Batch:
        run = slice(picks[0][0], picks[-1][0] + 1)
        return np.ascontiguousarray(images[run]), labels[run].astype(np.float32)

    records = _core.Records(len(images), images.shape[1:], images.dtype != np.uint8, colour, read)
    records.make_resident()
    return records


def sharing_key(identity: object, backend: _core.Backend) -> object:
    return identity, backend if backend.is_gpu else None


def _decoded_colour(layer: Message) -> bool | None:
    transform = layer.transform_param
    forces_colour = transform.force_color or layer.data_param.force_encoded_color
    if forces_colour and transform.force_gray:
        raise Error("give force_color or force_gray, not both")
    return True if forces_colour else False if transform.force_gray else None


def _open_reader(layer: Message) -> Reader:
    if layer.type == "ImageData":
        return ImageListReader(layer.image_data_param)
    source, colour = as_file_name(layer.data_param.source), _decoded_colour(layer)
    if source.startswith(NAMED_PREFIX):
        name, _, split = source.removeprefix(NAMED_PREFIX).partition("/")
        if name != folders.IMAGENET300K:
            return ArrayReader(source, *named.load(name, split))
        return FolderReader(folders.imagenet300k(split), colour is False)
    if source and Path(source).is_dir() and not folders.is_database(Path(source)):
        return FolderReader(folders.list_folder(Path(source)), colour is False)
    return DatabaseReader(source, colour)


def _read_records(layer: Message, cropping: Cropping) -> tuple[_core.Records, bool]:
    """The records, and whether they are whole and resident."""
    reader = _open_reader(layer)
    if cropping.resizes:
        cropped = _Batches(reader, cropping)
        is_kept = not cropping.at_random and cropped.fit_memory
        return _make_resident(cropped) if is_kept else _stream(cropped, reader), False
    if isinstance(reader, ArrayReader):
        return records_of(reader.pixels, reader.labels, reader.colour), True
    batch = (layer.image_data_param if layer.type == "ImageData" else layer.data_param).batch_size
    transform = layer.transform_param
    crops = transform.crop_size and not transform.mean_file and not transform.pad
    whole = _Batches(reader)
    if whole.fit_memory:
        with contextlib.suppress(*[_UnequalShapesError] if crops or batch == 1 else []):
            return _make_resident(whole), True
    if crops:
        return _stream(_Batches(reader, cropping), reader), False
    return _stream(whole, reader, any_shape=batch == 1), False


def _identity(layer: Message) -> object:
    """Something that changes when the records do, or None if there is no cheap way to tell."""
    source = as_file_name(layer.data_param.source)
    if source.startswith(NAMED_PREFIX):
        return source, os.environ.get("CAFFE_DATA_DIR")
    if layer.type != "Data" or not (file := Path(source, "data.mdb")).is_file():
        return None
    status = file.stat()
    return file.resolve(), status.st_ino, status.st_mtime_ns, _decoded_colour(layer)


def open_records(layer: Message, training: bool, backend: _core.Backend) -> _core.Records:
    source, cropping = layer.data_param.source, Cropping.of(layer.transform_param, training)
    identity = None if cropping.resizes else _identity(layer)
    key = sharing_key(identity, backend)
    with _opening:
        for known in (sharing_key(source, backend), key):
            if (records := resident.get(known)) is not None:
                if cropping.resizes:
                    raise Error("a study's images cannot be resized by a layer. Set image_size")
                return records
        records, is_resident = _read_records(layer, cropping)
        if is_resident and identity:
            resident[key] = records
        return records


def _read_array(path: str) -> NDArray[np.float32]:
    stored = read_binary(as_file_name(path), caffe_pb2.BlobProto())
    with at_place(path):
        return blobproto_to_array(stored)


def attach_files(spec: _core.LayerSpec, layer: Message, phase: int, backend: _core.Backend) -> None:
    if layer.type == "InfogainLoss" and len(layer.bottom) < 3 and layer.infogain_loss_param.source:
        spec.file_values = _read_array(layer.infogain_loss_param.source).ravel().tolist()
    if layer.type not in ("Data", "ImageData"):
        return
    training = (layer.phase if layer.HasField("phase") else phase) == caffe_pb2.TRAIN
    spec.records = records = open_records(layer, training, backend)
    if mean_file := layer.transform_param.mean_file:
        mean, shape = _read_array(mean_file), tuple(records.shape)
        if mean.shape not in (shape, (1, *shape)):
            raise Error(f"the mean in {mean_file} is {mean.shape}, but the images are {shape}")
        spec.file_values = mean.ravel().tolist()
