"""Nets written in Python: `layers.Type(bottoms..., field=value)`, named through a NetSpec."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from caffe._core import Error, layer_types
from caffe.data import arrays
from caffe.proto import Message, caffe_pb2
from caffe.support.errors import at_place, suggestion

_LAYER_FIELDS = caffe_pb2.LayerParameter.DESCRIPTOR.fields_by_name

# The field that holds each layer type's own settings.
_OWN_FIELD = {
    field.message_type.name.removesuffix("Parameter"): name
    for name, field in _LAYER_FIELDS.items()
    if name.endswith("_param")
} | {
    "ConvolutionDepthwise": "convolution_param",
    "Deconvolution": "convolution_param",
    "DepthwiseConvolution": "convolution_param",
    "Im2col": "convolution_param",
    "LSTM": "recurrent_param",
    "PriorBoxClustered": "prior_box_param",
    "RNN": "recurrent_param",
    "QuaternionConvolution": "convolution_param",
    "QuaternionDeconvolution": "convolution_param",
    "PHMConvolution": "convolution_param",
    "QuaternionDropout": "dropout_param",
    "QuaternionGRU": "quaternion_recurrent_param",
    "QuaternionLSTM": "quaternion_recurrent_param",
    "QuaternionPooling": "pooling_param",
    "QuaternionRNN": "quaternion_recurrent_param",
    "QFC": "inner_product_param",
    "QIP": "inner_product_param",
}


class _SettingError(Error, TypeError, ValueError, AttributeError):
    """Also what protobuf raises for an unknown field, or a value of the wrong kind."""


class _NoTopError(AttributeError, KeyError):
    """Python expects the first, and Caffe's programs the second."""


def param_name_dict() -> dict[str, str]:
    """For each layer type, the field of its own settings without `_param`."""
    return {kind: field.removesuffix("_param") for kind, field in _OWN_FIELD.items()}


def _assign(message: Message, name: str, value: Any) -> None:
    fields = message.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise _SettingError(
            f'{message.DESCRIPTOR.name} has no field "{name}"{suggestion(name, fields)}'
        )
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if fields[name].is_repeated:
        for item in value if isinstance(value, list | tuple | range) else [value]:
            if isinstance(item, dict):
                assign_all(getattr(message, name).add(), item)
            else:
                getattr(message, name).append(item)
    elif isinstance(value, dict):
        assign_all(getattr(message, name), value)
    else:
        setattr(message, name, value)


def _assign_field(message: Message, name: str, value: Any) -> None:
    try:
        _assign(message, name, value)
    except Error:
        raise
    except (TypeError, ValueError, AttributeError) as error:
        raise _SettingError(f"{name} cannot be {value!r}: {error}") from None


def assign_all(message: Message, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        _assign_field(message, name, value)


class Top:
    """An output of a layer."""

    def __init__(self, fn: "Function", n: int) -> None:
        self.fn, self.n = fn, n

    def __repr__(self) -> str:
        return f"<top {self.n} of a {self.fn.type_name} layer>"

    def to_proto(self) -> Message:
        return to_proto(self)


class Function:
    """A layer, its settings and the tops that it reads."""

    def __init__(self, type_name: str, inputs: tuple[Top, ...], params: dict[str, Any]) -> None:
        for index, bottom in enumerate(inputs):
            if not isinstance(bottom, Top):
                raise TypeError(f"bottom {index} of {type_name} is a {type(bottom).__name__}")
        self.type_name, self.inputs, self.params = type_name, inputs, params
        self.ntop: int = params.pop("ntop", 1)
        if type_name == "Data" and isinstance(
            given := params.get("source"), tuple | list | np.ndarray
        ):
            each = [given] if isinstance(given, np.ndarray) else given
            self._arrays = arrays.gather({f"array {i}": values for i, values in enumerate(each)})
            params["source"] = arrays.source_for(self._arrays)
        self.in_place: bool = params.pop("in_place", False)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))

    def settings(self) -> Message:
        layer = caffe_pb2.LayerParameter(type=self.type_name)
        own = getattr(layer, _OWN_FIELD[self.type_name]) if self.type_name in _OWN_FIELD else None
        for name, value in self.params.items():
            is_own = own is not None and (
                name in own.DESCRIPTOR.fields_by_name or name not in _LAYER_FIELDS
            )
            _assign_field(own if is_own else layer, name, value)
        return layer


