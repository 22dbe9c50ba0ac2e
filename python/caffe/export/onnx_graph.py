"""One checked ONNX file, whose batch size is left open."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from caffe._core import Error
from caffe.export import onnx_quaternions
from caffe.export.deployed import Deployed, Layer, check_size
from caffe.export.onnx_nodes import Nodes, Operand
from caffe.export.real import mean_of, uses_batch_statistics
from caffe.export.windows import pooling_axes, sizes
from caffe.support.installation import VERSION

OPSET, IR_VERSION = 17, 8

_PLAIN = {"AbsVal": "Abs", "BNLL": "Softplus", "Sigmoid": "Sigmoid", "TanH": "Tanh"}


def _convolution(op: Nodes, layer: Layer) -> str:
    own, axes = layer.param.convolution_param, layer.blobs[0].ndim - 2
    if axes == 0 or axes + 2 != len(layer.bottom_shapes[0]) or len(layer.bottom_shapes) > 1:
        layer.refuse("ONNX", "a convolution with several bottoms or an unusual axis")
    return op(
        "Conv" if layer.param.type == "Convolution" else "ConvTranspose",
        layer.param.bottom[0],
        *layer.blobs,
        kernel_shape=layer.blobs[0].shape[2:],
        group=own.group,
        strides=sizes(own, "stride", axes, 1),
        pads=sizes(own, "pad", axes, 0) * 2,
        dilations=sizes(own, "dilation", axes, 1),
    )


def _inner_product(op: Nodes, layer: Layer) -> str:
    own, x, top = layer.param.inner_product_param, layer.param.bottom[0], layer.top_shapes[0]
    if len(top) < 2:
        layer.refuse("ONNX", "a product over the batch")
    rows = x if len(layer.bottom_shapes[0]) == 2 else op("Flatten", x, axis=len(top) - 1)
    y = op("Gemm", rows, *layer.blobs, transB=int(not own.transpose))
    return y if len(top) == 2 else op.reshape(y, top[1:])


def _pooling(op: Nodes, layer: Layer) -> str:
    own, x, axes = layer.param.pooling_param, layer.param.bottom[0], pooling_axes(layer)
    if (
        own.pool == own.STOCHASTIC
        or len(layer.top_shapes) > 1
        or any(a.overhang >= a.kernel for a in axes)
    ):
        layer.refuse("ONNX", "pooling that is stochastic, has a mask or has an empty window")
    window = {
        "kernel_shape": [a.kernel for a in axes],
        "strides": [a.stride for a in axes],
        "pads": [a.pad for a in axes] + [a.overhang for a in axes],
    }
    if layer.param.type == "QuaternionPooling":
        return onnx_quaternions.largest(op, layer, window)
    if own.pool == own.MAX:
        return op("MaxPool", x, **window)
    if own.global_pooling:
        return op("GlobalAveragePool", x)
    y = op("AveragePool", x, count_include_pad=1, **window)
    corrections = np.outer(*(a.kernel / np.array(a.divisors()) for a in axes))
    return y if (corrections == 1).all() else op("Mul", y, corrections)


def _local_response(op: Nodes, layer: Layer) -> str:
    own, x = layer.param.lrn_param, layer.param.bottom[0]
    if own.norm_region == own.ACROSS_CHANNELS:
        return op("LRN", x, size=own.local_size, alpha=own.alpha, beta=own.beta, bias=own.k)
    means = op(
        "AveragePool",
        op("Mul", x, x),
        kernel_shape=[own.local_size] * 2,
        pads=[own.local_size // 2] * 4,
        count_include_pad=1,
    )
    return op("Mul", x, op("Pow", _affine(op, means, own.alpha, 1), -own.beta))


def _affine(op: Nodes, x: str, scale: float, shift: float) -> str:
    x = x if scale == 1 else op("Mul", x, float(scale))
    return x if shift == 0 else op("Add", x, float(shift))


def _broadcast(op: Nodes, layer: Layer) -> str:
    """Scale, Bias and PReLU."""
    y: str
    kind, (y, *others), shape = layer.param.type, layer.param.bottom, layer.bottom_shapes[0]
    axis = 1 if kind == "PReLU" else getattr(layer.param, f"{kind.lower()}_param").axis
    spanned = layer.bottom_shapes[1] if others else layer.blobs[0].shape
    ones = list(range(len(spanned), len(shape) - axis % len(shape))) if spanned else []
    operands: list[Operand] = [op("Unsqueeze", name, ones) if ones else name for name in others]
    operands += [np.expand_dims(blob, ones) for blob in layer.blobs]
    operators = {"Scale": ("Mul", "Add"), "Bias": ("Add",), "PReLU": ("PRelu",)}[kind]
    for operator, operand in zip(operators, operands, strict=False):
        y = op(operator, y, operand)
    return y


def _eltwise(op: Nodes, layer: Layer) -> str:
    own = layer.param.eltwise_param
    weights = own.coeff if own.coeff and own.operation == own.SUM else [1] * len(layer.param.bottom)
    y, *others = (
        _affine(op, x, weight, 0) for x, weight in zip(layer.param.bottom, weights, strict=True)
    )
    for other in others:
        y = op({own.SUM: "Add", own.PROD: "Mul", own.MAX: "Max"}[own.operation], y, other)
    return y


def _joined_axis(layer: Layer, kind: str) -> int:
    own = getattr(layer.param, f"{kind}_param")
    axis: int = getattr(own, f"{kind}_dim" if own.HasField(f"{kind}_dim") else "axis")
    if (axis := axis % len(layer.top_shapes[0])) == 0:
        layer.refuse("ONNX", f"a {layer.param.type} along an open batch size")
    return axis


def _convert(op: Nodes, layer: Layer) -> str | Sequence[str]:
    param, x, top = layer.param, "".join(layer.param.bottom[:1]), layer.top_shapes[0]
    match param.type:
        case kind if kind in _PLAIN:
            return op(_PLAIN[kind], x)
        case "Dropout" | "Split":
            return [x] * len(param.top)
        case "Convolution" | "Deconvolution":
            return _convolution(op, layer)
        case "InnerProduct":
            return _inner_product(op, layer)
        case "Pooling" | "QuaternionPooling":
            return _pooling(op, layer)
        case "LRN":
            return _local_response(op, layer)
        case "Scale" | "Bias" | "PReLU":
            return _broadcast(op, layer)
        case "Eltwise":
            return _eltwise(op, layer)
        case "BatchNorm":
            mean, variance = (mean_of(total, layer.blobs[2]) for total in layer.blobs[:2])
            return op(
                "BatchNormalization",
                x,
                np.ones_like(mean),
                np.zeros_like(mean),
                mean,
                variance,
                epsilon=param.batch_norm_param.eps,
            )
        case "ReLU":
            slope = param.relu_param.negative_slope
            return op("LeakyRelu", x, alpha=slope) if slope else op("Relu", x)
        case "ELU":
            return op("Elu", x, alpha=param.elu_param.alpha)
        case "Clip":
            return op("Clip", x, param.clip_param.min, param.clip_param.max)
        case "Swish":
            return op("Mul", x, op("Sigmoid", _affine(op, x, param.swish_param.beta, 0)))
        case "Power":
            y = _affine(op, x, param.power_param.scale, param.power_param.shift)
            power = param.power_param.power
            return y if power == 1 else op("Pow", y, power)
        case "Softmax":
            return op("Softmax", x, axis=param.softmax_param.axis)
        case "Flatten" | "Reshape" if top[:1] == layer.bottom_shapes[0][:1] and 0 not in top:
            return op.reshape(x, top[1:])
        case "Concat":
            return op("Concat", *param.bottom, axis=_joined_axis(layer, "concat"))
        case "Slice":
            axis = _joined_axis(layer, "slice")
            return op.several(
                len(param.top), "Split", x, [shape[axis] for shape in layer.top_shapes], axis=axis
            )
        case "FQReLU":
            return onnx_quaternions.fqrelu(op, layer)
        case "ModReLU":
            return onnx_quaternions.mod_relu(op, layer)
        case "QuaternionNorm":
            return onnx_quaternions.norm(op, layer)
        case "AxialAttention":
            return onnx_quaternions.attention(op, layer)
    layer.refuse("ONNX")


def files(net: Deployed) -> dict[str, bytes]:
    op, inputs, shapes = Nodes(net.names()), [], dict[str, tuple[int, ...]]()
    for layer in net.layers:
        param, op.stem = layer.param, layer.param.name
        shapes |= dict(zip(param.top, layer.top_shapes, strict=True))
        if uses_batch_statistics(param):
            layer.refuse("ONNX", "normalising by the batch's own statistics")
        if param.type == "Input":
            inputs += param.top
        elif param.top:
            first = len(op.nodes)
            results = _convert(op, layer)
            op.name_results([results] if isinstance(results, str) else results, param.top, first)
    check_size(op.constants.values())

    def described(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["batch", *shapes[n][1:]])
            for n in names
        ]

    constants = [numpy_helper.from_array(values, name) for name, values in op.constants.items()]
    model = helper.make_model(
        helper.make_graph(
            op.nodes, net.name or "net", described(inputs), described(net.outputs), constants
        ),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="qcaffe",
        producer_version=VERSION,
    )
    content = model.SerializeToString()
    try:
        onnx.checker.check_model(content, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Error(f"the net does not pass ONNX's check: {error}") from None
    return {".onnx": content}
