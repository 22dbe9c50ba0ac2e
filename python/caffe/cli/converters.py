"""Caffe's companion commands."""

import argparse
import contextlib
import os
import random
from pathlib import Path

import numpy as np

from caffe._core import Blob, Error
from caffe.cli.flags import listed
from caffe.data import images
from caffe.data.databases import Entries, creating_database
from caffe.data.readers import DatabaseReader
from caffe.engine import device
from caffe.engine.description import Description
from caffe.engine.net import TEST, Net
from caffe.proto import Message, caffe_pb2
from caffe.proto.arrays import array_to_datum
from caffe.proto.files import read_binary, read_text, to_text
from caffe.proto.upgrade import upgrade_net, upgrade_solver
from caffe.support.errors import at_place, suggestion
from caffe.support.files import read_bytes, write_new
from caffe.support.logs import log


def _image_datum(path: str, label: int, options: argparse.Namespace) -> Message:
    content = read_bytes(path)
    with at_place(path):
        image = images.decode(
            content, not options.gray, (options.resize_height, options.resize_width)
        )
        if not (options.encoded or options.encode_type):
            return array_to_datum(image, label)
        own_type = Path(path).suffix[1:].lower()
        wanted = options.encode_type.lower().lstrip(".") or own_type
        if wanted != own_type or not np.array_equal(image, images.decode(content, None)):
            content = images.encode(image, wanted)
    return caffe_pb2.Datum(data=content, label=label, encoded=True)


def _image_entries(options: argparse.Namespace) -> Entries:
    lines = images.read_image_list(options.list)
    if options.shuffle:
        random.shuffle(lines)
    log.info("A total of %d images.", len(lines))
    sizes, written = set(), 0
    for index, (name, label) in enumerate(lines):
        try:
            datum = _image_datum(images.locate(options.root, name), label, options)
        except Error as error:
            log.warning("Skipping an image: %s", error)
            continue
        sizes.add((datum.channels, datum.height, datum.width))
        if options.check_size and len(sizes) > 1:
            raise Error(f"{name} differs in size from the images before it")
        yield os.fsencode(f"{index:08}_{name}"), datum.SerializeToString()
        if (written := written + 1) % 1000 == 0:
            log.info("Processed %d files.", written)
    if not written:
        raise Error(f"none of the images in {options.list} could be read")
    log.info("Processed %d files, and skipped %d.", written, len(lines) - written)


def convert_imageset(options: argparse.Namespace) -> None:
    """Write a list of images to a database."""
    if bool(options.resize_height) != bool(options.resize_width):
        raise Error("give both --resize_height and --resize_width, or neither")
    with creating_database(options.database, options.backend) as put:
        put(_image_entries(options))


def compute_image_mean(options: argparse.Namespace) -> None:
    """Average the images of a database."""
    reader = DatabaseReader(options.database)
    total = np.zeros(reader.read(0)[0].shape)
    for index in range(reader.count):
        image = reader.read(index)[0]
        if image.shape != total.shape:
            raise Error(
                f"{reader.describe(index)} is {image.shape}, but the first is {total.shape}"
            )
        total += image
    mean = total / reader.count
    log.info("Processed %d files.", reader.count)
    if options.output:
        axes = dict(zip(("channels", "height", "width"), mean.shape, strict=True))
        blob = caffe_pb2.BlobProto(num=1, data=mean.ravel().tolist(), **axes)
        write_new(options.output, blob.SerializeToString(), options.force)
    log.info("Number of channels: %d", len(mean))
    for channel, plane in enumerate(mean):
        log.info("mean_value channel [%d]: %g", channel, plane.mean())


def _feature_entries(blob: Blob, first: int) -> Entries:
    items = blob.data.reshape(blob.num, blob.channels, blob.height, blob.width)
    for index, item in enumerate(items, start=first):
        yield b"%010d" % index, array_to_datum(item).SerializeToString()


def extract_features(options: argparse.Namespace) -> None:
    """Write a net's blobs for some batches to databases."""
    names, paths = listed(options.blobs), [Path(path) for path in listed(options.databases)]
    if len(names) != len(paths):
        raise Error(f"there are {len(names)} blobs for {len(paths)} databases")
    if len({path.resolve() for path in paths}) < len(paths):
        raise Error("each blob needs a database of its own")
    if options.mode == "GPU":
        device.set_device(options.device_id)
        device.set_mode_gpu()
    net = Net(options.model, TEST, weights=options.weights)
    for name in names:
        if name not in net.blobs:
            raise Error(f'the net has no blob "{name}"{suggestion(name, net.blobs)}')
    net.advice.require_complete([options.weights], [net.graph.blob_names.index(n) for n in names])
    counts = [0] * len(names)
    with contextlib.ExitStack() as stack:
        puts = [stack.enter_context(creating_database(path, options.backend)) for path in paths]
        for _ in range(options.batches):
            net.forward()
            for index, name in enumerate(names):
                puts[index](_feature_entries(net.blobs[name], counts[index]))
                counts[index] += net.blobs[name].num
    for name, count in zip(names, counts, strict=True):
        log.info("Extracted features of %d query images for feature blob %s", count, name)


def upgrade_net_proto_text(options: argparse.Namespace) -> None:
    """Bring a net prototxt up to date."""
    write_new(
        options.output, to_text(Description.read(options.input).param).encode(), options.force
    )


def upgrade_net_proto_binary(options: argparse.Namespace) -> None:
    """Bring a caffemodel up to date."""
    net = read_binary(options.input, caffe_pb2.NetParameter())
    with at_place(options.input):
        upgrade_net(net)
    write_new(options.output, net.SerializeToString(), options.force)


def upgrade_solver_proto_text(options: argparse.Namespace) -> None:
    """Bring a solver prototxt up to date."""
    read_text(options.input, solver := caffe_pb2.SolverParameter())
    with at_place(options.input):
        upgrade_solver(solver)
    write_new(options.output, to_text(solver).encode(), options.force)
