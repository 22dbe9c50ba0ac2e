"""Collects the nodes of an ONNX graph, from calls and from arithmetic on its tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto

from caffe.export.deployed import Array, Names

# A constant is int64 if it has only Python's ints, so write 1.0 beside a tensor of floats.
Operand: TypeAlias = "Tensor | ArrayLike"
# The size of an axis. One that is open is a tensor of one int64.
Size: TypeAlias = "int | Tensor"

END = np.iinfo(np.int64).max  # of any axis


def _binary(
    operator: str, neutral: int | None = None, reflected: bool = False
) -> Callable[["Tensor", Operand], "Tensor"]:
    def apply(self: "Tensor", other: Operand) -> "Tensor":
        if isinstance(other, int | float) and other == neutral:
            return self
        return self.op(operator, other, self) if reflected else self.op(operator, self, other)

    return apply


@dataclass(eq=False, repr=False)
class Tensor:
    op: "Nodes"
    name: str
    value: Array | None = None  # of a constant
    source: "Node | None" = None
    shape: list[Size] = field(default_factory=list)  # only blobs know theirs

    __array_ufunc__ = None  # so that NumPy leaves `array * tensor` to us
    __add__ = __radd__ = _binary("Add", 0)
    __mul__ = __rmul__ = _binary("Mul", 1)
    __sub__, __rsub__ = _binary("Sub", 0), _binary("Sub", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div", 1), _binary("Div", reflected=True)
    __floordiv__ = _binary("Div", 1)  # for integers that are not negative
    __mod__ = _binary("Mod")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__ = _binary("And")


@dataclass
class Graph:
    inputs: list[Tensor]
    nodes: list["Node"]
    outputs: list[Tensor]


@dataclass
class Node:
    operator: str
    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    attributes: dict[str, Any]


class Nodes:
    """`op("Relu", x)` adds a node. Nodes whose results go unused are left out of the file."""

    def __init__(self, names: Names) -> None:
        self.nodes: list[Node] = []
        self.stem, self._names = "", names
        self.omitted = Tensor(self, "")  # an optional input

    def _new(self, kind: str) -> Tensor:
        return Tensor(self, self._names.new(f"{self.stem}_{kind}"))

    def tensor(self, operand: Operand) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        constant, values = self._new("constant"), np.asarray(operand)
        kind = np.int64 if values.dtype.kind in "iu" else np.float32
        constant.value = values.astype(kind, copy=False)
        return constant

    def several(
        self, count: int, operator: str, *operands: Operand, **attributes: Any
    ) -> list[Tensor]:
        name = self._names.new(f"{self.stem}_{operator}")
        outputs = [self._new(f"{operator}_{i}") for i in range(count)]
        node = Node(operator, name, list(map(self.tensor, operands)), outputs, attributes)
        for output in outputs:
            output.source = node
        self.nodes.append(node)
        return outputs

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> Tensor:
        return self.several(1, operator, *operands, **attributes)[0]

    def size(self, x: Tensor, axis: int) -> Tensor:
        return self("Gather", self("Shape", x), [axis])

    def vector(self, sizes: Iterable[Size]) -> Tensor:
        parts = [size if isinstance(size, Tensor) else [size] for size in sizes]
        if any(isinstance(part, Tensor) for part in parts):
            return self("Concat", *parts, axis=0)
        return self.tensor(np.array(parts, np.int64).ravel())

    def reshape(self, x: Tensor, sizes: Sequence[Size]) -> Tensor:
        """Gives the runtime a constant shape wherever 0 and -1 can stand for the open sizes."""
        shape = [
            0 if isinstance(size, Tensor) and x.shape[axis : axis + 1] == [size] else size
            for axis, size in enumerate(sizes)
        ]
        if sum(isinstance(size, Tensor) for size in shape) == 1 and -1 not in shape:
            shape = [-1 if isinstance(size, Tensor) else size for size in shape]
        return self("Reshape", x, self.vector(shape))

    def slice(self, x: Operand, axis: int, start: Size, end: Size = END) -> Tensor:
        return self("Slice", x, self.vector([start]), self.vector([end]), [axis])

    def unsqueeze(self, x: Operand, *axes: int) -> Tensor:
        return self("Unsqueeze", x, list(axes)) if axes else self.tensor(x)

    def full(self, sizes: Iterable[Size], value: Operand) -> Tensor:
        return self("Expand", value, self.vector(sizes))

    def floats(self, x: Operand) -> Tensor:
        return self("Cast", x, to=TensorProto.FLOAT)

    def integers(self, x: Operand) -> Tensor:
        return self("Cast", x, to=TensorProto.INT64)

    def count_to(self, size: Size) -> Tensor:
        """0.0, 1.0 and so on."""
        return self.floats(self("Range", 0, self("Squeeze", self.vector([size])), 1))

    def nonzero(self, x: Tensor) -> Tensor:
        """Flat indices, in rising order."""
        return self("Squeeze", self("NonZero", self("Reshape", x, [-1])), [0])

    def least(self, a: Size, b: Size) -> Size:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self("Min", a, b)

    def scan(
        self, step: Callable[..., Sequence[Tensor]], states: Sequence[Tensor], *sequences: Tensor
    ) -> list[Tensor]:
        """Go along the first axis of the sequences.

        `step` takes the states and an element of each sequence, and gives the next states and an
        element of the result. Returns the last states and that result.
        """
        inputs = [self._new("step") for _ in (*states, *sequences)]
        outer, self.nodes = self.nodes, []
        outputs = [self("Identity", result) for result in step(*inputs)]
        body, self.nodes = Graph(inputs, self.nodes, outputs), outer
        return self.several(
            len(outputs), "Scan", *states, *sequences, body=body, num_scan_inputs=len(sequences)
        )
