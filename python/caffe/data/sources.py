"""Opens the files that a layer names: records, a mean image or an infogain matrix."""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe import _core
from caffe._core import Error
from caffe.data import arrays, catalogue, folders, named, splits
from caffe.data.catalogue import NAMED_PREFIX
from caffe.data.cropping import Cropping
from caffe.data.holding_out import held_out
from caffe.data.prefetch import Prefetcher
from caffe.data.readers import (
    ArrayReader,
    DatabaseReader,
    FolderReader,
    ImageListReader,
    Reader,
    Record,
)
from caffe.proto import Message, caffe_pb2
from caffe.proto.arrays import array_to_blobproto, blobproto_to_array
from caffe.proto.files import read_binary
from caffe.support.errors import at_place, suggestion
from caffe.support.files import as_file_name, as_text

TYPES = ("Data", "ImageData")
MIXTURE_SUFFIX = "_mixture"  # of the top that tells a loss how labels were mixed

# A larger source is read as it is needed.
MOST_RESIDENT_BYTES = 1 << 30

_SAMPLE = 8  # records that show whether a source's are of one size
_IN_TESTS = (
    "scale", "mean_file", "mean_value", "std_value", "crop_size", "pad", "force_color",
    "force_gray", "resize_shorter_side",
)  # fmt: skip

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


@dataclass
class Facts:
    """What a model keeps of its source."""

    classes: Sequence[str]
    stored_shape: Sequence[int] | None  # before any crop, unless the records differ in it
    resized_as_caffe: bool


def facts_of(records: _core.Records) -> Facts:
    facts: Facts = vars(records)["facts"]
    return facts


def _new_records(
    reader: Reader, shape: Sequence[int], dtype: Any, read: Callable[[Picks, Picks], Batch]
) -> _core.Records:
    records = _core.Records(reader.count, shape, dtype != np.uint8, reader.colour, read)
    records.others, records.white = reader.other_shapes, reader.white
    records.sorted_by_class = reader.may_be_sorted
    vars(records)["facts"] = Facts(reader.classes, shape, reader.resizes_as_caffe)
    return records


