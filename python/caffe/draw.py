"""Draws a NetParameter. Pictures need Graphviz's `dot`; the formats raw and dot do not."""

from pathlib import Path
from typing import Any

import pydot

from caffe._core import Error
from caffe.engine.description import may_run_in
from caffe.proto import Message, caffe_pb2
from caffe.proto.upgrade import upgrade_net
from caffe.support.files import StrPath, write_new

_QUATERNION_TYPES = {"ModReLU", "PHM", "PHMConvolution", "QFC", "QIP", "FQReLU", "SQReLU"}
_COLOURS = {
    "Convolution": "#ff9896",
    "ConvolutionDepthwise": "#ff9896",
    "Deconvolution": "#ff9896",
    "DepthwiseConvolution": "#ff9896",
    "Pooling": "#ffbb78",
    "InnerProduct": "#c5b0d5",
}


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'


def _details(layer: Message) -> list[str]:
    shown = ("pool", "num_output", "kernel_size", "stride", "pad", "dilation", "group")
    lines = []
    for own in (layer.convolution_param, layer.pooling_param, layer.inner_product_param):
        for field, value in own.ListFields():
            if field.enum_type:
                value = field.enum_type.values_by_number[value].name
            if field.name in shown:
                lines.append(
                    f"{field.name}: {'x'.join(map(str, value)) if field.is_repeated else value}"
                )
    return lines


def _style(layer: Message) -> dict[str, Any]:
    if "Quaternion" in layer.type or layer.type in _QUATERNION_TYPES:
        return {"style": '"filled,rounded"', "fillcolor": "#7fd6c2", "peripheries": 2}
    in_place = layer.bottom and layer.bottom == layer.top
    return {
        "style": "filled",
        "fillcolor": _COLOURS.get(layer.type, "#c7e9b0" if in_place else "#aec7e8"),
    }


def get_pydot_graph(
    caffe_net: Message,
    rankdir: str = "LR",
    label_edges: bool = True,
    phase: int | None = None,
    display_lrm: bool = False,
) -> Any:
    net = caffe_pb2.NetParameter()
    net.CopyFrom(caffe_net)
    upgrade_net(net)
    graph = pydot.Dot(_quoted(net.name or "Net"), graph_type="digraph", rankdir=rankdir)
    blobs: dict[str, str] = {}
    for index, layer in enumerate(net.layer):
        if phase is not None and not may_run_in(layer, phase):
            continue
        rates = [f"lr_mult: {', '.join(f'{p.lr_mult:g}' for p in layer.param)}"]
        lines = [
            layer.name,
            f"({layer.type})",
            *_details(layer),
            *(rates if display_lrm and layer.param else []),
        ]
        graph.add_node(
            pydot.Node(f"layer{index}", label=_quoted(*lines), shape="box", **_style(layer))
        )
        for name in (*layer.bottom, *layer.top):
            if name not in blobs:
                blobs[name] = f"blob{len(blobs)}"
                look = {"shape": "octagon", "style": "filled", "fillcolor": "#e0e0e0"}
                graph.add_node(pydot.Node(blobs[name], label=_quoted(name), **look))
        outputs = layer.convolution_param.num_output or layer.inner_product_param.num_output
        label = {"label": str(outputs)} if label_edges and outputs else {}
        for name in layer.bottom:
            graph.add_edge(pydot.Edge(blobs[name], f"layer{index}"))
        for name in layer.top:
            graph.add_edge(pydot.Edge(f"layer{index}", blobs[name], **label))
    return graph


def draw_net(
    caffe_net: Message,
    rankdir: str = "LR",
    ext: str = "png",
    phase: int | None = None,
    display_lrm: bool = False,
) -> bytes:
    graph = get_pydot_graph(caffe_net, rankdir, phase=phase, display_lrm=display_lrm)
    if ext in ("raw", "dot"):
        return str(graph.to_string()).encode()
    try:
        return bytes(graph.create(format=ext))
    except FileNotFoundError:
        raise Error("drawing a picture needs Graphviz: install it, or write a .dot file") from None
    except AssertionError:
        raise Error(f'Graphviz could not draw the net as "{ext}"') from None


def draw_net_to_file(
    caffe_net: Message,
    filename: StrPath,
    rankdir: str = "LR",
    phase: int | None = None,
    display_lrm: bool = False,
) -> None:
    picture = draw_net(caffe_net, rankdir, Path(filename).suffix[1:], phase, display_lrm)
    write_new(filename, picture, overwrite=True)
