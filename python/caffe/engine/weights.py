"""Copies between a net's parameters and a caffemodel, binary or HDF5."""

import os
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
from numpy.typing import NDArray

from caffe._core import Blob, Error, Net
from caffe.engine.graph import Graph, Node
from caffe.proto import Message, caffe_pb2, wire
from caffe.proto.arrays import blobproto_to_array, has_old_shape, in_shape_of
from caffe.proto.fields import Lifted
from caffe.proto.files import read_weights
from caffe.support.errors import at_place, some_of
from caffe.support.files import StrPath, as_text
from caffe.support.hdf5 import add_array, create_hdf5, is_hdf5, open_hdf5
from caffe.support.logs import log

Assignments = list[tuple[Blob, NDArray[np.float32]]]
Parameters = Mapping[str, Sequence[Blob]]
# Whether a layer is to have the file's weights, given how they misfit it, if they do.
Takes = Callable[[str, Error | None], bool]

TRAINED_IN_HDF5 = "trained"

# By a layer's type and a file's count of blobs.
_OTHER_FORMS = {
    ("BatchNorm", 5): "in NVCaffe. Add batch_norm_param { scale_bias: true }",
    ("BN", 2): "in SegNet. Give bn_param a bn_mode, and none of PSPNet's fields",
    ("BN", 4): "in PSPNet. Give bn_param a value for frozen, and none of SegNet's fields",
}


@dataclass
class Stored:
    values: NDArray[np.float32]
    has_old_shape: bool = False  # four axes, padded with ones on the left

    @staticmethod
    def of(blob: Message, data: NDArray[np.float32] | None = None) -> "Stored":
        """`data` has been lifted out of the blob."""
        if data is None or not data.size or blob.double_data:
            return Stored(blobproto_to_array(blob), has_old_shape(blob))
        return Stored(in_shape_of(blob, data), has_old_shape(blob))


def _is_array(member: Any) -> bool:
    return hasattr(member, "shape")


def numbered_arrays(group: Any) -> list[Stored | None]:
    """The arrays 0, 1, ... of an HDF5 group, with None for those that are absent."""
    numbered = (name for name in map(os.fsdecode, group) if name.isdecimal() and len(name) < 7)
    count = max(
        (int(name) + 1 for name in numbered if _is_array(group.get(name))),
        default=0,
    )
    return [
        Stored(np.asarray(group[str(i)], np.float32)) if _is_array(group.get(str(i))) else None
        for i in range(count)
    ]


def match_blobs(stored: Sequence[Stored | None], blobs: Sequence[Blob]) -> Assignments:
    """Pair each blob with its stored values, or refuse if any does not fit."""
    if len(stored) != len(blobs):
        raise Error(f"the file has {len(stored)} blobs where the net has {len(blobs)}")
    pairs = []
    for index, (source, blob) in enumerate(zip(stored, blobs, strict=True)):
        if source is None:
            continue
        shape = source.values.shape
        padding = (1,) * (4 - len(blob.shape)) if source.has_old_shape else ()
        if shape != padding + blob.shape and not source.values.size == blob.count == 1:
            raise Error(f"blob {index} is {shape} in the file but {blob.shape} in the net")
        pairs.append((blob, source.values.reshape(blob.shape)))
    return pairs


def assign(assignments: Assignments) -> None:
    for blob, values in assignments:
        blob.data[...] = values


def stored_in(
    layers: Iterable[Message], lifted: Lifted | None = None
) -> dict[str, list[Stored | None]]:
    stored: dict[str, list[Stored | None]] = {}
    data = iter(lifted or ())
    for layer in (layer for layer in layers if layer.blobs):
        with at_place(f'layer "{layer.name}"'):
            own = (Stored.of(blob, next(data, None)) for blob in layer.blobs)
            stored[as_text(os.fsdecode(layer.name))] = list(own)
    return stored


def match_layers(stored: Mapping[str, Sequence[Stored | None]], params: Parameters) -> Assignments:
    pairs = []
    for name in (name for name in stored if name in params):
        with at_place(f'layer "{name}"'):
            pairs += match_blobs(stored[name], params[name])
    return pairs


