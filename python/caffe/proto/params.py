"""Messages as the typed trees that C++ reads."""

from functools import cache
from typing import Any

from caffe import _core
from caffe.proto import Message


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
    fields = (field for field in kind.DESCRIPTOR.fields if not field.is_repeated)
    return _core.Params({f.name: [_convert(f, getattr(empty, f.name))] for f in fields}, None)


def to_params(message: Message) -> _core.Params:
    fields = {
        field.name: [_convert(field, item) for item in (value if field.is_repeated else [value])]
        for field, value in message.ListFields()
        if field.name != "blobs"  # weights are loaded apart
    }
    return _core.Params(fields, _defaults(message.__class__))
