"""The ways to describe a net: a prototxt's path, a NetSpec, a top of one, or a NetParameter."""

import os
from typing import TypeAlias

from caffe.engine.description import Description
from caffe.net_spec import NetSpec, Top
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block
from caffe.support.errors import ArgumentError
from caffe.support.files import StrPath

NetSource: TypeAlias = StrPath | NetSpec | Top | Message


def description_of(source: NetSource, origin: Block | None = None) -> Description:
    """A copy, which can be changed."""
    if isinstance(source, str | os.PathLike):
        return Description.read(source)
    given = source.to_proto() if isinstance(source, NetSpec | Top) else source
    if not isinstance(given, caffe_pb2.NetParameter):
        raise ArgumentError(
            f"a net is a prototxt's path, a NetSpec or a NetParameter, not a {type(given).__name__}"
        )
    (param := caffe_pb2.NetParameter()).CopyFrom(given)
    return Description(param, origin or Block(param.name or "net"))
