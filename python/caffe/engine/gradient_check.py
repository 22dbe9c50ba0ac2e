"""Compares each layer's backward pass with finite differences of its forward pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from caffe import _core
from caffe._core import Blob, Error
from caffe.engine import device, positions
from caffe.engine.description import Description
from caffe.engine.graph import Node
from caffe.engine.net import TRAIN, Net
from caffe.engine.net_source import NetSource
from caffe.engine.prediction import METRICS, SEQUENCE_TYPES, copied, is_loss
from caffe.proto import caffe_pb2
from caffe.proto.files import Block
from caffe.support.errors import suggestion
from caffe.support.logs import only_warnings

Values = NDArray[np.float32]

_ROUNDING = 8 * float(np.finfo(np.float32).eps)


def _is_label(node: Node, position: int, values: Values) -> bool:
    is_whole = position > 0 and not (values % 1).any()
    return is_whole or node.param.propagate_down[position : position + 1] == [False]


class _Bench:
    """One layer alone on the CPU. Its objective is a fixed random weighting of its tops."""

    def __init__(self, node: Node, bottoms: list[Values], phase: int, seed: int) -> None:
        layer = copied(node.param)
        layer.bottom[:] = [f"bottom {i}" for i in range(len(bottoms))]
        layer.top[:] = [f"top {i}" for i in range(len(node.top))]
        layer.loss_weight[:] = [0] * len(node.top)
        for field in ("include", "exclude", "param", "propagate_down"):
            layer.ClearField(field)
        param = caffe_pb2.NetParameter(force_backward=True)
        for name, values in zip(layer.bottom, bottoms, strict=True):
            param.layer.add(name=name, type="Input", top=[name]).input_param.shape.add(
                dim=values.shape
            )
        param.layer.append(layer)
        with device.using(_core.cpu_backend()):
            stated = Description(param, Block(node.place)), caffe_pb2.NetState(phase=phase)
            self._net = net = Net.from_description(*stated, seed)
        net.advice.warns_of_weights = False
        self._own, self._place = net.graph.nodes[-1], node.place
        self._random = np.random.default_rng(seed)
        self._tops = [net.graph.blobs[top] for top in self._own.top]
        self._inputs = [net.graph.blobs[bottom] for bottom in self._own.bottom]
        self._start = list(zip(self._inputs, bottoms, strict=True))
        self._start += zip(self._own.blobs, (b.read().copy() for b in node.blobs), strict=True)
        self._position = positions.of(net.runner)
        self.checked = {
            f"bottom {i}": blob
            for i, blob in enumerate(self._inputs)
            if self._own.propagates[i] and not _is_label(node, i, bottoms[i])
        } | {f"blob {i}": blob for i, blob in enumerate(self._own.blobs) if self._own.learns[i]}
        self._weights = [self._random.normal(size=top.shape) for top in self._forward()]
        for weights in self._weights[1:] if is_loss(node.param) else ():
            weights[...] = 0  # as in Caffe, a loss's other tops only report

    def _forward(self, nudge: tuple[Blob, int, float] | None = None) -> list[NDArray[np.float64]]:
        for blob, values in self._start:
            blob.data[...] = values
        if nudge:
            nudge[0].data.flat[nudge[1]] = nudge[2]
        positions.move(self._net.runner, self._position)
        self._net.runner.forward()
        return [top.read().astype(float) for top in self._tops]

    def _gradients(self) -> dict[str, NDArray[np.float64]]:
        self._forward()
        for top, weights in zip(self._tops, self._weights, strict=True):
            top.diff[...] = weights
        self._net.runner.backward()
        return {name: blob.read(True).astype(float) for name, blob in self.checked.items()}

    def _slope(self, blob: Blob, index: int, value: float, step: float) -> tuple[float, float]:
        """With how far off it may be: by rounding, or since the slopes on the two sides differ."""
        points = [float(np.float32(value + side * step)) for side in (-1, 0, 1)]
        low, middle, high = (
            np.concatenate(
                [(y * w).ravel() for y, w in zip(self._forward((blob, index, x)), self._weights)]  # noqa: B905
            )
            for x in points
        )
        before = (middle - low) / (points[1] - points[0])
        after = (high - middle) / (points[2] - points[1])
        # At a kink, each output may take the slope of either side.
        bends, has_kink = after - before, abs(after - before) > (abs(after) + abs(before)) / 8
        doubt = (abs(bends[~has_kink].sum()) + abs(bends[has_kink]).sum()) / 2
        rounding = _ROUNDING * float(np.linalg.norm(middle[low != high])) / step
        return (before + after).sum() / 2, doubt + rounding

    def check(self, step: float, tolerance: float, samples: int) -> float:
        first, second, worst = self._gradients(), self._gradients(), 0.0
        for name, blob in self.checked.items():
            self._forward()
            gradient, values = first[name].ravel(), blob.read().ravel().copy()
            if not np.isfinite(gradient).all():
                raise Error(f"{self._place}: the gradient of its {name} is not finite")
            chosen = self._random.permutation(values.size)[:samples]
            chosen = np.union1d(chosen, np.argsort(-abs(gradient))[: samples // 4])
            size = step * (float(np.sqrt(np.square(values, dtype=float).mean())) or 1)
            slopes, doubts = np.transpose([self._slope(blob, i, values[i], size) for i in chosen])
            scale = max(abs(slopes).max(), abs(gradient).max(), 1e-30)
            errors = (abs(gradient[chosen] - slopes) - doubts).clip(0) / scale
            if errors.max() > tolerance:
                at = errors.argmax()
                index = tuple(map(int, np.unravel_index(chosen[at], blob.shape)))
                raise Error(
                    f"{self._place}: backward gives {gradient[chosen[at]]:.5g} for {name} at "
                    f"{index}, but finite differences give {slopes[at]:.5g}"
                )
            adds = name.startswith("blob")
            if abs(second[name] - first[name] * (1 + adds)).max() > tolerance * scale:
                duty = "add to" if adds else "overwrite"
                raise Error(f"{self._place}: backward has to {duty} the diff of its {name}")
            worst = max(worst, float(errors.max()))
        return worst


@contextmanager
def _left_as_it_is(net: Net) -> Iterator[None]:
    blobs = [*(net.blobs[name] for name in net.inputs), *sum(net.params.values(), list[Blob]())]
    values, position = [blob.read().copy() for blob in blobs], positions.of(net.runner)
    try:
        yield
    finally:
        positions.move(net.runner, position)
        for blob, old in zip(blobs, values, strict=True):
            blob.data[...] = old


def _fill_empty_inputs(net: Net, random: np.random.Generator) -> None:
    """Those that may be labels or indices stay zero, and lengths fit either order of the axes."""
    names, blobs = net.graph.blob_names, net.graph.blobs
    origins = {t: n.bottom[0] for n in net.graph.nodes if n.is_inserted for t in n.top}
    whole = {
        names[origins.get(bottom, bottom)]
        for node in net.graph.nodes
        for position, bottom in enumerate(node.bottom)
        if node.type == "Embed"
        or (position == 1 and node.type in ("BatchReindex", "Filter", "LSTM", "RNN"))
        or (
            position > 0
            and (is_loss(node.param) or node.type in METRICS)
            and blobs[bottom].count != blobs[node.bottom[0]].count
        )
    }
    lengths = {
        names[origins.get(bottom, bottom)]: min(
            min(blobs[b].shape[:2]) for b in node.bottom[:2] if len(blobs[b].shape) > 2
        )
        for node in net.graph.nodes
        for bottom in node.bottom[1:]
        if node.type in SEQUENCE_TYPES and len(blobs[bottom].shape) == 1
    }
    for name in (name for name in net.inputs if name not in whole):
        if not (blob := net.blobs[name]).read().any():
            blob.data[...] = lengths.get(name) or random.normal(size=blob.shape)


@only_warnings()
def check_gradients(
    net: Net | NetSource,
    layers: Iterable[str] | None = None,
    *,
    step: float = 1e-2,
    tolerance: float = 1e-2,
    samples: int = 16,
    seed: int = 0,
) -> dict[str, float]:
    """Check each layer's backward pass, and raise an Error that names the first wrong one.

    Each layer is tried alone, on the values that it gets in this net; inputs that are all zero
    get random ones. In each bottom and learned blob, `samples` values are moved by `step` times
    the blob's typical size. The result has each layer's largest error, relative to its largest
    gradient. The net's inputs, weights and place in its data are left as they were.
    """
    net = net if isinstance(net, Net) else Net(net, TRAIN)
    chosen = set([layers] if isinstance(layers, str) else layers or net.layer_dict)
    for name in chosen.difference(net.layer_dict):
        raise Error(f'the net has no layer "{name}"{suggestion(name, net.layer_dict)}')
    errors = {}
    with _left_as_it_is(net):
        _fill_empty_inputs(net, np.random.default_rng(seed))
        for node in net.graph.nodes:
            if node.name in chosen and node.bottom and node.top and not node.is_inserted:
                bottoms = [net.graph.blobs[bottom].read().copy() for bottom in node.bottom]
                bench = _Bench(node, bottoms, net.graph.phase, seed)
                if bench.checked:
                    errors[node.name] = bench.check(step, tolerance, samples)
            net.runner.forward(node.index, node.index)
    return errors
