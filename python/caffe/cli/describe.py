"""caffe summary and caffe draw."""

import argparse
import math

from caffe.cli.flags import listed, required
from caffe.engine.description import Description
from caffe.engine.graph import Graph, Node
from caffe.engine.net import TEST, TRAIN, Net


def _of_attention(graph: Graph, node: Node) -> int:
    shapes = [shape for blob in node.bottom if len(shape := graph.blobs[blob].shape) == 3]
    queries, keys = math.prod(shapes[0]), math.prod(shapes[-1])
    steps = shapes[-1][not node.param.multi_head_attention_param.time_first]
    return 2 * (queries + keys) * shapes[0][2] + 2 * queries * steps


def multiply_adds(graph: Graph, node: Node) -> int:
    """Of a layer's matrix products in one forward pass, counting 16 for a quaternion product."""
    if node.type in ("LSTM", "RNN"):
        steps, items = graph.blobs[node.top[0]].shape[:2]
        return steps * items * sum(blob.count for blob in node.blobs if len(blob.shape) == 2)
    if node.type in ("QuaternionGRU", "QuaternionLSTM", "QuaternionRNN"):
        rows = math.prod(graph.blobs[node.bottom[0]].shape[:2])
        return 4 * rows * sum(blob.count for blob in node.blobs[:2])
    if node.type == "MultiHeadAttention":
        return _of_attention(graph, node)
    if node.type == "MatMul":
        terms = graph.blobs[node.bottom[0]].shape[-1 - int(node.param.mat_mul_param.transpose_a)]
        return terms * graph.blobs[node.top[0]].count
    if "onvolution" in node.type:
        # Each element of this side meets every weight of one filter.
        side = node.bottom if "Deconvolution" in node.type else node.top
        per_element = math.prod(node.blobs[0].shape[1:])
        if node.type == "PHMConvolution":
            per_element = node.blobs[1].count // node.blobs[1].shape[1]
        return per_element * sum(graph.blobs[blob].count for blob in side)
    if node.type in ("InnerProduct", "QFC", "QIP"):
        inputs = node.blobs[0].count // int(node.param.inner_product_param.num_output)
        return inputs * graph.blobs[node.top[0]].count
    if node.type == "AxialAttention":
        top = graph.blobs[node.top[0]]
        length = top.shape[2 + int(node.param.axial_attention_param.axis)]
        return top.count * (4 * node.blobs[0].shape[1] + 7 * length) // 2
    if node.type == "PHM":
        n, _, inputs = node.blobs[1].shape
        return n * inputs * graph.blobs[node.top[0]].count
    return 0


def summary(options: argparse.Namespace) -> None:
    """Print each layer's shapes, parameters and operations."""
    phase = TRAIN if options.phase == "TRAIN" else TEST
    net = Net(required(options, "model"), phase, options.level, listed(options.stage))
    rows: list[tuple[str, ...]] = [("Layer", "Type", "Tops", "Parameters", "Multiply-adds")]
    totals = [0, 0]
    for node in (node for node in net.graph.nodes if node.type != "Split"):
        owned = sum(
            blob.count for blob, shared in zip(node.blobs, node.borrowed, strict=True) if not shared
        )
        counts = [owned, multiply_adds(net.graph, node)]
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
        shapes = ("x".join(map(str, net.graph.blobs[top].shape)) or "1" for top in node.top)
        rows.append(
            (node.name, node.type, ", ".join(shapes), *(f"{c:,}" if c else "" for c in counts))
        )
    rows.append(("Total", "", "", *(f"{total:,}" for total in totals)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<<>>", widths, strict=True)
        print("  ".join(f"{cell:{align}{width}}" for cell, align, width in cells).rstrip())
    if (learned := net.learned_parameters()) != totals[0]:
        print(f"{learned:,} of the parameters are learned. The rest are statistics, or frozen.")


def draw(options: argparse.Namespace) -> None:
    """Draw a net with Graphviz."""
    from caffe.draw import draw_net_to_file

    phase = {"TRAIN": TRAIN, "TEST": TEST}.get(options.phase)
    net = Description.read(options.model).param
    draw_net_to_file(net, options.picture, options.rankdir, phase, options.display_lrm)
