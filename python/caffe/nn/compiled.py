"""Compiles a recipe for one kind of call, and runs it on tensors' memory."""

import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from google.protobuf import text_format
from torch import Tensor

from caffe import _core
from caffe._core import Error
from caffe.engine import device as devices
from caffe.engine.description import Description
from caffe.engine.net import TEST, TRAIN, Net
from caffe.nn.recipe import CONJUGATE_PARTS, TRANSPOSED_PARTS, Recipe, tensors_in
from caffe.proto import caffe_pb2
from caffe.proto.files import Block

Shape = tuple[int, ...]

_GPU_ALIGNMENT = 16
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

# Kinds of call share a net, which each reshapes. No fork may leave a child with it half done.
_compiling = threading.RLock()
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)
_core.borrow_openmp(torch._C.__file__)


class Kind(NamedTuple):
    """All that a call's programs depend on. The tuples go by tensor: inputs, then weights."""

    recipe: Recipe
    device: Any
    threads: int
    shapes: tuple[Shape, ...]
    channels_last: tuple[bool, ...]  # only for the inputs
    wants_gradient: tuple[bool, ...]


def is_channels_last(tensor: Tensor) -> bool:
    return (
        tensor.dim() in _CHANNELS_LAST
        and not tensor.is_contiguous()
        and tensor.is_contiguous(memory_format=_CHANNELS_LAST[tensor.dim()])
    )


def _format(shape: Sequence[int], channels_last: bool) -> Any:
    return _CHANNELS_LAST[len(shape)] if channels_last else torch.contiguous_format


def _shape_in(form: int, blob: Shape) -> Shape:
    """Of each of the tensors that hold a blob."""
    if form == TRANSPOSED_PARTS:
        return blob[-1] // 4, prod(blob[:-1])
    if form < 0:
        return blob[0], blob[1] // 4, *blob[2:]
    return blob if form <= 1 else (prod(blob),)


def backend_for(device: Any, threads: int) -> _core.Backend:
    if device.type == "cuda" and torch.version.hip is None:
        return devices.gpu_backend(device.index)
    if device.type not in ("cpu", "meta"):
        raise Error(f"caffe.nn runs on CPUs and NVIDIA's GPUs, not on {device}")
    return _core.cpu_backend(threads)


