"""A prototxt and a caffemodel with only BVLC Caffe's layers and fields."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from caffe.export.deployed import Array, Deployed, Layer, check_size
from caffe.export.windows import pooling_axes, sizes
from caffe.net_spec import layers
from caffe.proto import Message, caffe_pb2
from caffe.proto.arrays import array_to_blobproto
from caffe.proto.files import to_text

FIRST_NEW_FIELD = 1000

_TYPES = {
    "AbsVal", "ArgMax", "BNLL", "BatchNorm", "BatchReindex", "Bias", "Clip", "Concat",
    "Convolution", "Crop", "Deconvolution", "Dropout", "DummyData", "ELU", "Eltwise", "Embed",
    "Exp", "Filter", "Flatten", "Im2col", "InnerProduct", "Input", "LRN", "LSTM", "LSTMUnit", "Log",
    "MVN", "PReLU", "Parameter", "Pooling", "Power", "Python", "RNN", "ReLU", "Reduction",
    "Reshape", "SPP", "Scale", "Sigmoid", "Silence", "Slice", "Softmax", "Split", "Swish", "TanH",
    "Threshold", "Tile",
}  # fmt: skip


def _strip(message: Message) -> None:
    """Remove qcaffe's fields, and those that only training needs."""
    for field, value in message.ListFields():
        if (
            field.number >= FIRST_NEW_FIELD
            or (field.name.endswith("filler") and field.name != "data_filler")
            or field.name in ("param", "blobs", "round_mode")
            or (field.name == "engine" and value >= FIRST_NEW_FIELD)
        ):
            message.ClearField(field.name)
        elif field.message_type and not field.is_repeated:
            _strip(value)


def _pad_the_kernel(layer: Layer) -> None:
    """Taps of zero at the end of an undilated kernel do what output_padding does."""
    own, weights = layer.param.convolution_param, layer.blobs[0]
    axes = weights.ndim - 2
    dilation, extra = sizes(own, "dilation", axes, 1), sizes(own, "output_padding", axes, 0)
    reach = (np.array(weights.shape[2:]) - 1) * dilation + 1
    layer.blobs[0] = np.zeros((*weights.shape[:2], *reach + extra), np.float32)
    layer.blobs[0][:, :, *(slice(0, n, step) for n, step in zip(reach, dilation, strict=True))] = (
        weights
    )
    for field in ("dilation", "kernel_h", "kernel_w"):
        own.ClearField(field)
    own.kernel_size[:] = layer.blobs[0].shape[2:]


