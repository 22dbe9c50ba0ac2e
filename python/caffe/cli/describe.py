"""caffe summary and caffe draw."""

import argparse
import math

from caffe.cli.flags import listed, required
from caffe.engine.description import Description
from caffe.engine.net import TEST, TRAIN, Net


def multiply_adds(net: Net, index: int) -> int:
    """Of a layer's matrix products in one forward pass, counting 16 for a quaternion product."""
    layer, param, wiring = net.layers[index], net._layer_params[index], net._wiring[index]
    if layer.type in ("LSTM", "RNN"):
        steps, items = net._blobs[wiring.top[0]].shape[:2]
        return steps * items * sum(blob.count for blob in layer.blobs if len(blob.shape) == 2)
    if layer.type.endswith("onvolution"):
        # Each element of this side meets every weight of one filter.
        side = wiring.bottom if "Deconvolution" in layer.type else wiring.top
        per_element = math.prod(layer.blobs[0].shape[1:])
        if layer.type == "PHMConvolution":
            per_element = layer.blobs[1].count // layer.blobs[1].shape[1]
        return per_element * sum(net._blobs[blob].count for blob in side)
    if layer.type in ("InnerProduct", "QFC", "QIP"):
        inputs = layer.blobs[0].count // int(param.inner_product_param.num_output)
        return inputs * net._blobs[wiring.top[0]].count
    if layer.type == "AxialAttention":
        top = net._blobs[wiring.top[0]]
        length = top.shape[2 + int(param.axial_attention_param.axis)]
        return top.count * (4 * layer.blobs[0].shape[1] + 7 * length) // 2
    if layer.type == "PHM":
        n, _, inputs = layer.blobs[1].shape
        return n * inputs * net._blobs[wiring.top[0]].count
    return 0


def summary(options: argparse.Namespace) -> None:
    """Print each layer's shapes, parameters and operations."""
    phase = TRAIN if options.phase == "TRAIN" else TEST
    net = Net(required(options, "model"), phase, options.level, listed(options.stage))
    rows: list[tuple[str, ...]] = [("Layer", "Type", "Tops", "Parameters", "Multiply-adds")]
    totals = [0, 0]
    for index, (name, layer) in enumerate(zip(net._layer_names, net.layers, strict=True)):
        if layer.type == "Split":
            continue
        borrowed = net._borrowed.get(name, [])
        owned = sum(
            blob.count for blob, shared in zip(layer.blobs, borrowed, strict=False) if not shared
        )
        counts = [owned, multiply_adds(net, index)]
        totals = [total + count for total, count in zip(totals, counts, strict=True)]
        shapes = (
            "x".join(map(str, net._blobs[top].shape)) or "1" for top in net._wiring[index].top
        )
        rows.append((name, layer.type, ", ".join(shapes), *(f"{c:,}" if c else "" for c in counts)))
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
