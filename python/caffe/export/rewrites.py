"""Layers that equal one of Caffe's own become that one, for every format."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

from caffe.export.deployed import Layer

# Changes a copy of the layer. It may replace blobs, but not write to them.
Rewrite = Callable[[Layer], None]

REWRITES: dict[str, Rewrite] = {}


def rewrites(*types: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(types, rewrite))
        return rewrite

    return register


def rewritten(layer: Layer) -> Layer:
    copy = replace(layer, param=deepcopy(layer.param), blobs=list(layer.blobs))
    if rewrite := REWRITES.get(layer.param.type):
        rewrite(copy)
    return copy
