"""Changes a photo to excite one of a net's blobs, from coarse detail to fine (DeepDream)."""

import argparse

import numpy as np
from matplotlib.image import imsave
from pictures import Array, Subject, parser_for, run

import caffe

OCTAVE = 1.4  # the ratio of one size to the next


def excite(subject: Subject, photo: Array, features: str, options: argparse.Namespace) -> Array:
    net, layer, random = subject.net, subject.last_writer(features), np.random.default_rng(0)
    for _ in range(options.steps):
        shift = random.integers(-16, 17, 2)  # or the net's strides would show as a grid
        subject.show(np.roll(photo, shift, (0, 1)))
        net.forward(end=layer)
        net.blobs[features].diff[...] = net.blobs[features].data
        net.backward(start=layer, param_diffs=False)
        slopes = np.roll(subject.gradient(), -shift, (0, 1))
        photo = np.clip(photo + options.rate / 255 * slopes / (np.abs(slopes).mean() + 1e-20), 0, 1)
    return photo


def draw(subject: Subject, options: argparse.Namespace) -> None:
    features = subject.features(options.blob, 0.6)
    dream, detail = subject.photo, np.zeros_like(subject.photo)
    for octave in reversed(range(options.octaves)):
        size = np.ceil(np.divide(subject.photo.shape[:2], OCTAVE**octave)).tolist()
        base = caffe.io.resize_image(subject.photo, size)
        dream = excite(subject, base + caffe.io.resize_image(detail, size), features, options)
        detail = dream - base
    imsave(options.out, np.clip(dream, 0, 1).squeeze(), cmap="gray", vmin=0, vmax=1)


if __name__ == "__main__":
    parser = parser_for(__doc__, "dream.png")
    parser.add_argument("--octaves", type=int, default=3, help="how many sizes (default: 3)")
    parser.add_argument("--steps", type=int, default=10, help="at each size (default: 10)")
    parser.add_argument("--rate", type=float, default=1.5, help="a step's mean, from 0 to 255")
    run(parser, draw)
