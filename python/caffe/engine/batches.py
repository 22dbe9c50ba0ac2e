"""Cuts arrays of any length into a net's batches, so that no result depends on padding."""

from collections.abc import Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe._core import Error
from caffe.engine.advice import uses_batch_statistics
from caffe.engine.runner import Arrays

if TYPE_CHECKING:
    from caffe.engine.net import Net


def _may_pad(net: "Net", results: list[str], size: int) -> bool:
    """Padding keeps the net's shapes, which may be fixed. It must not reach any result."""
    return all(
        net.blobs[name].shape[:1] == (size,) for name in results if name in net.blobs
    ) and not any(
        node.type == "Python" or uses_batch_statistics(node, net.graph) for node in net.graph.nodes
    )


def _set_batch_size(net: "Net", size: int) -> None:
    for name in net.inputs:
        net.blobs[name].reshape(size, *net.blobs[name].shape[1:])


def of(
    net: "Net", arrays: Mapping[str, ArrayLike], extra: list[str]
) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """Each batch, and how many real items it has."""
    items = {name: np.asarray(values) for name, values in arrays.items()}
    lengths = {name: len(values) for name, values in items.items()}
    if len(set(lengths.values())) != 1 or not items.keys() <= net.blobs.keys():
        raise Error(f"the net needs as many items for each of {net.inputs}, but got {lengths}")
    size, total = net.blobs[next(iter(items))].shape[0], max(lengths.values())
    whole = total - total % size
    for first in range(0, whole, size):
        yield size, {name: values[first : first + size] for name, values in items.items()}
    rest = {name: values[whole:] for name, values in items.items()}
    if not (count := total - whole):
        return
    net.reshape()
    if _may_pad(net, net.outputs + extra, size):
        yield (
            count,
            {
                name: np.pad(v, [(0, size - count)] + [(0, 0)] * (v.ndim - 1))
                for name, v in rest.items()
            },
        )
        return
    _set_batch_size(net, count)
    try:
        yield count, rest
    finally:
        _set_batch_size(net, size)


def join(batches: Iterable[tuple[int, Arrays]]) -> Arrays:
    """Concatenate the real items of each batch. A scalar gives one value for each batch."""
    parts: dict[str, list[NDArray[np.float32]]] = {}
    for count, arrays in batches:
        for name, values in arrays.items():
            parts.setdefault(name, []).append(np.atleast_1d(values)[:count].copy())
    return {name: np.concatenate(pieces) for name, pieces in parts.items()}
