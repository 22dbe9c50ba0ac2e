"""Runs a net on borrowed arrays, as caffe.nn does. Blobs stand in for PyTorch's tensors."""

import ctypes
from math import prod

import numpy as np

from caffe import _core
from caffe.engine.selfcheck.cases import Run, _open
from caffe.net_spec import NetSpec
from caffe.net_spec import layers as L

_NAME = "QuaternionDeconvolution on channels in blocks"
_INPUT, _PART, _BIAS, _OUTPUT = (2, 12, 5, 7), (3, 5, 2, 3), (20,), (2, 20, 6, 9)


def _address(blob: _core.Blob) -> int:
    """Where a backend computes in it: the first field of its DLPack tensor."""
    capsule = blob.__dlpack__()
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_void_p.from_address(tensor).value or 0


def run_borrowing(backend: _core.Backend, planned: bool) -> Run:
    """One forward and one backward pass."""
    spec = NetSpec()
    spec.x = L.Input(shape={"dim": _INPUT})
    spec.y = L.QuaternionDeconvolution(spec.x, num_output=5, kernel_h=2, kernel_w=3)
    (param := spec.to_proto()).force_backward = True
    function = _core.Function(
        _open(param, backend, planned).runner.core,
        [_core.Argument(0, 4, wants_gradient=True)],
        [
            _core.Argument(0, 4, apart=True, conjugated=True, wants_gradient=True),
            _core.Argument(1, 4, wants_gradient=True),
        ],
        [_core.Argument(1, 4, channels_last=True)],
        [_INPUT],
    )
    sizes = [prod(shape) for shape in (_INPUT, *[_PART] * 4, _BIAS, _OUTPUT)] * 2
    sizes += [function.tape_bytes // 4, max(map(function.scratch_bytes, (False, True))) // 4]
    memory = NetSpec()
    for i, size in enumerate(sizes):
        memory[str(i)] = L.Input(shape={"dim": [size]})
    *blobs, tape, scratch = _open(memory.to_proto(), backend, False).blobs.values()
    rng = np.random.default_rng(0)
    for blob in blobs:
        blob.data[...] = rng.integers(-3, 4, blob.shape)
    arrays = [*map(_address, blobs), 0]
    for backward in (False, True):
        function.run(backward, arrays, _address(tape), _address(scratch), 0)
    results = {f"array {i}": blob.data for i, blob in enumerate(blobs)}
    return Run({_NAME: results}, {_NAME: function.kernels()})
