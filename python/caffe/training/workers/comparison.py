"""Refuses workers whose settings, nets or data differ. Their files may lie in different places."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from google.protobuf import text_format

from caffe import _core
from caffe._core import Error
from caffe.data import sources
from caffe.engine.graph import Node
from caffe.engine.net import Net
from caffe.engine.prediction import copied
from caffe.proto import Message
from caffe.support.installation import VERSION
from caffe.support.logs import log
from caffe.training.workers.alone import Workers

_OWN_FIELDS = (
    "net", "net_param", "train_net", "train_net_param", "test_net", "test_net_param", "weights",
    "snapshot_prefix", "paths_from_solver_folder", "tensorboard", "solver_mode", "device_id",
)  # fmt: skip
_OWN_LAYER_FIELDS = {
    "data_param": ["source"],
    "hdf5_data_param": ["source"],
    "hdf5_output_param": ["file_name"],
    "image_data_param": ["source", "root_folder"],
    "infogain_loss_param": ["source"],
    "python_param": ["param_str"],
    "transform_param": ["mean_file"],
}
_RESIDENT_SAMPLE, _STREAMED_SAMPLE = 1 << 16, 8  # records

# What is compared, and its value. Bytes are a checksum, and None could not be read.
Facts = dict[str, str | bytes | None]


def _require_same(workers: Workers, facts: Facts) -> None:
    first, *others = workers.gather("compare settings and data", facts)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            pair = first.get(name, "nothing"), other.get(name, "nothing")
            if pair[0] != pair[1] and None not in pair:
                is_shown = all(isinstance(value, str) for value in pair)
                values = f": {pair[0]!s} and {pair[1]!s}" * is_shown
                raise Error(f"workers 0 and {rank} differ in {name}{values}")


def _fields(message: Message, prefix: str = "") -> Iterator[tuple[str, str]]:
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and not field.is_repeated:
            if message.HasField(field.name):
                yield from _fields(value, f"{prefix}{field.name}.")
        elif field.message_type:
            parts = (text_format.MessageToString(part, as_one_line=True) for part in value)
            yield prefix + field.name, "; ".join(parts) or "nothing"
        else:
            yield prefix + field.name, f"{value:g}" if isinstance(value, float) else str(value)


def _nodes(nets: Sequence[Net]) -> Iterator[tuple[Net, Node, str]]:
    for index, net in enumerate(nets):
        owner = f"test net {index - 1}" if index else "the training net"
        for node in net.graph.nodes:
            yield net, node, f'layer {node.index}, "{node.name}", of {owner}'


def require_same_settings(workers: Workers, param: Message) -> None:
    (shared := type(param)()).CopyFrom(param)
    for name in _OWN_FIELDS:
        shared.ClearField(name)
    facts: Facts = {"the version of qcaffe": VERSION}
    facts |= {f"the solver's {name}": value for name, value in _fields(shared)}
    _require_same(workers, facts | {"the solver's settings": shared.SerializeToString()})


def require_same_nets(workers: Workers, nets: Sequence[Net]) -> None:
    facts: Facts = {"their device": "a GPU" if nets[0].runner.core.backend.is_gpu else "the CPU"}
    for _, node, place in _nodes(nets):
        (layer := copied(node.param)).ClearField("blobs")
        for own, names in _OWN_LAYER_FIELDS.items():
            for name in names if layer.HasField(own) else ():
                getattr(layer, own).ClearField(name)
        if not node.bottom:  # where a difference is likeliest, so it is shown
            facts |= {f"the {name} of {place}": value for name, value in _fields(layer)}
        facts[place] = layer.SerializeToString()
        facts[f"the blobs of {place}"] = str([blob.shape for blob in node.blobs])
    _require_same(workers, facts)


def _checksum(pieces: Iterable[Any]) -> bytes | None:
    """Reading fails again, with its place, if training ever needs that record."""
    total = 0
    with suppress(Error):
        for piece in pieces:
            total = zlib.crc32(piece, total)
        return total.to_bytes(4)
    return None


def _spread(count: int, most: int) -> range:
    return range(0, count, -(-count // most) or 1)


def _sample(records: _core.Records, count: int) -> Iterator[bytes]:
    most = _RESIDENT_SAMPLE if records.is_resident else _STREAMED_SAMPLE
    return map(records.bytes_of_record, _spread(count, most))


def _rows(layer: Any) -> Iterator[bytes]:
    most = _RESIDENT_SAMPLE if layer.type == "MemoryData" else _STREAMED_SAMPLE
    return map(layer.bytes_of_record, _spread(layer.count, most))


def require_same_data(workers: Workers, nets: Sequence[Net]) -> None:
    facts: Facts = {}
    for net, node, place in _nodes(nets):
        if records := net.runner.records.get(node.index):
            count = net.runner.record_counts[node.index]
            pieces = _sample(records, count)
        elif node.type in ("HDF5Data", "MemoryData"):
            count, pieces = vars(node.layer)["count"], _rows(node.layer)
        else:
            continue
        facts[f"the number of records of {place}"] = str(count)
        facts[f"the records of {place}. Each needs all the data"] = _checksum(pieces)
        if records and (file := node.param.transform_param.mean_file):
            facts[f"the mean of {place}"] = _checksum([sources.read_array(file).tobytes()])
    _require_same(workers, facts)


def keep_same_weights(workers: Workers, blobs: Sequence[_core.Blob]) -> None:
    if (
        len(set(workers.gather("compare weights", _checksum(x.read().tobytes() for x in blobs))))
        > 1
    ):
        log.warning("The workers' weights differ, so all take the first one's. Change them in all")
        workers.broadcast_blobs("share weights", blobs)
