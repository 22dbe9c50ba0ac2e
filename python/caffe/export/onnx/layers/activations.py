"""Functions of each value, and Softmax."""

import math

from caffe.export.deployed import Layer
from caffe.export.onnx.nodes import Nodes, Tensor
from caffe.export.onnx.registry import exports

_PLAIN = {"AbsVal": "Abs", "BNLL": "Softplus", "Sigmoid": "Sigmoid", "TanH": "Tanh"}


@exports(*_PLAIN)
def _plain(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    return op(_PLAIN[layer.param.type], x)


def _rectified(op: Nodes, x: Tensor, slope: float) -> Tensor:
    return op("LeakyRelu", x, alpha=slope) if slope else op("Relu", x)


@exports("ReLU")
def _relu(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    return _rectified(op, x, layer.param.relu_param.negative_slope)


@exports("ReLU6")
def _relu6(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    if slope := layer.param.relu6_param.negative_slope:
        return op("Min", _rectified(op, x, slope), 6.0)
    return op("Clip", x, 0.0, 6.0)


@exports("PReLU")
def _prelu(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    return op("PRelu", x, layer.blobs[0].reshape(-1, *[1] * (len(x.shape) - 2)))


@exports("ELU")
def _elu(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    return op("Elu", x, alpha=layer.param.elu_param.alpha)


@exports("Clip")
def _clip(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    return op("Clip", x, layer.param.clip_param.min, layer.param.clip_param.max)


@exports("Swish")
def _swish(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    return x * op("Sigmoid", x * layer.param.swish_param.beta)


@exports("Mish")
def _mish(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    return x * op("Tanh", op("Softplus", x))


@exports("GELU")
def _gelu(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    if layer.param.gelu_param.approximate:
        gate = op("Tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        gate = op("Erf", x / math.sqrt(2))
    return x * (gate + 1.0) * 0.5


@exports("Power")
def _power(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own = layer.param.power_param
    base = x * own.scale + own.shift
    return base if own.power == 1 else op("Pow", base, own.power)


def _natural_log(base: float) -> float:
    return 1.0 if base == -1 else math.log(base)


@exports("Exp")
def _exp(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own = layer.param.exp_param
    factor = _natural_log(own.base)
    return op("Exp", x * (own.scale * factor) + own.shift * factor)


@exports("Log")
def _log(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    own = layer.param.log_param
    return op("Log", x * own.scale + own.shift) / _natural_log(own.base)


@exports("Threshold")
def _threshold(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    return op.floats(x > layer.param.threshold_param.threshold)


@exports("Dropout")
def _dropout(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    return x


@exports("Softmax")
def _softmax(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    return op("Softmax", x, axis=layer.param.softmax_param.axis)