def _current(device: Any) -> AbstractContextManager[Any]:
    """The backend makes its GPU the thread's current one, which PyTorch has to undo."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@lru_cache(maxsize=256)
def _open(prototxt: str, training: bool, device: Any, threads: int) -> tuple[Net, list[Any]]:
    """With a list for the first shapes that it is called with."""
    param = text_format.Parse(prototxt, caffe_pb2.NetParameter())
    param.force_backward = True
    description = Description(param, Block(param.name or "caffe.nn"))
    state = description.state(TRAIN if training else TEST, None, None)
    with devices.using(backend_for(device, threads)):
        return Net.from_description(description, state, 0), []


class Compiled:
    """The tensors of a call are its inputs, its weights, its outputs, the tape and the state."""

    def __init__(self, kind: Kind) -> None:
        self.kind, recipe = kind, kind.recipe
        net, first_shapes = _open(recipe.net, recipe.training, kind.device, kind.threads)
        count, core = len(recipe.inputs), net.runner.core
        self._on_gpu = core.backend.is_gpu
        if not first_shapes:
            first_shapes.append(kind.shapes)
        blobs = net.graph.blob_names
        axes = [len(net.blobs[name].shape) for name in net.outputs]
        # As with PyTorch's layers, images come out in the layout that they went in with.
        last = [any(kind.channels_last[:1]) and n == len(kind.shapes[0]) for n in axes]
        self._function = function = _core.Function(
            core,
            [
                self._blob(blobs.index(name), *each)
                for name, *each in zip(
                    net.inputs, recipe.inputs, kind.channels_last, kind.wants_gradient, strict=False
                )
            ],
            self._weights(net),
            [
                self._blob(*each)
                for each in zip(net.graph.outputs, recipe.outputs, last, strict=True)
            ],
            kind.shapes[:count],
            # A GPU has kernels of their own for the first shapes, and all others share one set.
            any_size=self._on_gpu and first_shapes[0] != kind.shapes,
        )
        shapes = [*kind.shapes, *function.output_shapes]
        last = [*kind.channels_last, *[False] * (len(kind.shapes) - count), *last]
        self._layouts = [(s, _format(s, c)) for s, c in zip(shapes, last, strict=True)]
        self._given, self._values = len(kind.shapes), len(shapes)
        self.tape_bytes, self._state_words = function.tape_bytes, function.state_bytes // 8
        self._seed_places = [offset // 8 for offset in function.seed_offsets]
        self._updated = [i for i in function.arrays_used(False, True) if i < self._given]
        used = function.arrays_used(True, False) if function.has_backward else []
        self.read_backward = [i for i in used if i < self._given]
        self.with_gradient = [
            i for i in range(self._given) if kind.wants_gradient[i] or self._values + i in used
        ]

    def _blob(
        self, index: int, form: Any, channels_last: Any, wants_gradient: Any = False
    ) -> _core.Argument:
        axis = self.kind.recipe.axis if form > 1 else 1
        return _core.Argument(index, form, axis, channels_last, wants_gradient=wants_gradient)

    def _weights(self, net: Net) -> list[_core.Argument]:
        """The kernels trust the tensors' sizes, so they are checked here."""
        owners = {
            number: (node, i)
            for node in reversed(net.graph.nodes)
            for i, number in enumerate(node.learnables)
        }
        forms, arguments = self.kind.recipe.weights, []
        starts = accumulate(map(tensors_in, forms), initial=len(self.kind.recipe.inputs))
        for number, (form, start) in enumerate(zip(forms, starts, strict=False)):
            (node, i), own = owners[number], slice(start, start + tensors_in(form))
            expected = _shape_in(form, node.blobs[i].shape)
            for shape in self.kind.shapes[own]:
                if [n for n in shape if n != 1] != [n for n in expected if n != 1]:
                    raise Error(
                        f"{node.name}: it needs weights of shape {expected}, but has {tuple(shape)}"
                    )
            argument = _core.Argument(
                number,
                4 if form < 0 else max(form, 1),
                apart=form < 0,
                conjugated=form == CONJUGATE_PARTS,
                transposed=form == TRANSPOSED_PARTS,
                wants_gradient=any(self.kind.wants_gradient[own]),
            )
            arguments.append(argument)
        return arguments

    def _empty(self, index: int) -> Tensor:
        shape, layout = self._layouts[index]
        return torch.empty(
            shape, dtype=torch.float32, device=self.kind.device, memory_format=layout
        )

    def _dense(self, index: int, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous(memory_format=self._layouts[index][1])
        return tensor.clone() if self._on_gpu and tensor.data_ptr() % _GPU_ALIGNMENT else tensor

    def _bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self.kind.device)

    def results(self) -> list[Tensor]:
        """Memory for the outputs and the tape."""
        return [*map(self._empty, range(self._given, self._values)), self._bytes(self.tape_bytes)]

    def gradients(self) -> list[Tensor]:
        return [self._empty(index) for index in self.with_gradient]

    def state(self, seed: Tensor | None) -> Tensor | None:
        if not self._state_words:
            return None
        state = torch.zeros(self._state_words, dtype=torch.int64, device=self.kind.device)
        for number, place in enumerate(self._seed_places):
            state[place] = seed + number  # type: ignore[operator]
        return state

    def _run(self, backward: bool, arrays: list[int], tape: Tensor, state: Tensor | None) -> None:
        arrays.append(0 if state is None else state.data_ptr())
        if not self._on_gpu:
            return self._function.run(backward, arrays, tape.data_ptr(), 0, 0)
        # PyTorch's allocator reuses memory only later in the same stream, so nothing has to wait.
        device = self.kind.device
        with _current(device):
            stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
            scratch = self._bytes(self._function.scratch_bytes(backward))
            self._function.run(backward, arrays, tape.data_ptr(), scratch.data_ptr(), stream)

    def forward(self, given: Sequence[Tensor], state: Tensor | None) -> list[Tensor]:
        """Returns the outputs and the tape."""
        dense = [self._dense(i, tensor) for i, tensor in enumerate(given)]
        results = self.results()
        arrays = [tensor.data_ptr() for tensor in dense + results[:-1]] + [0] * self._values
        self._run(False, arrays, results[-1], state)
        for index in self._updated:
            if dense[index] is not given[index]:
                given[index].copy_(dense[index])
        return results

    def backward(
        self,
        read: Sequence[Tensor],
        tape: Tensor,
        state: Tensor | None,
        output_gradients: Sequence[Tensor],
    ) -> list[Tensor]:
        """`read` are the tensors in read_backward. Returns a gradient for each in with_gradient."""
        values, gradients = self._values, self.gradients()
        held = {i: self._dense(i, x) for i, x in zip(self.read_backward, read, strict=True)}
        for index, gradient in enumerate(output_gradients, self._given):
            held[values + index] = self._dense(index, gradient)
        arrays = [0] * (2 * values)
        for index, tensor in held.items():
            arrays[index] = tensor.data_ptr()
        for index, gradient in zip(self.with_gradient, gradients, strict=True):
            arrays[values + index] = gradient.data_ptr()
        if tape.numel() != self.tape_bytes or tape.dtype != torch.uint8:
            raise Error("a hook has changed the bytes that caffe.nn saved for its backward pass")
        self._run(True, arrays, tape, state)
        return gradients


@lru_cache(maxsize=512)
def compiled(kind: Kind) -> Compiled:
    with _compiling, _current(kind.device):
        return Compiled(kind)
