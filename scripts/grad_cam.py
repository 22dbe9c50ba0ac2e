"""Draws which parts of a photo speak for its likeliest classes (Grad-CAM, arXiv 1610.02391)."""

import argparse

import numpy as np
from matplotlib.figure import Figure
from pictures import Array, Subject, parser_for, run

import caffe


def class_map(subject: Subject, features: str, scores: str, chosen: int) -> Array:
    net = subject.net
    seed = net.blobs[scores].diff
    seed[...] = 0
    seed[0, chosen] = 1
    net.backward([features], start=subject.last_writer(scores), param_diffs=False)
    weights = net.blobs[features].diff[0].mean((1, 2), keepdims=True)
    return np.asarray(np.maximum((weights * net.blobs[features].data[0]).sum(0), 0))


def draw(subject: Subject, options: argparse.Namespace) -> None:
    net, last = subject.net, subject.net.graph.nodes[-1]
    features = subject.features(options.blob, 1)
    scores = net.graph.blob_names[(last.bottom if last.type == "Softmax" else last.top)[0]]
    subject.show(photo := caffe.io.resize_image(subject.photo, subject.image.shape[2:]))
    outputs = net.forward([features])[net.graph.blob_names[last.top[0]]]
    likelihoods = outputs[0].reshape(len(outputs[0]), -1).mean(1)
    likeliest = np.argsort(-likelihoods)[: max(options.top, 1)]
    figure = Figure((3.5 * len(likeliest), 3.8), layout="constrained")
    for index, chosen in enumerate(likeliest, start=1):
        axes = figure.add_subplot(1, len(likeliest), index, xticks=[], yticks=[])
        axes.set_title(f"class {chosen}: {likelihoods[chosen]:.2f}")
        axes.imshow(photo.squeeze(), cmap="gray", extent=(0, 1, 1, 0))
        heat = class_map(subject, features, scores, chosen)
        axes.imshow(
            heat, cmap="inferno", vmin=0, alpha=0.55, extent=(0, 1, 1, 0), interpolation="bilinear"
        )
    figure.savefig(options.out, dpi=120)


if __name__ == "__main__":
    parser = parser_for(__doc__, "grad-cam.png")
    parser.add_argument("--top", type=int, default=3, help="how many classes (default: 3)")
    run(parser, draw)
