"""How coordinates in one top of a NetSpec correspond to those in another, to align them by Crop.

A map (axis, a, b) takes a coordinate x on each axis after `axis` to a * x + b.
"""

from typing import Any

import numpy as np

from caffe._core import layer_types, traits_of_type
from caffe.net_spec import Function, Top, layers

Map = tuple[int | None, Any, Any]

PASS_THROUGH_LAYERS = [name for name in layer_types() if traits_of_type(name).keeps_positions]
_WINDOW_LAYERS = (
    "Convolution",
    "ConvolutionDepthwise",
    "DepthwiseConvolution",
    "Im2col",
    "Pooling",
    "PHMConvolution",
    "QuaternionConvolution",
    "QuaternionPooling",
)


class UndefinedMapException(Exception):
    """A layer does not map coordinates linearly."""


class AxisMismatchException(Exception):
    """Two maps are for different axes."""


def conv_params(fn: Function) -> tuple[int, Any, Any, Any]:
    """The axis, stride, dilated kernel size and padding of a layer with a window."""
    own = fn.params.get("convolution_param") or fn.params.get("pooling_param") or fn.params

    def sizes(field: str, stem: str, default: int) -> Any:
        if f"{stem}_h" in own or f"{stem}_w" in own:
            return np.array([own.get(f"{stem}_h", default), own.get(f"{stem}_w", default)])
        return np.atleast_1d(own.get(field, default))

    reach = (sizes("kernel_size", "kernel", 1) - 1) * sizes("dilation", "dilation", 1) + 1
    return own.get("axis", 1), sizes("stride", "stride", 1), reach, sizes("pad", "pad", 0)


def crop_params(fn: Function) -> tuple[int, Any]:
    own = fn.params.get("crop_param", fn.params)
    return own.get("axis", 2), np.atleast_1d(own.get("offset", 0))


def _enlargement(fn: Function) -> Map:
    """Only for the settings with which the map is the same at every size."""
    layer = fn.settings()
    upsample, interp = layer.upsample_param, layer.interp_param
    if fn.type_name == "Upsample" and len(fn.inputs) == 1:
        scale = upsample.scale or 1
        return 1, scale, (scale - 1) / 2
    if interp.HasField("zoom_factor") and not interp.HasField("shrink_factor"):
        return 1, interp.zoom_factor, interp.zoom_factor * interp.pad_beg
    raise UndefinedMapException(fn.type_name)


def coord_map(fn: Function) -> Map:
    """The map from a layer's bottom to its top."""
    if fn.type_name in (*_WINDOW_LAYERS, "Deconvolution", "QuaternionDeconvolution"):
        axis, stride, reach, pad = conv_params(fn)
        to_bottom = (axis, stride, (reach - 1) / 2 - pad)
        return to_bottom if "Deconvolution" in fn.type_name else inverse(to_bottom)
    if fn.type_name == "Crop":
        axis, offset = crop_params(fn)
        return axis - 1, 1, -offset
    if fn.type_name in ("Interp", "Upsample"):
        return _enlargement(fn)
    if fn.type_name in PASS_THROUGH_LAYERS:
        return None, 1, 0
    raise UndefinedMapException(fn.type_name)


def compose(base_map: Map, next_map: Map) -> Map:
    """The map that applies `next_map` and then `base_map`."""
    (axis, a, b), (other_axis, c, d) = base_map, next_map
    if None not in (axis, other_axis) and axis != other_axis:
        raise AxisMismatchException(f"{axis} and {other_axis}")
    return other_axis if axis is None else axis, a * c, a * d + b


def inverse(coord_map: Map) -> Map:
    axis, a, b = coord_map
    return axis, 1 / a, -b / a


def _maps_from_ancestors(top: Top) -> dict[Top, Map]:
    maps: dict[Top, Map] = {top: (None, 1, 0)}
    pending = [top]
    while pending:
        current = pending.pop(0)
        try:
            step = compose(maps[current], coord_map(current.fn))
        except UndefinedMapException:
            continue
        bottoms = current.fn.inputs[:1] if current.fn.type_name == "Crop" else current.fn.inputs
        pending += [bottom for bottom in bottoms if bottom not in maps]
        maps |= dict.fromkeys(bottoms, step)
    return maps


def coord_map_from_to(top_from: Top, top_to: Top) -> Map:
    sources = _maps_from_ancestors(top_from)
    for ancestor, to_target in _maps_from_ancestors(top_to).items():
        if ancestor in sources:
            return compose(to_target, inverse(sources[ancestor]))
    raise RuntimeError("the tops have no common ancestor through layers that map coordinates")


def crop(top_from: Top, top_to: Top) -> Any:
    """A Crop layer that cuts `top_from` to line up with `top_to`."""
    axis, a, b = coord_map_from_to(top_from, top_to)
    if not (np.all(a == 1) and np.all(b <= 0) and np.all(np.round(b) == b)):
        raise AssertionError(f"no crop gives scale {a} and offset {-b}")
    offsets = np.atleast_1d(-b).astype(int).tolist()
    return layers.Crop(top_from, top_to, crop_param={"axis": (axis or 1) + 1, "offset": offsets})
