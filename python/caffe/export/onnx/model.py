"""Puts the exports of a net's layers together as an ONNX model."""

from collections.abc import Sequence
from dataclasses import replace

import onnx
from onnx import helper, numpy_helper

from caffe._core import Error
from caffe.export.deployed import Deployed, Layer, check_size
from caffe.export.onnx.layers import EXPORTS
from caffe.export.onnx.nodes import Graph, Node, Nodes, Tensor
from caffe.export.onnx.open_sizes import OpenSizes
from caffe.export.onnx.registry import REASONS
from caffe.support.installation import VERSION

OPSET, IR_VERSION = 17, 8


def require_exports(net: Deployed) -> None:
    for layer in net.layers:
        if (kind := layer.param.type) not in EXPORTS:
            layer.refuse(f"ONNX: {REASONS.get(kind, 'a plug-in has no export')}")


def _needed(graph: Graph, used: dict[Tensor, None]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on. What they read is added to `used`."""
    used.update(dict.fromkeys(graph.outputs))
    nodes = []
    for node in reversed(graph.nodes):
        if any(output in used for output in node.outputs):
            used.update(dict.fromkeys(node.inputs))
            nodes.append(_node(node, used))
    return nodes[::-1]


def _node(node: Node, used: dict[Tensor, None]) -> onnx.NodeProto:
    def floats(tensors: Sequence[Tensor]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(x.name, onnx.TensorProto.FLOAT, None) for x in tensors
        ]

    attributes = dict(node.attributes)
    if body := attributes.get("body"):
        attributes["body"] = helper.make_graph(
            _needed(body, used), node.name, floats(body.inputs), floats(body.outputs)
        )
    inputs, outputs = ([x.name for x in side] for side in (node.inputs, node.outputs))
    return helper.make_node(node.operator, inputs, outputs, node.name, **attributes)


class Model:
    def __init__(self, net: Deployed, sizes: OpenSizes) -> None:
        self._net, self._sizes, self._op = net, sizes, Nodes(net.names())
        self._tensors: dict[str, Tensor] = {}  # by blob
        for layer in net.layers:
            self._add(layer)

    def _add(self, layer: Layer) -> None:
        op, tops = self._op, layer.param.top
        op.stem = layer.param.name
        layer = replace(layer, open_top_axes=[self._sizes.axes[top] for top in tops])
        bottoms = [self._tensors[bottom] for bottom in layer.param.bottom]
        results = EXPORTS[layer.param.type](op, layer, *bottoms)
        results = [results] if isinstance(results, Tensor) else results[: len(tops)]
        for top, x, shape in zip(tops, results, layer.top_shapes, strict=True):
            if x.name not in self._tensors:  # else the layer passes another blob on
                x.name, axes = top, self._sizes.axes[top]
                x.shape = [op.size(x, a) if a in axes else size for a, size in enumerate(shape)]
            self._tensors[top] = x

    def _proto(self, outputs: Sequence[str]) -> onnx.ModelProto:
        def described(blobs: Sequence[str]) -> list[onnx.ValueInfoProto]:
            return [
                helper.make_tensor_value_info(b, onnx.TensorProto.FLOAT, self._sizes.declared(b))
                for b in blobs
            ]

        inputs = [self._tensors[blob] for blob in self._net.inputs]
        graph, used = Graph(inputs, list(self._op.nodes), []), dict[Tensor, None]()
        for blob in outputs:
            if (x := self._tensors[blob]).name != blob:
                x, original = Tensor(self._op, blob), x
                graph.nodes.append(Node("Identity", "", [original], [x], {}))
            graph.outputs.append(x)
        nodes = _needed(graph, used)
        constants = {x.name: x.value for x in used if x.value is not None}
        check_size(constants.values())
        return helper.make_model(
            helper.make_graph(
                nodes,
                self._net.name or "net",
                described(self._net.inputs),
                described(outputs),
                [numpy_helper.from_array(values, name) for name, values in constants.items()],
            ),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="qcaffe",
            producer_version=VERSION,
        )

    def serialised(self) -> bytes:
        helper.set_model_props(proto := self._proto(self._net.outputs), self._net.about)
        content: bytes = proto.SerializeToString()
        try:
            onnx.checker.check_model(content, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            raise Error(f"the net does not pass ONNX's check: {error}") from None
        return content

    def with_every_blob(self) -> bytes:
        """The same nodes, with each layer's tops as outputs."""
        return bytes(self._proto(list(self._tensors)).SerializeToString())
