"""Pooling, whose nodes round and divide as Caffe does at every size."""

import math

import numpy as np

from caffe.export.deployed import Layer
from caffe.export.onnx.nodes import Nodes, Size, Tensor
from caffe.export.onnx.registry import exports
from caffe.export.windows import PoolingAxis, pooling_axes


class Windows:
    """Those of a pooling layer over one bottom.

    Runtimes disagree on ceil_mode. Padding the ends by the right amount rounds up without it.
    """

    def __init__(self, op: Nodes, layer: Layer, x: Tensor) -> None:
        self._op, self._image = op, x.shape[2:]
        self._is_global = layer.param.pooling_param.global_pooling
        self._axes = axes = pooling_axes(layer)
        self._pads = [axis.pad for axis in axes]
        own = layer.param.pooling_param
        self._rounds_up = own.round_mode == own.CEIL
        skips = any(axis.stride > axis.kernel for axis in axes)
        self.may_be_empty = skips and self._rounds_up and not any(self._pads)
        self._ends = list(map(self._end_pad, axes, self._image))
        self._window = {
            "kernel_shape": [axis.kernel for axis in axes],
            "strides": [axis.stride for axis in axes],
        }

    def _end_pad(self, axis: PoolingAxis, size: Size) -> int:
        """It stops short of a window that holds no pixel."""
        if isinstance(size, int):
            return min(max(axis.overhang, axis.pad), axis.kernel - 1)
        return min(axis.pad + self._rounds_up * (axis.stride - 1), axis.kernel - 1)

    def with_empty_windows(self, y: Tensor, value: float) -> Tensor:
        """Without padding, Caffe keeps a last window that a long stride puts beyond the image."""
        if not self.may_be_empty:
            return y
        missing = [
            (size - a.kernel + a.stride - 1) // a.stride - (size - 1) // a.stride
            if a.stride > a.kernel
            else 0
            for a, size in zip(self._axes, self._image, strict=True)
        ]
        pads = [0] * (4 + len(missing)) + missing
        return self._op("Pad", y, self._op.vector(pads), value) if any(missing) else y

    def maxima(self, x: Tensor) -> Tensor:
        if self._is_global:
            return self._op("GlobalMaxPool", x)
        return self._op("MaxPool", x, pads=self._pads + self._ends, **self._window)

    def winners(self, x: Tensor) -> Tensor:
        """The index of each maximum in its plane."""
        op = self._op
        if self._is_global:
            places = op("ArgMax", op("Reshape", x, [0, 0, -1]), axis=2)
            return op.unsqueeze(places, *range(3, 2 + len(self._image)))
        _, places = op.several(2, "MaxPool", x, pads=self._pads + self._ends, **self._window)
        return places % math.prod(self._image)

    def means(self, x: Tensor) -> Tensor:
        """Caffe's divisor counts the padding, but not what a window covers beyond it."""
        op, pads = self._op, self._pads
        if self._is_global:
            return op("GlobalAveragePool", x)
        if self._ends == pads:
            return op("AveragePool", x, pads=pads * 2, count_include_pad=1, **self._window)
        padded = op("Pad", x, [0, 0, *pads] * 2) if any(pads) else x
        beyond = [end - pad for end, pad in zip(self._ends, pads, strict=True)]
        return op("AveragePool", padded, pads=[0] * len(pads) + beyond, **self._window)


@exports("Pooling")
def _pooling(op: Nodes, layer: Layer, x: Tensor) -> list[Tensor]:
    own, windows = layer.param.pooling_param, Windows(op, layer, x)
    if own.pool == own.MAX:
        mask = windows.with_empty_windows(op.floats(windows.winners(x)), -1.0)
        return [windows.with_empty_windows(windows.maxima(x), 0.0), mask]
    y = windows.means(x)
    if own.pool == own.STOCHASTIC:  # the mean of the draw
        y = windows.means(x * x) / (y + np.finfo(np.float32).tiny)
    return [windows.with_empty_windows(y, 0.0)]


@exports("SPP")
def _pyramid(op: Nodes, layer: Layer, x: Tensor) -> Tensor:
    """The windows follow the image's size, so each level pads it and folds it into bins."""
    own, levels = layer.param.spp_param, []
    is_max = own.pool == own.MAX
    levels.append(op("GlobalMaxPool" if is_max else "GlobalAveragePool", x))
    for bins in (1 << level for level in range(1, own.pyramid_height)):
        kernel = [(size + bins - 1) // bins for size in x.shape[2:]]
        extra = [k * bins - size for k, size in zip(kernel, x.shape[2:], strict=True)]
        pads = [0, 0, *((n + 1) // 2 for n in extra), 0, 0, *(n // 2 for n in extra)]
        padded = op("Pad", x, op.vector(pads), -np.inf if is_max else 0.0)
        folded = op.reshape(padded, [0, 0, bins, kernel[0], bins, kernel[1]])
        levels.append(op("ReduceMax" if is_max else "ReduceMean", folded, axes=[3, 5]))
    return op("Concat", *(op("Flatten", y) for y in levels), axis=1) if levels[1:] else levels[0]
