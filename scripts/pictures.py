"""What the scripts that look inside a trained classifier share: their flags, net and photo."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import caffe
from caffe.engine.description import Description
from caffe.models.imagenet import DEVIATION, MEAN

Array = NDArray[Any]


def parser_for(description: str | None, out: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", type=Path, help="a deploy prototxt")
    parser.add_argument("weights", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--blob", help="a map of features (default: chosen by its depth)")
    parser.add_argument("--out", type=Path, default=Path(out))
    group = parser.add_argument_group(
        "preprocessing", "The net gets (pixels - mean) / deviation. The defaults are the ResNets'."
    )
    group.add_argument("--mean", nargs="+", type=float, default=MEAN, help="from 0 to 255")
    group.add_argument("--deviation", nargs="+", type=float, default=DEVIATION)
    group.add_argument("--bgr", action="store_true", help="as most of Caffe's own models need")
    return parser


class Subject:
    """A net that passes gradients down to its image."""

    def __init__(self, options: argparse.Namespace) -> None:
        description = Description.read(options.model)
        description.param.force_backward = True
        self.net = caffe.Net.from_description(
            description, description.state(caffe.TEST, None, None), 0
        )
        self.net.fill_from([options.weights])
        if not self.net.inputs or len(self.net.blobs[self.net.inputs[0]].shape) != 4:
            raise caffe.Error(f"{options.model} has no Input layer for images. Give the deploy net")
        self.image = self.net.blobs[self.net.inputs[0]]
        channels = self.image.channels
        self.photo = caffe.io.load_image(options.photo, channels == 3)
        self._order = slice(None, None, -1 if options.bgr else 1)
        self._mean, self._deviation = (
            np.resize(v, channels) for v in (options.mean, options.deviation)
        )

    def show(self, photo: Array) -> None:
        """Gives the net a picture of any size, as (height, width, channels) from 0 to 1."""
        values = (255 * photo[..., self._order] - self._mean) / self._deviation
        self.image.reshape(1, values.shape[2], *values.shape[:2])
        self.image.data[0] = values.transpose(2, 0, 1)

    def gradient(self) -> Array:
        """With respect to that picture."""
        slopes = self.image.diff[0].transpose(1, 2, 0) * 255 / self._deviation
        return np.asarray(slopes[..., self._order])

    def features(self, name: str | None, depth: float) -> str:
        """The blob of that name, or else the map that lies so far along the net, from 0 to 1."""
        graph = self.net.graph
        tops = (
            top for node in graph.nodes if node.bottom and not node.is_inserted for top in node.top
        )
        maps = [graph.blob_names[i] for i in tops if min(graph.blobs[i].shape[2:], default=0) > 1]
        if not maps or (name and name not in maps):
            raise caffe.Error(f"--blob must be a map of features: {', '.join(dict.fromkeys(maps))}")
        return name or maps[round(depth * (len(maps) - 1))]

    def last_writer(self, blob: str) -> str:
        return [name for name, tops in self.net.top_names.items() if blob in tops][-1]


def run(
    parser: argparse.ArgumentParser, draw: Callable[[Subject, argparse.Namespace], None]
) -> None:
    options = parser.parse_args()
    try:
        if caffe.has_gpu():
            caffe.set_mode_gpu()
        draw(Subject(options), options)
    except (caffe.Error, OSError) as error:
        sys.exit(str(error))
    print(f"Wrote {options.out}")
