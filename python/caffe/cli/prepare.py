"""caffe new and caffe data."""

import argparse
import shlex
import tempfile
from pathlib import Path

from caffe import models
from caffe._core import Error
from caffe.data import catalogue, named


def new(options: argparse.Namespace) -> None:
    """Write the prototxt files of a ready-made model."""
    if options.list:
        print(*models.MODELS, sep="\n")
        return
    if options.folder is None:
        raise Error("new needs a model and a folder, as in: caffe new mnist/FQReLU-QIP-1 my-model")
    project = models.build(
        options.model, options.init, options.data, options.epochs, options.augment
    )
    solver = project.write(options.folder, options.force)
    print(f"Wrote {options.model} to {options.folder}. To train it:")
    print(f"  caffe train --solver {shlex.quote(str(solver))}")


def data(options: argparse.Namespace) -> None:
    """Download or import a data set."""
    name, splits = options.name, catalogue.find(options.name).sizes
    for split in splits if options.lmdb else ():
        if (options.lmdb / split).exists():
            raise Error(f"{options.lmdb / split} already exists")
    if options.source:
        named.install(name, options.source)
    for split in splits:
        images, labels = named.load(name, split)
        print(f'{len(images)} images in {named.folder_of(name)}: source: "dataset:{name}/{split}"')
        if not options.lmdb:
            continue
        from caffe.data.databases import write_lmdb

        options.lmdb.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=options.lmdb) as scratch:
            write_lmdb(Path(scratch, split), images, labels)
            Path(scratch, split).rename(options.lmdb / split)
        print(f"Wrote the LMDB {options.lmdb / split}")
