"""Checks of what modules are given, with errors in PyTorch's terms."""

from collections.abc import Iterable
from operator import index
from typing import Any

import torch
from torch import Tensor

from caffe.support.errors import ArgumentError

Sizes = int | Iterable[int]


def sizes(name: str, given: Sizes, axes: int, least: int) -> tuple[int, ...]:
    """One for each spatial axis."""
    try:
        each = tuple(map(index, given)) if isinstance(given, Iterable) else (index(given),)
    except TypeError:
        each = ()
    if len(each) not in (1, axes) or min(each) < least:
        raise ArgumentError(
            f"{name} must be one integer or {axes}, each at least {least}, not {given!r}"
        )
    return each * (axes // len(each))


def multiple(name: str, count: int, components: int, groups: int = 1) -> int:
    """A count of reals."""
    if min(count, components, groups) <= 0 or count % (components * groups):
        of_groups = f" for each of {groups} groups" if groups != 1 else ""
        raise ArgumentError(
            f"{name} counts reals, so it must be a positive multiple of {components}{of_groups}, "
            f"not {count}"
        )
    return int(count)


def factory(device: Any, dtype: Any) -> dict[str, Any]:
    """The keywords for creating a module's tensors."""
    if dtype not in (None, torch.float32):
        raise ArgumentError(f"caffe.nn computes in float32, not {dtype}")
    return {"device": device, "dtype": torch.float32}


def batched(module: Any, x: Tensor, axes: int, channels: int | None = None) -> Tensor:
    """An input with a batch axis, channels and so many more axes. Without a count of channels,
    any whole quaternions will do."""
    name, extra = type(module).__name__, x.dim() - axes
    if extra not in (1, 2):
        raise ArgumentError(
            f"{name} takes an input with {axes + 2} axes, or {axes + 1} without a batch, not one "
            f"of shape {tuple(x.shape)}"
        )
    require_channels(module, x, extra - 1, channels)
    return x if extra == 2 else x.unsqueeze(0)


def require_channels(module: Any, x: Tensor, axis: int, channels: int | None = None) -> None:
    found = x.shape[axis] if -x.dim() <= axis < x.dim() else 0
    if found == 0 or (found % 4 if channels is None else found != channels):
        raise ArgumentError(
            f"{type(module).__name__} takes {channels or 'a multiple of 4'} reals on axis {axis}, "
            f"but the input has shape {tuple(x.shape)}"
        )
