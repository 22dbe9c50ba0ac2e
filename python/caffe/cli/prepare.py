"""caffe new, caffe data and caffe export."""

import argparse
import shlex

from caffe import export as exporting
from caffe import models
from caffe._core import Error
from caffe.cli.flags import listed, required
from caffe.cli.model_flags import is_preprocessing_given, open_model
from caffe.data import catalogue, folders, named
from caffe.data.databases import creating_database, require_new
from caffe.proto.arrays import array_to_datum


def new(options: argparse.Namespace) -> None:
    """Write the prototxt files of a ready-made model."""
    if options.list:
        print(*models.NAMES, sep="\n")
        return
    if options.folder is None:
        raise Error("new needs a model and a folder, as in: caffe new mnist/FQReLU-QIP-1 my-model")
    project = models.build(
        options.model,
        options.init,
        options.data,
        options.epochs,
        options.augment,
        classes=options.classes,
        image_size=options.image_size,
        batch_size=options.batch_size,
        cosine=options.cosine,
        recipe=options.recipe,
    )
    solver = project.write(options.folder, options.force)
    shape = " x ".join(map(str, project.deploy.layer[0].input_param.shape[0].dim[1:]))
    print(f"Wrote {options.model}, for images of {shape}, to {options.folder}.")
    if share := project.train_test.layer[0].data_param.validation:
        print(f"The data has no test part, so {share:.0%} of it is held out for the tests.")
    print("To train it:")
    print(f"  caffe train --solver {shlex.quote(str(solver))}")


def _select_imagenet(options: argparse.Namespace) -> None:
    if not options.source or options.lmdb:
        raise Error(f"{options.name} takes --from, with ImageNet's folder, and no --lmdb")
    for split, listing in zip(
        ("train", "test"), folders.select_imagenet300k(options.source), strict=True
    ):
        print(
            f"{len(listing.files)} images of {len(listing.classes)} classes in {listing.root}: "
            f'source: "dataset:{options.name}/{split}"'
        )


def data(options: argparse.Namespace) -> None:
    """Download or import a data set."""
    if options.name == folders.IMAGENET300K:
        return _select_imagenet(options)
    name, splits = options.name, catalogue.find(options.name).sizes
    for split in splits if options.lmdb else ():
        require_new(options.lmdb / split)
    if options.source:
        named.install(name, options.source)
    for split in splits:
        images, labels = named.load(name, split)
        print(f'{len(images)} images in {named.folder_of(name)}: source: "dataset:{name}/{split}"')
        if options.lmdb:
            # The keys of Caffe's CIFAR-10 and MNIST converters.
            key = b"%05d" if images.shape[1] == 3 else b"%08d"
            records = (array_to_datum(x, int(y)) for x, y in zip(images, labels, strict=True))
            entries = ((key % i, datum.SerializeToString()) for i, datum in enumerate(records))
            with creating_database(options.lmdb / split) as put:
                put(entries)
            print(f"Wrote the LMDB {options.lmdb / split}")


def export(options: argparse.Namespace) -> None:
    """Write a trained model for BVLC Caffe or for ONNX."""
    sizes = listed(options.input_shape)
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise Error(f'--input-shape takes sizes such as 3,224,224, not "{options.input_shape}"')
    weights = listed(required(options, "weights"))
    settings = {
        "overwrite": options.force,
        "fixed_size": options.fixed_size,
        "check": options.check,
    }
    if options.model and not is_preprocessing_given(options):
        settings |= {
            "input_shape": list(map(int, sizes)),
            "level": options.level,
            "stages": listed(options.stage),
        }
        files = exporting.export(options.model, weights, options.format, options.out, **settings)
        print("Wrote", " and ".join(map(str, files)))
        return
    if sizes or options.level is not None or options.stage:
        raise Error("--input-shape, --level and --stage need --model, and no preprocessing")
    model = open_model(options)
    print("Wrote", " and ".join(map(str, model.export(options.out, options.format, **settings))))
    for own in model.inputs:
        print(f'Its input "{own.stated.input}" takes {own.describe()}.')
