"""Lets the moving average of a net's weights stand in for them."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from caffe._core import Blob
from caffe.engine.graph import Graph
from caffe.engine.layer import BlobVec, Layer


def learnables(graph: Graph) -> list[Blob]:
    found: dict[int, Blob] = {}
    for node in graph.nodes:
        for number, blob in zip(node.learnables, node.blobs, strict=True):
            found.setdefault(number, blob)
    return list(found.values())


def with_blobs(graph: Graph, blobs: Sequence[Blob]) -> Graph:
    """The graph with these for its learnables, if there are any."""
    if not blobs:
        return graph
    other = copy.copy(graph)
    other.nodes = [replace(node, layer=Layer(node.param)) for node in graph.nodes]
    for node in other.nodes:
        node.layer.blobs = BlobVec(blobs[number] for number in node.learnables)
    return other


@contextmanager
def swapped_in(blobs: Sequence[Blob], graph: Graph) -> Iterator[None]:
    pairs = [(own, own.read().copy(), x) for x, own in zip(blobs, learnables(graph), strict=False)]
    try:
        for own, _, other in pairs:
            own.data[...] = other.read()
        yield
    finally:
        for own, values, _ in pairs:
            own.data[...] = values