class _Batches:
    """Stacks a reader's records, cropping them first if asked to."""

    def __init__(self, reader: Reader, cropping: Cropping | None = None) -> None:
        self._reader, self._cropping = reader, cropping
        # Crops differ in each epoch, but what they are cut from need be decoded only once.
        self._decoded: dict[int, Record] = {}
        self._room = (
            MOST_RESIDENT_BYTES if cropping and cropping.at_random and reader.decodes else 0
        )
        first = self._record((0, 0))[0]
        self.shape, self.dtype = first.shape, first.dtype

    @property
    def fit_memory(self) -> bool:
        return (
            self._reader.count * math.prod(self.shape) * self.dtype.itemsize <= MOST_RESIDENT_BYTES
        )

    def _record(self, pick: tuple[int, int]) -> Record:
        index, bits = pick
        image, label = (known := self._decoded.get(index)) or self._reader.read(index)
        if not self._cropping:
            return image, label
        with at_place(self._reader.describe(index)):
            if not known:
                image = self._cropping.scaled(image)
                if image.nbytes <= self._room:
                    self._decoded[index], self._room = (image, label), self._room - image.nbytes
            return self._cropping.cut(image, bits), label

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

    def _common_shape(self) -> Sequence[int] | None:
        if self._cropping and self._cropping.shorter_side:
            return None
        sample = range(0, self._reader.count, -(-self._reader.count // _SAMPLE))
        shapes = {self._reader.read(index)[0].shape for index in sample}
        return shapes.pop() if len(shapes) == 1 else None

    def records(self, any_shape: bool = False) -> _core.Records:
        ahead = Prefetcher[Picks, Batch](lambda picks: self.read(picks, any_shape))
        reader = self._reader
        records = _new_records(reader, self.shape, self.dtype, ahead.get)
        if any_shape or self._cropping:
            facts_of(records).stored_shape = self._common_shape()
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


def records_of(reader: ArrayReader) -> _core.Records:
    """Resident records."""
    first = reader.read(0)[0]
    records = _new_records(
        reader,
        first.shape,
        first.dtype,
        lambda picks, _: reader.read_run(slice(picks[0][0], picks[-1][0] + 1)),
    )
    records.make_resident()
    return records


def own_settings(layer: Message) -> Message:
    return layer.image_data_param if layer.type == "ImageData" else layer.data_param


def sharing_key(identity: object, backend: _core.Backend) -> object:
    return identity, backend if backend.is_gpu else None


def _decoded_colour(layer: Message) -> bool | None:
    transform = layer.transform_param
    forces_colour = transform.force_color or layer.data_param.force_encoded_color
    if forces_colour and transform.force_gray:
        raise Error("give force_color or force_gray, not both")
    return True if forces_colour else False if transform.force_gray else None


def parts_of(data: str) -> tuple[str, str | None]:
    """The sources of a data set's training part, and of its test part if it has one."""
    name = data.removeprefix(NAMED_PREFIX)
    if name in (known := (*catalogue.DATA_SETS, folders.IMAGENET300K)):
        return f"{NAMED_PREFIX}{name}/train", f"{NAMED_PREFIX}{name}/test"
    if data.startswith(NAMED_PREFIX) or splits.is_part(data) or arrays.is_source(data):
        return data, data if arrays.has_test_part(data) else None
    if not Path(data).is_dir():
        raise Error(
            f"{data} is neither a named data set nor a folder or file{suggestion(name, known)}"
        )
    found = folders.split_folders(Path(data))
    return str(found["train"]), str(found["test"]) if "test" in found else None


def _open_arrays(layer: Message, source: str, training: bool) -> Reader:
    own, tops = layer.data_param, [top for top in layer.top if not top.endswith(MIXTURE_SUFFIX)]
    stored = arrays.read(source, "train" if training or own.validation else "test", tops, own.array)
    reader = ArrayReader(source, stored)
    reader.may_be_sorted = len(stored.arrays) > 1
    if Cropping.of(layer.transform_param, training).resizes and (
        stored.arrays[0].ndim != 4 or any(array.ndim > 2 for array in stored.arrays[1:])
    ):
        raise Error("resizing needs images, and would not resize arrays that go with them")
    return reader


def _open_whole(layer: Message, training: bool) -> Reader:
    if layer.type == "ImageData":
        return ImageListReader(layer.image_data_param)
    source, colour = as_file_name(layer.data_param.source), _decoded_colour(layer)
    if splits.is_part(source):
        return splits.open_part(source)
    if arrays.is_source(source):
        return _open_arrays(layer, source, training)
    if source.startswith(NAMED_PREFIX):
        name, _, split = source.removeprefix(NAMED_PREFIX).partition("/")
        if name != folders.IMAGENET300K:
            stored = arrays.ArraySet([*named.load(name, split)], [*catalogue.find(name).classes])
            return ArrayReader(source, stored)
        return FolderReader(folders.imagenet300k(split), colour is False)
    if source and Path(source).is_dir() and not folders.is_database(Path(source)):
        return FolderReader(folders.list_folder(Path(source)), colour is False)
    return DatabaseReader(source, colour)


def open_reader(layer: Message, training: bool) -> Reader:
    reader = _open_whole(layer, training)
    if share := own_settings(layer).validation:
        reader.keep(np.flatnonzero(held_out(reader.count, share, reader.labels()) != training))
    return reader


def _read_records(layer: Message, cropping: Cropping) -> tuple[_core.Records, bool]:
    """The records, and whether they are whole and resident."""
    reader = open_reader(layer, cropping.at_random)
    if cropping.resizes:
        cropped = _Batches(reader, cropping)
        is_kept = not cropping.at_random and cropped.fit_memory
        return _make_resident(cropped) if is_kept else _stream(cropped, reader), False
    if isinstance(reader, ArrayReader):
        return records_of(reader), True
    batch = own_settings(layer).batch_size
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
    share = own_settings(layer).validation
    key = sharing_key((identity, share, training) if share else identity, backend)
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


def read_array(path: str) -> NDArray[np.float32]:
    stored = read_binary(as_file_name(path), caffe_pb2.BlobProto())
    with at_place(path):
        return blobproto_to_array(stored)


def for_tests(transform: Message) -> Message:
    """A transform without its randomness."""
    plain = caffe_pb2.TransformationParameter(
        **{field.name: value for field, value in transform.ListFields() if field.name in _IN_TESTS}
    )
    if transform.random_resized_crop and not transform.resize_shorter_side:
        plain.resize_shorter_side = transform.crop_size * 8 // 7
    return plain


def preprocessing(layer: Message, transform: Message, records: _core.Records) -> list[Message]:
    """For each top."""
    facts = facts_of(records)
    first = caffe_pb2.Preprocessing(
        input=layer.top[0],
        transform=transform,
        record_shape=None if facts.stored_shape is None else {"dim": facts.stored_shape},
        colour=records.colour.name,
        white=records.white,
        resized_as_caffe=facts.resized_as_caffe,
    )
    if transform.mean_file:
        first.mean.CopyFrom(array_to_blobproto(read_array(transform.mean_file)))
        first.transform.ClearField("mean_file")
    steps = [first]
    for top, shape in zip(layer.top[1:], records.others, strict=False):
        steps.append(caffe_pb2.Preprocessing(input=top, record_shape={"dim": shape}, white=0))
        if transform.crop_size and len(shape) > 1 and shape[-2:] == records.shape[1:]:
            steps[-1].transform.crop_size = transform.crop_size
    return steps


def find_beside(layer: Message, prototxt: str) -> None:
    """A file that the working directory lacks is sought beside the net's prototxt."""
    for own, name in (
        (layer.data_param, "source"),
        (layer.transform_param, "mean_file"),
        (layer.infogain_loss_param, "source"),
    ):
        written, part = getattr(own, name), ""
        if splits.is_part(written):
            written, part = written[: (at := written.rindex("#"))], written[at:]
        beside = Path(as_file_name(prototxt)).parent / as_file_name(written)
        if written and not os.path.exists(as_file_name(written)) and os.path.exists(beside):  # noqa: PTH110
            setattr(own, name, as_text(beside) + part)


def attach_files(spec: _core.LayerSpec, layer: Message, phase: int, backend: _core.Backend) -> None:
    if layer.type == "InfogainLoss" and len(layer.bottom) < 3 and layer.infogain_loss_param.source:
        spec.file_values = read_array(layer.infogain_loss_param.source).ravel().tolist()
    if layer.type not in TYPES:
        return
    training = (layer.phase if layer.HasField("phase") else phase) == caffe_pb2.TRAIN
    spec.records = records = open_records(layer, training, backend)
    if mean_file := layer.transform_param.mean_file:
        mean, shape = read_array(mean_file), tuple(records.shape)
        if mean.shape not in (shape, (1, *shape)):
            raise Error(f"the mean in {mean_file} is {mean.shape}, but the images are {shape}")
        spec.file_values = mean.ravel().tolist()
