"""Data-parallel training. Only a process that is one of several workers imports PyTorch."""

import importlib.util
import os

from caffe._core import Error
from caffe.engine.launch import launch
from caffe.training.workers.alone import Workers

__all__ = ["Workers", "join", "joined", "require_torch"]

_joined = Workers()


def require_torch() -> None:
    if not importlib.util.find_spec("torch"):
        raise Error(
            'training with several workers needs PyTorch: run pip install ".[torch]" in the '
            "qcaffe folder"
        )


def joined() -> Workers:
    """Those that this process has met so far."""
    return _joined


def join() -> Workers:
    """Waits for the other workers, if torchrun has started any."""
    global _joined
    if _joined.count == 1 and (own := launch()).count > 1:
        require_torch()
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # it warns with whole stack traces
        from caffe.training.workers.group import Group

        _joined = Group(own)
    return _joined