class _Writer:
    def __init__(self, net: Deployed) -> None:
        self.layers: list[tuple[Message, Sequence[Array]]] = []
        self._names, self._stem = net.names(), ""

    def add(
        self, kind: str, *bottoms: str, tops: int = 1, blobs: Sequence[Array] = (), **settings: Any
    ) -> list[str]:
        param = getattr(layers, kind)(**settings).to_proto().layer[0]
        param.name = self._names.new(f"{self._stem}_{kind.lower()}")
        param.bottom[:] = bottoms
        param.top[:] = [self._names.new(f"{param.name}_{i}") for i in range(tops)]
        self.layers.append((param, blobs))
        return list(param.top)

    def components(self, blob: str) -> list[str]:
        """Each is (items, quaternions, 1, ...)."""
        return self.add(
            "Slice",
            *self.add("Reshape", blob, axis=1, num_axes=1, shape={"dim": [-1, 4]}),
            axis=2,
            tops=4,
        )

    def merged(self, blob: str) -> list[str]:
        return self.add("Reshape", blob, axis=1, num_axes=2, shape={"dim": [-1]})

    def norms(self, blob: str) -> list[str]:
        return self.add(
            "Power",
            *self.add("Eltwise", *self.components(*self.add("Power", blob, power=2))),
            power=0.5,
        )

    def scale_quaternions(self, blob: str, factors: str) -> None:
        self.add(
            "Eltwise",
            blob,
            *self.merged(*self.add("Tile", factors, axis=2, tiles=4)),
            operation="PROD",
        )

    def drop_last_windows(self, layer: Layer) -> None:
        """Caffe 1.0 always rounds the size up."""
        axes, top = pooling_axes(layer), layer.param.top[0]
        padded = any(axis.pad for axis in axes)
        for number, axis in enumerate(axes, start=2):
            last = -((axis.kernel - axis.input - 2 * axis.pad) // axis.stride)
            if last + (not padded or last * axis.stride < axis.input + axis.pad) == axis.output:
                continue
            if len(layer.param.top) > 1:
                layer.refuse("Caffe", "a mask with round_mode FLOOR")
            producer = next(param for param, _ in reversed(self.layers) if param.top[:1] == [top])
            producer.top[0] = self._names.new(f"{top}_rounded_up")
            _, rest = self.add(
                "Slice", producer.top[0], axis=number, slice_point=axis.output, tops=2
            )
            self.layers[-1][0].top[0] = top
            self.add("Silence", rest, tops=0)

    def convert(self, layer: Layer) -> None:
        param, self._stem = layer.param, layer.param.name
        is_extended = param.type == "BatchNorm" and len(layer.blobs) > 3
        if param.type == "Pooling" and len(layer.top_shapes[0]) != 4:
            layer.refuse("BVLC Caffe's layers", "pooling over 1 or 3 axes")
        if any(param.convolution_param.output_padding):
            _pad_the_kernel(layer)
        if param.type in _TYPES and not is_extended:
            self.layers.append((param, layer.blobs))
            if param.type == "Pooling":
                self.drop_last_windows(layer)
        elif param.type in _COMPOSED and len(param.top) == 1:
            _COMPOSED[param.type](self, layer, *param.bottom)
            self.layers[-1][0].top[:] = param.top
        else:
            layer.refuse("BVLC Caffe's layers", _LACKED_FORMS.get(param.type, ""))


def _fqrelu(writer: _Writer, layer: Layer, x: str) -> None:
    real, *others = writer.components(x)
    writer.add("Silence", *others, tops=0)
    closed = writer.add("Threshold", *writer.add("Power", real, scale=-1))
    writer.scale_quaternions(x, *writer.add("Power", *closed, scale=-1, shift=1))


def _mod_relu(writer: _Writer, layer: Layer, x: str) -> None:
    norms = writer.norms(x)
    kept = writer.add("ReLU", *writer.add("Bias", *norms, blobs=layer.blobs))
    inverse = writer.add("Power", *norms, shift=1e-15, power=-1)
    writer.scale_quaternions(x, *writer.add("Eltwise", *kept, *inverse, operation="PROD"))


def _quaternion_norm(writer: _Writer, layer: Layer, x: str) -> None:
    writer.merged(*writer.norms(x))


def _scaled_batch_norm(writer: _Writer, layer: Layer, x: str) -> None:
    own = layer.param.batch_norm_param
    settings = {"eps": own.eps, "use_global_stats": own.use_global_stats}
    normalised = writer.add("BatchNorm", x, blobs=layer.blobs[:3], **settings)
    writer.add("Scale", *normalised, blobs=layer.blobs[3:], bias_term=True)


def _relu6(writer: _Writer, layer: Layer, x: str) -> None:
    """Caffe 1.0 has no Clip."""
    rectified = writer.add("ReLU", x, negative_slope=layer.param.relu6_param.negative_slope)
    excess = writer.add("ReLU", *writer.add("Power", *rectified, shift=-6))
    writer.add("Eltwise", *rectified, *excess, coeff=[1, -1])


def _mish(writer: _Writer, layer: Layer, x: str) -> None:
    writer.add("Eltwise", x, *writer.add("TanH", *writer.add("BNLL", x)), operation="PROD")


def _axpy(writer: _Writer, layer: Layer, a: str, x: str, y: str) -> None:
    writer.add("Eltwise", *writer.add("Scale", x, *writer.add("Flatten", a), axis=0), y)


# The layers that several of Caffe's make up. The last one added gives the top.
_COMPOSED: dict[str, Callable[..., None]] = {
    "Axpy": _axpy,
    "BatchNorm": _scaled_batch_norm,
    "FQReLU": _fqrelu,
    "Mish": _mish,
    "ModReLU": _mod_relu,
    "QuaternionNorm": _quaternion_norm,
    "ReLU6": _relu6,
}
_LACKED_FORMS = {
    "BatchNorm": "a batch norm whose statistics are tops",
    "QuaternionBatchNorm": "normalising quaternions by the batch's own statistics",
    "QuaternionPooling": "MAX pooling of quaternions",
}


def files(net: Deployed) -> dict[str, bytes]:
    writer, model = _Writer(net), caffe_pb2.NetParameter(name=net.name)
    for layer in net.layers:
        writer.convert(layer)
    check_size(blob for _, blobs in writer.layers for blob in blobs)
    for param, _ in writer.layers:
        _strip(param)
        model.layer.append(param)
    text = to_text(model)
    for stored, (_, blobs) in zip(model.layer, writer.layers, strict=True):
        stored.blobs.extend(map(array_to_blobproto, blobs))
    return {".prototxt": text.encode(), ".caffemodel": model.SerializeToString()}
