"""Draws where one point of a photo looks, in each attention block of a trained model.

A block attends along the height and then along the width, so its map is the product of the two
layers' weights, each averaged over its heads.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

import caffe
from caffe.data import images
from caffe.data.cropping import Cropping
from caffe.engine.description import Description
from caffe.models.imagenet import DEVIATION, MEAN
from caffe.proto.files import to_text
from caffe.support.errors import at_place
from caffe.support.files import read_bytes

Array = NDArray[Any]


def open_with_weight_tops(model: Path, weights: Path) -> tuple[caffe.Net, list[tuple[str, str]]]:
    """Also returns the names of each block's two layers, which get the tops NAME/weights."""
    param = Description.read(model).param
    layers = [layer for layer in param.layer if layer.type == "AxialAttention"]
    for layer in layers:
        layer.top[1:] = [f"{layer.name}/weights"]
    axes = [layer.axial_attention_param.axis for layer in layers]
    if not layers or axes != [0, 1] * (len(layers) // 2):
        raise caffe.Error(
            f"{model} has no pairs of AxialAttention layers, along the height and then the width"
        )
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, model.name).write_text(to_text(param), "utf-8")
        net = caffe.Net(Path(scratch, model.name), caffe.TEST, weights=weights)
    if not net.inputs:
        raise caffe.Error(f"{model} has no Input layer. Give the deploy net")
    return net, [(a.name, b.name) for a, b in zip(layers[::2], layers[1::2], strict=True)]


def block_map(net: caffe.Net, block: tuple[str, str], x: float, y: float) -> Array:
    along_height, along_width = (net.blobs[f"{name}/weights"].data[0] for name in block)
    _, height, width = along_height.shape
    row, column = min(int(y * height), height - 1), min(int(x * width), width - 1)
    to_columns = along_width[:, row, column].reshape(-1, width).mean(0)
    return np.asarray(along_height[:, row].reshape(-1, height, width).mean(0) * to_columns)


def draw(photo: Array, maps: dict[str, Array], x: float, y: float) -> Figure:
    columns = min(len(maps), 4)
    rows = math.ceil(len(maps) / columns)
    figure = Figure((3 * columns, 3.2 * rows), layout="constrained")
    for index, (name, shares) in enumerate(maps.items(), start=1):
        axes = figure.add_subplot(rows, columns, index, xticks=[], yticks=[])
        axes.set_title(
            f"{name}\npeak {shares.max() * shares.size:.1f} times uniform", size=9, parse_math=False
        )
        axes.imshow(photo.transpose(1, 2, 0).squeeze(), cmap="gray", extent=(0, 1, 1, 0))
        axes.imshow(
            shares, cmap="inferno", vmin=0, alpha=0.6, extent=(0, 1, 1, 0), interpolation="bilinear"
        )
        axes.plot(x, y, "c+", markersize=12, markeredgewidth=2)
    return figure


def run(options: argparse.Namespace) -> None:
    net, blocks = open_with_weight_tops(options.model, options.weights)
    data, content = net.blobs[net.inputs[0]], read_bytes(options.photo)
    _, channels, _, side = data.shape
    with at_place(options.photo):
        image = images.decode_photo(content) if channels == 3 else images.decode(content, False)
        cropping = Cropping(side, shorter_side=side * 8 // 7)
        photo = cropping.cut(cropping.scaled(image), 0)
    mean, deviation = np.array([MEAN, DEVIATION])[:, :channels, None, None]
    data.data[...] = (photo - mean) / deviation
    net.forward()
    maps = {" + ".join(block): block_map(net, block, *options.point) for block in blocks}
    draw(photo, maps, *options.point).savefig(options.out, dpi=120)
    print(f"Wrote {options.out}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a deploy.prototxt from caffe new")
    parser.add_argument("weights", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument(
        "--point", nargs=2, type=float, default=(0.5, 0.5), metavar=("X", "Y"), help="from 0 to 1"
    )
    parser.add_argument("--out", type=Path, default=Path("attention.png"))
    options = parser.parse_args()
    if not all(0 <= coordinate <= 1 for coordinate in options.point):
        parser.error("the point's coordinates must be from 0 to 1")
    try:
        run(options)
    except (caffe.Error, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
