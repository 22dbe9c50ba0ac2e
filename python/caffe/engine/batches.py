"""Cuts arrays of any length into a net's batches, so that no result depends on padding."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from caffe._core import Error
from caffe.engine.advice import uses_batch_statistics
from caffe.engine.graph import Graph
from caffe.engine.runner import Arrays

if TYPE_CHECKING:
    from caffe.engine.net import Net


@dataclass(frozen=True)
class Batch:
    """What it takes to join a batch's results to those of the others."""

    items: int  # without padding
    # The blobs that have a row for each box found, and not for each item. For those whose rows
    # start with the image's index, the type of the layer that finds them.
    found: Mapping[str, str | None]


def _found_blobs(graph: Graph) -> dict[str, str | None]:
    found: dict[int, str | None] = {}
    for node in graph.nodes:
        if node.sizes_vary or any(blob in found for blob in node.bottom):
            found |= dict.fromkeys(node.top, found[node.bottom[0]] if node.is_inserted else None)
        if node.sizes_vary:
            found[node.top[0]] = node.type
    return {graph.blob_names[blob]: kind for blob, kind in found.items()}


def _may_pad(net: "Net", results: list[str], size: int) -> bool:
    """Padding keeps the net's shapes, which may be fixed. It must not reach any result."""
    return all(
        net.blobs[name].shape[:1] == (size,) for name in results if name in net.blobs
    ) and not any(
        node.type == "Python" or node.sizes_vary or uses_batch_statistics(node, net.graph)
        for node in net.graph.nodes
    )


def _set_batch_size(net: "Net", size: int) -> None:
    for name in net.inputs:
        net.blobs[name].reshape(size, *net.blobs[name].shape[1:])


def of(
    net: "Net", arrays: Mapping[str, ArrayLike], extra: list[str]
) -> Generator[tuple[Batch, dict[str, Any]], None, None]:
    """Each batch, and its arrays."""
    items = {name: np.asarray(values) for name, values in arrays.items()}
    lengths = {name: len(values) for name, values in items.items()}
    if len(set(lengths.values())) != 1 or not items.keys() <= net.blobs.keys():
        raise Error(f"the net needs as many items for each of {net.inputs}, but got {lengths}")
    size, total = net.blobs[next(iter(items))].shape[0], max(lengths.values())
    whole, found = total - total % size, _found_blobs(net.graph)
    for first in range(0, whole, size):
        yield (
            Batch(size, found),
            {name: values[first : first + size] for name, values in items.items()},
        )
    rest = {name: values[whole:] for name, values in items.items()}
    if not (count := total - whole):
        return
    net.reshape()
    if _may_pad(net, net.outputs + extra, size):
        yield (
            Batch(count, found),
            {
                name: np.pad(v, [(0, size - count)] + [(0, 0)] * (v.ndim - 1))
                for name, v in rest.items()
            },
        )
        return
    _set_batch_size(net, count)
    try:
        yield Batch(count, found), rest
    finally:
        _set_batch_size(net, size)


def _join_detections(pieces: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    """As one large batch gives them: rows with label -1 stay only if there are no others."""
    rows = np.concatenate(pieces, axis=2)
    is_real = rows[0, 0, :, 1] >= 0
    return rows[:, :, is_real] if is_real.any() else rows


def join(batches: Iterable[tuple[Batch, Arrays]]) -> Arrays:
    """Concatenate the real items of each batch. A scalar gives one value for each batch."""
    parts: dict[str, list[NDArray[np.float32]]] = {}
    found: Mapping[str, str | None] = {}
    earlier = 0
    for batch, arrays in batches:
        found = batch.found
        for name, values in arrays.items():
            own = np.atleast_1d(values)[: None if name in found else batch.items].copy()
            if found.get(name):
                own[..., 0] += earlier
            parts.setdefault(name, []).append(own)
        earlier += batch.items
    return {
        name: (_join_detections if found.get(name) == "DetectionOutput" else np.concatenate)(pieces)
        for name, pieces in parts.items()
    }