def _read_hdf5(
    path: StrPath, borrowed: Mapping[str, Sequence[bool]]
) -> dict[str, list[Stored | None]]:
    stored = {}
    with open_hdf5(path) as file:
        if "data" not in file:
            raise Error(f"it holds no weights in Caffe's layout, but {some_of(file)}")
        paths: list[str] = []
        file["data"].visit(lambda name: paths.append(f"/data/{os.fsdecode(name)}"))
        members = ((p.removeprefix("/data/"), file[p]) for p in paths)
        groups = {
            unquote(name[1:]) if "quoted" in x.attrs else name: x
            for name, x in members
            if not _is_array(x)
        }
        # Format 1 could put a layer whose name starts with a slash at the root.
        groups = {
            name: file[name] for name in borrowed if name[:1] == "/" and name in file
        } | groups
        for name, group in groups.items():
            arrays = numbered_arrays(group)
            if not arrays and name not in borrowed:
                continue
            # Only the first user of a shared parameter stores it.
            shared = borrowed.get(name, ())
            arrays += [None] * (len(shared) - len(arrays))
            if any(
                array is None and not is_shared
                for array, is_shared in zip(arrays, shared, strict=False)
            ):
                raise Error(f'layer "{name}" lacks some of its blobs')
            if arrays:
                stored[name] = arrays
    return stored


def _is_usable_path(name: str, layers: set[str]) -> bool:
    """Whether HDF5 keeps a name as it is, and it runs into no other layer's blobs."""
    parts = name.split("/")
    return not any(
        part in ("", ".")
        or "\0" in part
        or (part.isdecimal() and "/".join(parts[:index]) in layers)
        for index, part in enumerate(parts)
    )


def write_hdf5(path: StrPath, graph: Graph, with_diffs: bool, trained: Message | None) -> None:
    names = {node.name for node in graph.nodes if node.blobs}
    with create_hdf5(path) as file:
        if trained is not None:
            content = np.frombuffer(trained.SerializeToString(), np.uint8)
            file.create_dataset(TRAINED_IN_HDF5, data=content, fletcher32=True)
        for side in ("data", "diff")[: 1 + with_diffs]:
            layers = file.create_group(side)
            for node in (node for node in graph.nodes if node.blobs):
                is_path = _is_usable_path(node.name, names)
                group = layers.require_group(node.name if is_path else f"%{quote(node.name, '')}")
                if not is_path:
                    group.attrs["quoted"] = 1
                for index, blob in enumerate(node.blobs):
                    if not node.borrowed[index]:
                        add_array(group, str(index), blob.read(side == "diff"))


def serialised(name: str, graph: Graph, with_diffs: bool = False) -> wire.Pieces:
    """A NetParameter, as views of the weights. It may be too large to read."""

    def layer(node: Node) -> wire.Pieces:
        (settings := caffe_pb2.LayerParameter()).CopyFrom(node.param)
        del settings.blobs[:]
        blobs = (wire.blob(b.read(), b.read(True) if with_diffs else None) for b in node.blobs)
        return wire.extended(settings, "blobs", blobs)

    return wire.extended(caffe_pb2.NetParameter(name=name), "layer", map(layer, graph.nodes))


def by_parameter_name(graph: Graph) -> dict[str, Blob]:
    return {
        spec.name: blob
        for node in graph.nodes
        for spec, blob in zip(node.param.param, node.blobs, strict=False)
        if spec.name
    }


def share(core: Net, graph: Graph, owner: Graph) -> None:
    """A layer's name counts before a parameter's."""
    by_layer = {node.name: node.blobs for node in owner.nodes}
    by_name = by_parameter_name(owner)
    for node in sorted((n for n in graph.nodes if n.blobs), key=lambda n: n.name in by_layer):
        theirs: Sequence[Blob | None] = [by_name.get(spec.name) for spec in node.param.param]
        if node.name in by_layer and len(theirs := by_layer[node.name]) != len(node.blobs):
            raise Error(
                f"{node.place}: it has {len(node.blobs)} blobs, but the layer to share them with "
                f"has {len(theirs)}"
            )
        for index, blob in enumerate(theirs):
            if blob is not None:
                core.share_weights(node.index, index, blob)


