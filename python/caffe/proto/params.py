"""Messages as the typed trees that C++ reads."""

from functools import cache
from typing import Any

from caffe import _core
from caffe.proto import Message

# Weights are loaded apart. A trained model holds a net in turn, so its defaults would never end.
_LEFT_OUT = ("blobs", "trained")


def _convert(field: Any, value: Any) -> int | float | str | _core.Params:
    if field.message_type:
        return to_params(value)
    if field.enum_type:
        return str(field.enum_type.values_by_number[value].name)
    if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
        return float(value)
    return value if isinstance(value, str) else int(value)


@cache
def _defaults(kind: Any) -> _core.Params:
    empty = kind()
    fields = (f for f in kind.DESCRIPTOR.fields if not f.is_repeated and f.name not in _LEFT_OUT)
    return _core.Params({f.name: [_convert(f, getattr(empty, f.name))] for f in fields}, None)


def to_params(message: Message) -> _core.Params:
    fields = {
        field.name: [_convert(field, item) for item in (value if field.is_repeated else [value])]
        for field, value in message.ListFields()
        if field.name not in _LEFT_OUT
    }
    return _core.Params(fields, _defaults(message.__class__))
