"""Runs a file in ONNX Runtime beside its net, and tells real differences from rounding.

Rounding can flip a gate or reorder detections, and so change a net's outputs by any amount. Outputs
that differ are therefore no verdict. Each layer is then given the very values that it had in the
file, which leaves nothing upstream to blame.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np

from caffe import _core
from caffe._core import Error
from caffe.export.deployed import RECURRENT_TYPES, Array, Deployed, Layer, Shape
from caffe.export.onnx.model import Model
from caffe.export.onnx.registry import COUNTED_AXES
from caffe.export.onnx.samples import random_inputs
from caffe.support.logs import log

Arrays = Mapping[str, Array]

TOLERANCE = 1e-4  # relative to the norm
_SAMPLES = 3  # a fault shows in each, and an unlucky tie does not
# Factors that change how values round, but not their order.
_NUDGES = [np.float32(1 + k * 2.0**-21) for k in (1, -1, 2, -2, 3, -3)]
# Runtimes approximate these to an absolute error, which is large beside results near zero.
_APPROXIMATED = {"BNLL", "ELU", "LSTMUnit", "Mish", "Sigmoid", "Swish", "TanH", *RECURRENT_TYPES}
_APPROXIMATED |= {"GELU", "QuaternionGRU", "QuaternionLSTM", "QuaternionRNN"}
_ABSOLUTE_ERROR = 1e-6


class _Mismatch(Error):
    pass


class _Refusal(Exception):
    """The net does not take the random inputs."""


@contextmanager
def _asking_the_net() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise _Refusal(error) from None


def _difference(actual: Array, expected: Array, allowance: float = 0) -> float:
    """Relative to the norm, wherever the net's value is finite."""
    if actual.shape != expected.shape:
        return np.inf
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(float)
    error = np.linalg.norm(np.maximum(np.abs(actual[finite] - wanted) - allowance, 0))
    return (
        float(error / np.maximum(np.linalg.norm(wanted), 1e-30)) if np.isfinite(error) else np.inf
    )


def _worst(actual: Arrays, expected: Arrays, allowance: float = 0) -> float:
    return max((_difference(actual[n], x, allowance) for n, x in expected.items()), default=0)


def _says_little(values: Array) -> bool:
    return not np.isfinite(values).all() or (values.size > 1 and values.min() == values.max())


class _Session:
    def __init__(self, content: bytes) -> None:
        self._content = content

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # its errors are raised too
        options.intra_op_num_threads = _core.cpu_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(self._content, options, ["CPUExecutionProvider"])

    def run(self, inputs: Arrays) -> Arrays:
        try:
            names = [output.name for output in self._session.get_outputs()]
            return dict(zip(names, self._session.run(names, inputs), strict=True))
        except Exception as error:  # ONNX Runtime's have no base class of their own
            raise Error(f"ONNX Runtime cannot run the export: {error}") from None


class _Comparison:
    def __init__(self, net: Deployed, model: Model, content: bytes) -> None:
        self._net, self._model, self._file = net, model, _Session(content)
        self._random = np.random.default_rng(0)

    @cached_property
    def _exposed(self) -> _Session:
        return _Session(self._model.with_every_blob())

    def _run(self, layers: Sequence[Layer], given: Arrays, wanted: Sequence[str]) -> Arrays:
        runner, blobs = self._net.net.runner, self._net.blobs
        for name, values in given.items():
            blobs[name].reshape(*values.shape)
            blobs[name].data[...] = values
        for index in (x.index for x in layers if x.param.type in RECURRENT_TYPES):
            runner.core.set_state(index, bytes(len(runner.core.state(index))))
        with _asking_the_net():
            runner.forward(layers[0].index, layers[-1].index)
        return {name: np.array(blobs[name].read()) for name in wanted}

    def _sensitivity(self, layer: Layer, bottoms: Arrays, tops: Arrays) -> float:
        """How far the layer's own tops move when its bottoms round another way."""
        reals = {name: x for name, x in bottoms.items() if (x != np.round(x)).any()}
        nudged = ({**bottoms, **{n: x * nudge for n, x in reals.items()}} for nudge in _NUDGES)
        return max(_worst(self._run([layer], given, layer.param.top), tops) for given in nudged)

    def _check_each_layer(self, inputs: Arrays) -> None:
        in_file = self._exposed.run(inputs)
        for layer in self._net.layers:
            bottoms = {name: in_file[name] for name in layer.param.bottom}
            if layer.param.type == "Input" or not all(
                np.isfinite(x).all() for x in bottoms.values()
            ):
                continue
            tops = self._run([layer], bottoms, layer.param.top)
            error = _worst(in_file, tops, _ABSOLUTE_ERROR * (layer.param.type in _APPROXIMATED))
            if error > TOLERANCE and error > 4 * self._sensitivity(layer, bottoms, tops):
                amount = f"by {error:.1e} of its norm" if error < np.inf else "in shape or range"
                raise _Mismatch(
                    f"{layer.place}: in ONNX Runtime, the export differs from this layer {amount}"
                )

    def _check_sample(self) -> str:
        net = self._net
        inputs = random_inputs(net, self._random)
        expected = self._run(net.layers, inputs, net.outputs)
        error = _worst(self._file.run(inputs), expected)
        selects = any(layer.param.type in COUNTED_AXES for layer in net.layers)
        if error <= TOLERANCE and not selects and not any(map(_says_little, expected.values())):
            return f"the outputs agree to {error:.1e}"
        self._check_each_layer(inputs)
        if error <= TOLERANCE:
            return f"the outputs agree to {error:.1e}, and each layer agrees"
        amount = f"by {error:.1e}" if error < np.inf else "in shape or range"
        return f"each layer agrees, but the net magnifies rounding, and the outputs differ {amount}"

    def at(self, shapes: Mapping[str, Shape]) -> str:
        """Says what was found, unless it is a fault."""
        mismatches = []
        for _ in range(_SAMPLES):
            for name, shape in shapes.items():
                self._net.blobs[name].reshape(*shape)
            with _asking_the_net():
                self._net.net.reshape()
            try:
                return self._check_sample()
            except _Mismatch as mismatch:
                mismatches.append(mismatch)
        raise Error(f"{mismatches[0]}, for {_described(shapes)}")


def _described(shapes: Mapping[str, Shape]) -> str:
    return ", ".join(f"{name} {'x'.join(map(str, shape))}" for name, shape in shapes.items())


def compare(
    net: Deployed, model: Model, content: bytes, examples: Sequence[Mapping[str, Shape]]
) -> None:
    if not find_spec("onnxruntime"):
        log.info("The export was not compared with the net: that needs the onnxruntime package")
        return
    comparison = _Comparison(net, model, content)
    for shapes in examples:
        where = f"in ONNX Runtime, on random {_described(shapes) or 'nothing'}"
        try:
            log.info("Compared with the net %s: %s", where, comparison.at(shapes))
        except _Refusal as refusal:
            log.warning("Not compared %s, which the net refuses: %s", where, refusal)
