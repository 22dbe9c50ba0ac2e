"""Brings Caffe's older file formats up to date, in place."""

from typing import Any

from caffe._core import Error, layer_types
from caffe.proto import Message, caffe_pb2

# The older names differ from today's only in case and underscores, but for these.
_RENAMED = {
    "softmaxloss": "SoftmaxWithLoss",
    "conv": "Convolution",
    "pool": "Pooling",
    "images": "ImageData",
}

# V0 kept every layer's settings in one message.
_V0_NAMES = {
    "biasterm": "bias_term",
    "kernelsize": "kernel_size",
    "meanfile": "mean_file",
    "batchsize": "batch_size",
    "cropsize": "crop_size",
    "shuffle_images": "shuffle",
}
_V0_MESSAGES = {
    "Concat": "concat_param",
    "Convolution": "convolution_param",
    "Data": "data_param",
    "Dropout": "dropout_param",
    "HDF5Data": "hdf5_data_param",
    "Im2col": "convolution_param",
    "ImageData": "image_data_param",
    "InfogainLoss": "infogain_loss_param",
    "InnerProduct": "inner_product_param",
    "LRN": "lrn_param",
    "Pooling": "pooling_param",
    "WindowData": "window_data_param",
}

SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")


def _modern_type(old: str) -> str:
    types = {name.lower(): name for name in (*layer_types(), "WindowData")} | _RENAMED
    return types.get(old.lower().replace("_", ""), old)


def _put(message: Message, name: str, value: Any) -> None:
    field = message.DESCRIPTOR.fields_by_name[name]
    if field.is_repeated:
        getattr(message, name).extend([value] if isinstance(value, int) else value)
    elif field.message_type:
        getattr(message, name).CopyFrom(value)
    else:
        setattr(message, name, value)


def _copy_fields(old: Message, layer: Message, own: Message = None) -> None:
    """Copy what a V0 or V1 layer states into a layer, or else into its own settings."""
    by_blob = {
        "param": "name",
        "blob_share_mode": "share_mode",
        "blobs_lr": "lr_mult",
        "weight_decay": "decay_mult",
    }
    for field, value in old.ListFields():
        name = _V0_NAMES.get(field.name, field.name.removeprefix("det_"))
        if name in by_blob:
            layer.param.extend(caffe_pb2.ParamSpec() for _ in range(len(value) - len(layer.param)))
            for spec, item in zip(layer.param, value, strict=False):
                setattr(spec, by_blob[name], item)
        elif own is not None and name in own.DESCRIPTOR.fields_by_name:
            _put(own, name, value)
        elif name in layer.DESCRIPTOR.fields_by_name and name != "type":
            _put(layer, name, value)
        elif name not in ("type", "layer"):
            raise Error(
                f'layer "{layer.name}": {field.name} has no meaning in a {layer.type} layer'
            )


def _from_v1(old: Message) -> Message:
    if not old.HasField("layer"):
        layer = caffe_pb2.LayerParameter(type=_modern_type(old.LayerType.Name(old.type)))
        _copy_fields(old, layer)
        return layer
    layer = caffe_pb2.LayerParameter(
        type=_modern_type(old.layer.type), bottom=old.bottom, top=old.top
    )
    own = getattr(layer, _V0_MESSAGES[layer.type]) if layer.type in _V0_MESSAGES else None
    _copy_fields(old.layer, layer, own)
    return layer


def _upgrade_layers(net: Message) -> list[int]:
    if net.layer:
        raise Error("the net mixes `layer` with the older `layers`")
    kept: list[int] = []
    paddings: dict[
        str, Message
    ] = {}  # V0 padded in a layer of its own, before the one that needs it
    for index, old in enumerate(net.layers):
        if old.layer.type == "padding":
            paddings.update(dict.fromkeys(old.top, old))
            continue
        if old.bottom and (padding := paddings.get(old.bottom[0])):
            old.bottom[:1], old.layer.pad = padding.bottom, padding.layer.pad
        net.layer.append(_from_v1(old))
        kept.append(index)
    del net.layers[:]
    return kept


def _upgrade_inputs(net: Message) -> bool:
    shapes = [list(shape.dim) for shape in net.input_shape]
    if shapes and net.input_dim:
        raise Error("give input_shape or input_dim, not both")
    shapes = shapes or [net.input_dim[i : i + 4] for i in range(0, len(net.input_dim), 4)]
    if shapes and (len(shapes) != len(net.input) or len(net.input_dim) % 4):
        raise Error("each input needs one input_shape, or four input_dim")
    if shapes:
        own = {"shape": [{"dim": dims} for dims in shapes]}
        net.layer.insert(
            0, caffe_pb2.LayerParameter(name="input", type="Input", top=net.input, input_param=own)
        )
    for name in ("input", "input_shape", "input_dim"):
        net.ClearField(name)
    return bool(shapes)


def _upgrade_batch_norm(layer: Message) -> None:
    """The first three blobs are statistics, also where NVCaffe's scale and bias follow them."""
    own = layer.batch_norm_param
    if own.scale_bias or own.HasField("scale_filler") or own.HasField("bias_filler"):
        own.scale_bias = True
        layer.param.extend(caffe_pb2.ParamSpec() for _ in range(3 - len(layer.param)))
    for spec in layer.param[:3]:
        spec.lr_mult = spec.decay_mult = 0


def _upgrade_settings(layer: Message) -> None:
    for own in (layer.data_param, layer.image_data_param, layer.window_data_param):
        for name in ("scale", "mean_file", "crop_size", "mirror"):
            if own.HasField(name):
                setattr(layer.transform_param, name, getattr(own, name))
                own.ClearField(name)
    if (pooling := layer.pooling_param).HasField("ceil_mode"):
        mode = pooling.CEIL if pooling.ceil_mode else pooling.FLOOR
        if pooling.HasField("round_mode") and pooling.round_mode != mode:
            raise Error(f'layer "{layer.name}": ceil_mode contradicts round_mode')
        pooling.round_mode = mode
        pooling.ClearField("ceil_mode")
    if layer.type == "BatchNorm":
        _upgrade_batch_norm(layer)


def upgrade_net(net: Message) -> list[tuple[str, int]]:
    """Returns, for each layer, the field and the index that it had before."""
    origins = [("layer", index) for index in range(len(net.layer))]
    if net.layers:
        origins = [("layers", index) for index in _upgrade_layers(net)]
    if _upgrade_inputs(net):
        origins.insert(0, ("input_shape", 0))
    for layer in net.layer:
        _upgrade_settings(layer)
    return origins


def upgrade_solver(solver: Message) -> None:
    if solver.HasField("solver_type"):
        if solver.HasField("type"):
            raise Error("give type or the older solver_type, not both")
        solver.type = SOLVER_TYPES[solver.solver_type]
        solver.ClearField("solver_type")
