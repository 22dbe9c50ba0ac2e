"""What a builder has to know of its data: the images' shape and number, and the classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from caffe._core import Error
from caffe.data import catalogue, folders, sources
from caffe.data.catalogue import NAMED_PREFIX
from caffe.data.readers import ArrayReader, FolderReader, Reader
from caffe.proto import caffe_pb2
from caffe.support.files import as_text

VALIDATION = 0.1  # of data that has no test part

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "F")
_ORIENTATION, _FIRST_TURNED = 0x0112, 5


@dataclass
class Images:
    sources: tuple[str, str]  # for training and testing
    counts: tuple[int, int]
    classes: int
    channels: int = 3
    size: tuple[int, int] | None = None  # if they all have one
    white: float = 255
    validation: float = 0  # if the test is on that share of the training source
    is_named: bool = False
    mean: Sequence[float] = ()  # with the deviation, of values that are no pixels
    deviation: Sequence[float] = ()


def _common_shape(readers: Sequence[Reader]) -> tuple[int, tuple[int, int] | None]:
    """From the files' headers. Colour and no size, as soon as two sizes differ."""
    from PIL import Image

    sizes, is_grey = set(), True
    for path in (reader.describe(index) for reader in readers for index in range(reader.count)):
        try:
            with Image.open(path) as image:
                turns = (
                    "exif" in image.info and image.getexif().get(_ORIENTATION, 0) >= _FIRST_TURNED
                )
                sizes.add(image.size if turns else image.size[::-1])
                is_grey &= image.mode in _GREY_MODES
        except (OSError, ValueError, Image.DecompressionBombError):
            return 3, None
        if len(sizes) > 1:
            return 3, None
    return 1 if is_grey else 3, sizes.pop()


def _open(source: str, training: bool) -> Reader:
    layer = caffe_pb2.LayerParameter(type="Data", top=["data", "label"])
    layer.data_param.source = as_text(source)
    return sources.open_reader(layer, training)


def _named(name: str) -> Images | None:
    parts = f"{NAMED_PREFIX}{name}/train", f"{NAMED_PREFIX}{name}/test"
    if known := catalogue.DATA_SETS.get(name):
        counts = known.sizes["train"], known.sizes["test"]
        return Images(
            parts, counts, len(known.classes), known.shape[0], known.shape[1:], is_named=True
        )
    if name != folders.IMAGENET300K:
        return None
    if not folders.has_imagenet300k():
        return Images(parts, (300_000, 50_000), 1000, is_named=True)
    training, testing = map(folders.imagenet300k, ("train", "test"))
    return Images(
        parts, (len(training.files), len(testing.files)), len(training.classes), is_named=True
    )


def of_sources(training: str, testing: str | None, validation: float) -> Images:
    if training.startswith(NAMED_PREFIX):
        name = training.removeprefix(NAMED_PREFIX).partition("/")[0]
        if (named := _named(name)) and named.sources == (training, testing):
            return named
    readers = [_open(training, True), *([_open(testing, False)] if testing else [])]
    first, validation = readers[0], 0 if testing else validation
    held = round(first.count * validation)
    if isinstance(first, FolderReader):
        channels, size = _common_shape(readers)
    elif len(shape := first.read(0)[0].shape) == 3 and shape[0] in (1, 3):
        channels, size = shape[0], (shape[1], shape[2])
    else:
        raise Error(f"the ready-made models take grey or colour images, not records of {shape}")
    labels = [x.labels() if isinstance(x, ArrayReader) else None for x in readers]
    if isinstance(first, ArrayReader) and any(own is None for own in labels):
        raise Error("the ready-made models need a class for each image: a name, or a number from 0")
    classes = len(first.classes) or 1 + max(
        int(own.max()) if own is not None else max(x.read(i)[1] for i in range(x.count))
        for x, own in zip(readers, labels, strict=True)
    )
    if classes < 2:
        raise Error(f"{training} has only one class. It needs a folder of images for each")
    counts = first.count - held, readers[1].count if testing else held
    images = Images(
        (training, testing or training), counts, classes, channels, size, first.white, validation
    )
    if isinstance(first, ArrayReader) and not first.white:
        sample = first.stored.arrays[0][:: -(-first.count // 1000)]
        images.mean = sample.mean((0, 2, 3), dtype=float).tolist()
        images.deviation = [x or 1 for x in sample.std((0, 2, 3), dtype=float).tolist()]
    return images


def find(data: str) -> Images:
    """A named set, a folder of class folders, an .npz file or an LMDB."""
    name = data.removeprefix(NAMED_PREFIX)
    source = str(Path(data).resolve()) if Path(data).exists() else data
    return _named(name) or of_sources(*sources.parts_of(source), VALIDATION)