def _in_nvcaffe_order(arrays: list[NDArray[np.float32]]) -> list[Stored | None]:
    """Mean, variance, an unused factor, scale and bias, from any of the forms that files have."""
    if len(arrays) == 3 and arrays[2].size == 1:
        factor = 1 / weight if (weight := arrays[2].item()) else 0
        return [Stored(arrays[0] * factor), Stored(arrays[1] * factor), None, None, None]
    # With one channel, only their four axes tell the older files apart.
    if len(arrays) == 5 and arrays[4].size == 1 and (arrays[2].size > 1 or arrays[4].ndim == 4):
        arrays = [arrays[i] for i in (2, 3, 4, 0, 1)]
    return [None if i == 2 else Stored(values) for i, values in enumerate(arrays)]


def _fit_batch_norm(node: Node, stored: list[Stored | None]) -> list[Stored | None]:
    """The forks differ in their blobs' order, and in the axes of size 1 around the channels."""
    if node.param.batch_norm_param.scale_bias and all(stored):
        stored = _in_nvcaffe_order([blob.values for blob in stored if blob])
    if len(stored) != len(node.blobs):
        if remedy := _OTHER_FORMS.get((node.type, len(stored))):
            raise Error(f"the file has {len(stored)} blobs, as {remedy}")
        return stored
    return [
        Stored(own.values.reshape(blob.shape))
        if own and own.values.size == blob.count == max(own.values.shape, default=1)
        else own
        for own, blob in zip(stored, node.blobs, strict=True)
    ]


def _fit_forks(
    stored: dict[str, list[Stored | None]], nodes: Iterable[Node], listed: Container[str]
) -> None:
    """`listed` are all the file's layers, with blobs or not."""
    for node in nodes:
        if node.name in stored and node.type in ("BatchNorm", "BN"):
            with at_place(f'layer "{node.name}"'):
                stored[node.name] = _fit_batch_norm(node, stored[node.name])
        # That of happynear/caffe-windows has no scale, and no norm_param.
        if node.type == "Normalize" and (
            node.name in listed or not node.param.HasField("norm_param")
        ):
            stored.setdefault(node.name, [None])


def _misfit(stored: Sequence[Stored | None], blobs: Sequence[Blob]) -> Error | None:
    try:
        match_blobs(stored, blobs)
    except Error as error:
        return error
    return None


def load_weights(
    path: StrPath, graph: Graph, takes: Takes | None = None, uses_all: bool = True
) -> list[str]:
    """Load by layer name, and return the layers left unfilled. Nothing changes if any misfits.

    Unless `uses_all`, it is no surprise if the file has more layers than the net.
    """
    nodes = {node.name: node for node in graph.nodes if node.blobs}
    params = {name: node.blobs for name, node in nodes.items()}
    layers: list[Message] = []
    if is_hdf5(path):
        stored = _read_hdf5(path, {name: node.borrowed for name, node in nodes.items()})
    else:
        # What is left of a file can still be a start for training.
        model, lifted = read_weights(path, graph.phase == caffe_pb2.TRAIN)
        old = (layer.layer if layer.HasField("layer") else layer for layer in model.layers)
        with at_place(path):
            stored = stored_in(layers := [*old, *model.layer], lifted)
    with at_place(path):
        _fit_forks(stored, nodes.values(), {layer.name for layer in layers})
        known = [name for name in stored if name in params]
        declined = {n for n in known if takes and not takes(n, _misfit(stored[n], params[n]))}
        stored = {name: blobs for name, blobs in stored.items() if name not in declined}
        pairs = match_layers(stored, params)
        if params and not pairs and not stored.keys() >= params.keys():
            raise Error(
                f"no layer matches the net. The file has weights for {some_of(stored) or 'none'}, "
                f"and the net needs them for {some_of(params)}"
            )
    assign(pairs)
    if uses_all and (unused := [name for name in stored if name not in params]):
        log.warning("%s has weights that no layer takes: %s", path, ", ".join(unused))
    filled = {i for name, node in nodes.items() if name in stored for i in node.learnables}
    unfilled = [name for name, node in nodes.items() if not filled.issuperset(node.learnables)]
    if lacking := [n for n in unfilled if n not in declined and not nodes[n].param.blobs]:
        log.warning("%s has no weights for: %s", path, ", ".join(lacking))
    return unfilled
