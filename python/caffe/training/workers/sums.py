"""The host steps of a solver's iteration: all-reduces of the device's own memory, by DLPack."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from caffe._core import Error
from caffe.engine.net import Net
from caffe.training.workers.group import Group

_STREAM_PER_THREAD = 2  # CUDA's handle of the stream that our kernels run on


def require_nccl() -> None:
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        raise Error(
            f"training on several GPUs needs NCCL, but PyTorch {torch.__version__} cannot use it "
            "here. Install a build of PyTorch for this driver's CUDA, or train on the CPU"
        )


def _own_gpu(net: Net, workers: Group) -> int:
    ordinal = net.runner.core.gpu_ordinal
    own = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), ordinal
    if len(set(everyone := workers.gather("compare GPUs", own))) < len(everyone):
        raise Error(
            "two workers are on the same GPU. Start one worker for each GPU of a machine, and let "
            "each take the GPU with its LOCAL_RANK"
        )
    return ordinal


class Sums:
    """Gloo sums on threads of its own. NCCL does on a stream of its own, which starts behind what
    our stream holds so far; waiting for it holds our stream up, but not the host."""

    def __init__(self, net: Net, workers: Group) -> None:
        self._workers, self._stream = workers, None
        self._under_way: list[Any] = []
        self._finished = 0
        # How a number is averaged in the middle of a pass, if that is part of an iteration.
        self._is_native = self.in_python = False
        if is_gpu := net.runner.core.backend.is_gpu:
            require_nccl()
            torch.cuda.set_device(ordinal := _own_gpu(net, workers))
            self._stream = torch.cuda.ExternalStream(_STREAM_PER_THREAD, ordinal)
        self._group = workers.for_sums("nccl" if is_gpu else "gloo")

    def _in_order(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def start(self, view: Any) -> None:
        with self._workers.waiting(), self._in_order():
            values = torch.from_dlpack(view)
            self._under_way.append(dist.all_reduce(values, group=self._group, async_op=True))

    def _wait(self) -> None:
        with self._workers.waiting(), self._in_order():
            while self._under_way:
                self._under_way.pop(0).wait()

    def finish(self) -> None:
        self._wait()
        self._finished += 1

    def average(self, view: Any) -> None:
        """A Python layer may fail before the next sum, so around those it goes by a round."""
        with self._in_order():
            if self._is_native:
                self.start(view)
                self._wait()
                torch.from_dlpack(view).div_(self._workers.count)
            elif self.in_python:
                value = torch.from_dlpack(view)
                value.fill_(self._workers.mean("count labels", value.item()))

    @contextmanager
    def exchanging(self, times: int) -> Iterator[None]:
        """Around native code that all workers have agreed to run."""
        self._is_native, self._finished = True, 0
        try:
            with self._workers.watched():
                yield
        finally:
            self._is_native = False
            if self._finished < times:
                self._workers.abandon()
