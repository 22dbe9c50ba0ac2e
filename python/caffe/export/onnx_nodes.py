"""Collects the nodes and constants of an ONNX graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from caffe.export.deployed import Array, Names

# The name of a tensor, or a constant.
Operand = str | ArrayLike


class Nodes:
    def __init__(self, names: Names) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self.stem, self._names = "", names

    def _name_of(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        values = np.asarray(operand)
        name = self._names.new(f"{self.stem}_constant")
        self.constants[name] = values.astype(
            np.int64 if values.dtype.kind == "i" else np.float32, copy=False
        )
        return name

    def several(
        self, count: int, operator: str, *operands: Operand, **attributes: Any
    ) -> list[str]:
        name = self._names.new(f"{self.stem}_{operator}")
        outputs = [self._names.new(f"{name}_{i}") for i in range(count)]
        self.nodes.append(
            onnx.helper.make_node(
                operator, list(map(self._name_of, operands)), outputs, name, **attributes
            )
        )
        return outputs

    def __call__(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        return self.several(1, operator, *operands, **attributes)[0]

    def reshape(self, tensor: str, item: Sequence[int]) -> str:
        """The first axis takes what is left."""
        return self("Reshape", tensor, [-1, *item])

    def name_results(self, results: Sequence[str], tops: Sequence[str], first_node: int) -> None:
        """Give a layer's results the names of its tops."""
        if len(self.nodes) > first_node and list(self.nodes[-1].output) == list(results):
            self.nodes[-1].output[:] = tops
            return
        for result, top in zip(results, tops, strict=True):
            self("Identity", result)
            self.nodes[-1].output[:] = [top]