def _in_running_order(last: list[Function]) -> Iterator[Function]:
    done: set[Function] = set()
    pending = last[::-1]
    while pending:
        function = pending[-1]
        waiting = [top.fn for top in function.inputs if top.fn not in done]
        if waiting:
            pending += waiting[::-1]
        elif pending.pop() not in done:
            done.add(function)
            yield function


def _build(outputs: list[Top | Function], names: dict[Top | Function, str]) -> Message:
    net = caffe_pb2.NetParameter()
    counts: Counter[str] = Counter()

    def name_of(item: Top | Function, type_name: str) -> str:
        if item not in names:
            counts[type_name] += 1
            names[item] = f"{type_name}{counts[type_name]}"
        return names[item]

    blobs: dict[Top, str] = {}
    for function in _in_running_order([x.fn if isinstance(x, Top) else x for x in outputs]):
        own_names = [name_of(x, function.type_name) for x in function.tops or [function]]
        with at_place(f'layer "{function.params.get("name", own_names[0])}"'):
            layer = function.settings()
        layer.name = layer.name or own_names[0]
        # As in Caffe, names given as settings come after the others, unless there is one for each.
        layer.bottom[:] = [*(blobs[top] for top in function.inputs), *layer.bottom]
        if not len(layer.top) == function.ntop > 1:
            layer.top[:] = [
                *(layer.bottom if function.in_place else own_names)[: function.ntop],
                *layer.top,
            ]
        blobs.update(zip(function.tops, layer.top, strict=False))
        net.layer.append(layer)
    return net


def to_proto(*tops: Top) -> Message:
    """A NetParameter with every layer that the tops need, named automatically."""
    return _build(list(tops), {})


class NetSpec:
    """Assigning a top to an attribute names it and its layer."""

    tops: dict[str, Top | Function]

    def __init__(self) -> None:
        super().__setattr__("tops", {})

    def __setitem__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __getitem__(self, name: str) -> Any:
        return self.tops[name]

    def __delitem__(self, name: str) -> None:
        del self.tops[name]

    def __setattr__(self, name: str, top: Top | Function) -> None:
        self.tops[name] = top

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("tops", ()):
            raise _NoTopError(name)
        return self.tops[name]

    def __repr__(self) -> str:
        functions = ((name, x.fn if isinstance(x, Top) else x) for name, x in self.tops.items())
        return f"<caffe.NetSpec: {', '.join(f'{n} ({f.type_name})' for n, f in functions)}>"

    def to_proto(self) -> Message:
        """A NetParameter, whose str is a prototxt."""
        return _build(list(self.tops.values()), {top: name for name, top in self.tops.items()})


class _Layers:
    """layers.Convolution(data, kernel_size=3, ...) returns the layer's top, or its tops."""

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("__"):
            raise AttributeError(type_name)

        def add_layer(*bottoms: Top, **settings: Any) -> Any:
            function = Function(type_name, bottoms, settings)
            return function.tops[0] if function.ntop == 1 else function.tops or function

        own = _LAYER_FIELDS[_OWN_FIELD[type_name]] if type_name in _OWN_FIELD else None
        settings = (
            f" Its own settings are {', '.join(own.message_type.fields_by_name)}." if own else ""
        )
        add_layer.__name__ = add_layer.__qualname__ = type_name
        add_layer.__doc__ = (
            f"A {type_name} layer that reads these tops. Gives its ntop tops.{settings}"
        )
        return add_layer

    def __dir__(self) -> list[str]:
        return layer_types()


class _Parameters:
    """params.Pooling.MAX is the enum value of that name in PoolingParameter."""

    def __getattr__(self, type_name: str) -> Any:
        return getattr(caffe_pb2, f"{type_name}Parameter")


layers = _Layers()
params = _Parameters()
