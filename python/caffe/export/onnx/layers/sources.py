"""Layers without bottoms."""

from caffe.export.deployed import Layer
from caffe.export.onnx.nodes import Nodes, Tensor
from caffe.export.onnx.registry import exports


@exports("Input")
def _input(op: Nodes, layer: Layer) -> list[Tensor]:
    return [Tensor(op, top) for top in layer.param.top]


@exports("Parameter")
def _parameter(op: Nodes, layer: Layer) -> Tensor:
    return op("Identity", layer.blobs[0])


@exports("DummyData")
def _constants(op: Nodes, layer: Layer) -> list[Tensor]:
    values = [filler.value for filler in layer.param.dummy_data_param.data_filler] or [0.0]
    return [op.full(shape, values[i % len(values)]) for i, shape in enumerate(layer.top_shapes)]
