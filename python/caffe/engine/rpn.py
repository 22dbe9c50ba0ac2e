"""Stands the Proposal layer in for py-faster-rcnn's Python layer, which few machines still have."""

import importlib
import re

from caffe._core import Error
from caffe.proto import Message, caffe_pb2
from caffe.support.logs import log

_MODULE, _CLASS = "rpn.proposal_layer", "ProposalLayer"
_FIELDS = {"feat_stride": "feat_stride", "ratios": "ratio", "scales": "scale"}
_TRAINING_COUNTS = {"pre_nms_topn": 12000, "post_nms_topn": 2000}


def _is_importable() -> bool:
    try:
        importlib.import_module(_MODULE)
    except (ImportError, SyntaxError) as error:  # the original is for Python 2
        log.info("Using the Proposal layer for %s, which cannot be imported: %s", _MODULE, error)
        return False
    return True


def _settings(param_str: str) -> dict[str, int | list[float]]:
    """It is YAML, but only ever a mapping to numbers and to lists of them."""
    start, *parts = re.split(r"""['"]?(\w+)['"]?\s*:""", param_str.replace("!!python/tuple", ""))
    unreadable = Error(f"cannot read param_str {param_str!r} of {_MODULE}")
    if start.strip("{ \t\n"):
        raise unreadable
    settings: dict[str, int | list[float]] = {}
    for key, text in zip(parts[::2], parts[1::2], strict=True):
        if key not in _FIELDS:
            raise Error(f'param_str has "{key}", but {_MODULE} takes {", ".join(_FIELDS)}')
        try:
            numbers = [float(word) for word in re.split(r"-\s|[][(){},\s]", text) if word]
        except ValueError:
            raise unreadable from None
        is_whole = len(numbers) == 1 and numbers[0].is_integer() and 0 <= numbers[0] < 1 << 32
        if not (is_whole if key == "feat_stride" else numbers):
            raise unreadable
        settings[_FIELDS[key]] = int(numbers[0]) if key == "feat_stride" else numbers
    return settings


def replace_missing(layer: Message, phase: int) -> Message:
    """The layer itself, unless it is that one and its module cannot be imported."""
    own = layer.python_param
    if (layer.type, own.module, own.layer) != ("Python", _MODULE, _CLASS) or _is_importable():
        return layer
    trains = (layer.phase if layer.HasField("phase") else phase) == caffe_pb2.TRAIN
    settings = {**(_TRAINING_COUNTS if trains else {}), **_settings(own.param_str)}
    (proposal := caffe_pb2.LayerParameter()).CopyFrom(layer)
    proposal.ClearField("python_param")
    proposal.type = "Proposal"
    proposal.proposal_param.CopyFrom(caffe_pb2.ProposalParameter(drop_small=True, **settings))
    return proposal
