"""Prototxt and binary files, with errors that name the file and line."""

import io
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from caffe._core import Error
from caffe.proto import Message, caffe_pb2, wire
from caffe.proto.fields import Lifted, lift_arrays
from caffe.support.errors import at_place, suggestion
from caffe.support.file_kinds import not_a
from caffe.support.files import StrPath, as_text, read_bytes, read_large, read_utf8, replacing

MOST_NESTING = 32
MOST_LAYERS = 100_000

_BINARY_KINDS = {
    "NetParameter": "a caffemodel",
    "NetWeights": "a caffemodel",
    "SolverState": "a solver state",
}
_TEXT_KINDS = {"NetParameter": "a net", "SolverParameter": "a solver"}

_TOKEN = re.compile(r"""\#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|\w+|[{}<>\n]""")


@dataclass
class Block:
    """Where a message starts in a prototxt, and the messages in each of its fields."""

    file: str
    line: int = 0
    children: dict[str, list["Block"]] = field(default_factory=dict)

    def child(self, name: str, index: int = 0) -> "Block":
        blocks = self.children.get(name, [])
        return blocks[index] if index < len(blocks) else Block(self.file)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


def _outline(text: str, file: str) -> Block:
    """Protobuf's parser keeps no positions, so the braces are followed here."""
    stack, line, name = [Block(file)], 1, ""
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token == "\n":
            line += 1
        elif token in "{<":
            block = Block(file, line)
            stack[-1].children.setdefault(name, []).append(block)
            stack.append(block)
            if name in ("layer", "layers") and len(stack[-2].children[name]) > MOST_LAYERS:
                raise Error(f"{block}: a net has at most {MOST_LAYERS:,} layers")
            if len(stack) > MOST_NESTING:
                raise Error(f"{block}: blocks are nested more than {MOST_NESTING} deep")
        elif token in "}>":
            if len(stack) > 1:
                stack.pop()
                name = next(reversed(stack[-1].children))  # a list of messages names its field once
        elif token[0] not in "#\"'":
            name = token
    if len(stack) > 1:
        raise Error(f"{stack[1]}: this block is never closed")
    return stack[0]


def _explain(error: text_format.ParseError, file: str) -> str:
    cause = re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error)).rstrip(".")
    unknown = re.match(r'Message type "caffe\.(\w+)" has no field named "(\w+)"', cause)
    if unknown:
        owner, name = unknown.groups()
        fields = getattr(caffe_pb2, owner).DESCRIPTOR.fields_by_name
        cause = f'{owner} has no field "{name}"{suggestion(name, fields)}'
        for other, kind in _TEXT_KINDS.items() if owner in _TEXT_KINDS else ():
            if name in getattr(caffe_pb2, other).DESCRIPTOR.fields_by_name:
                cause = f'"{name}" belongs in {kind}, but this file is read as {_TEXT_KINDS[owner]}'
    return f"{file}:{error.GetLine()}: {cause}" if error.GetLine() else f"{file}: {cause}"


def read_text(path: StrPath, message: Message, allow_unknown_field: bool = False) -> Block:
    """Parse a prototxt into `message`."""
    text = read_utf8(path, any_bytes=True)
    try:
        return parse_text(text, as_text(path), message, allow_unknown_field)
    except Error:
        if other := not_a("a prototxt", read_bytes(path, 2000)):
            raise Error(f"{path} {other}") from None
        raise


def parse_text(text: str, file: str, message: Message, allow_unknown_field: bool = False) -> Block:
    text = io.StringIO(text, newline=None).read()  # or a comment would run past a lone \r
    outline = _outline(text, file)
    try:
        text_format.Parse(text, message, allow_unknown_field=allow_unknown_field)
    except text_format.ParseError as error:
        raise Error(_explain(error, file)) from None
    return outline


def to_text(message: Message) -> str:
    return text_format.MessageToString(message, as_utf8=True)


def _parse(path: StrPath, content: bytes, message: Message) -> None:
    name = message.DESCRIPTOR.name
    kind = _BINARY_KINDS.get(name, f"a binary {name}")
    try:
        message.ParseFromString(content)
    except DecodeError:
        other = not_a(kind, content) or f"is damaged, cut short or not {kind}"
        raise Error(f"{path} {other}") from None
    # Another protobuf format may parse, as fields that are all unknown.
    if not message.ListFields() and (other := not_a(kind, content)):
        raise Error(f"{path} {other}")


def read_binary(path: StrPath, message: Message) -> Message:
    _parse(path, content := read_bytes(path), message)
    with at_place(path):
        wire.check_seal(content, False)
    return message


def read_weights(path: StrPath, may_be_cut: bool = False) -> tuple[Message, Lifted]:
    """A NetWeights, whose blobs' data may lie beside it instead."""
    content = read_large(path)
    with ThreadPoolExecutor(1) as beside:
        checked = beside.submit(wire.check_seal, content, may_be_cut)
        rest, arrays = lift_arrays(content)
        _parse(path, rest, model := caffe_pb2.NetWeights())
    with at_place(path):
        checked.result()
    return model, arrays


def write_pieces(path: StrPath, pieces: wire.Pieces) -> None:
    with replacing(path) as file:
        file.writelines(pieces)


def write_binary(path: StrPath, message: Message) -> None:
    write_pieces(path, [message.SerializeToString()])
