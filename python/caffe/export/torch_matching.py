"""Finds the layer for each module of a PyTorch model."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe._core import Error
from caffe.engine.net import Net
from caffe.support.errors import some_of, suggestion

Array = NDArray[Any]
Module = dict[str, Array]

# The key that marks each kind of module, and the layers that it can fill. The first match counts.
_KINDS = {
    "relative": ("AxialAttention",),
    "r_weight": ("QuaternionConvolution", "QuaternionDeconvolution", "QFC"),
    "s": ("PHM",),
    "F": ("PHMConvolution",),
    "gamma": ("QuaternionBatchNorm",),
    "running_mean": ("BatchNorm",),
    "weight": ("Convolution", "Deconvolution", "InnerProduct", "QIP", "PReLU", "Scale"),
}


def modules_of(state: Mapping[str, Any]) -> dict[str, Module]:
    attention = {key.rpartition(".")[0] for key in state if key.rpartition(".")[2] == "relative"}
    modules: dict[str, Module] = {}
    for key, values in state.items():
        owner, _, name = key.rpartition(".")
        if owner not in attention and owner.rpartition(".")[0] in attention:
            owner = owner.rpartition(".")[0]
            name = key.removeprefix(f"{owner}.")
        modules.setdefault(owner, {})[name] = np.asarray(values)
    return modules


def _marker(module: Module) -> tuple[str, int]:
    """The key that marks a module's kind, and the size of its array."""
    return next(((key, module[key].size) for key in _KINDS if key in module), ("", 0))


def _has_model_order(keys: list[str]) -> bool:
    """False if the keys have been sorted, as safetensors does, or shuffled."""
    owners = [owner for owner, _ in groupby(key.rpartition(".")[0] for key in keys)]
    has_bias_first = any(a == b.removesuffix("weight") + "bias" for a, b in pairwise(keys))
    return keys != sorted(keys) and len(set(owners)) == len(owners) and not has_bias_first


def _numbers_as_numbers(name: str) -> list[tuple[str, int]]:
    return [(text, int(number or -1)) for text, number in re.findall(r"(\D*)(\d*)", name)]


def _refuse_twins(unnamed: list[str], modules: dict[str, Module], has_order: bool) -> None:
    """Modules of one size fit each other's layers, so their order must be beyond doubt."""
    twins: dict[object, list[str]] = defaultdict(list)
    for name in unnamed:
        twins[_marker(modules[name]), re.sub(r"\d+", "", name) if has_order else ""].append(name)
    for names in twins.values():
        is_series = len({re.sub(r"\d+", "", name) for name in names}) == 1
        if not is_series or (has_order and names != sorted(names, key=_numbers_as_numbers)):
            raise Error(
                f"the order of the keys does not show which layers {some_of(names)} belong to. "
                'Give names={"module": "layer"}'
            )


def pairs(
    net: Net, modules: dict[str, Module], names: Mapping[str, str], keys: list[str]
) -> Iterator[tuple[int, str]]:
    """Each layer's index and module: as named, or of the same name, or else in order."""

    def plain(name: str) -> str:
        return re.sub(r"[./_-]", "", name)

    left = {
        node.name: node.index
        for node in net.graph.nodes
        if node.blobs and not scales_norm(net, node.index)
    }
    for module, layer in names.items():
        if module not in modules or layer not in left:
            word, known = (module, modules) if module not in modules else (layer, left)
            raise Error(f'nothing with weights is called "{word}"{suggestion(word, known)}')
    by_name = {plain(name): name for name in left if name not in names.values()}
    chosen = {module: names.get(module) or by_name.get(plain(module)) for module in modules}
    unnamed, has_order = (
        [module for module in modules if not chosen[module]],
        _has_model_order(keys),
    )
    _refuse_twins(unnamed, modules, has_order)
    if not has_order:
        unnamed.sort(key=_numbers_as_numbers)
    for module in [*filter(chosen.get, modules), *unnamed]:
        given, (key, size) = chosen[module], _marker(modules[module])
        count = size * (4 if "r_weight" in modules[module] else 1)
        fitting = (
            name
            for name in ([given] if given else left)
            if name in left
            and net.layer_dict[name].type in _KINDS.get(key, ())
            and (given or has_order or any(blob.count == count for blob in net.params[name]))
        )
        if (found := next(fitting, None)) is None:
            raise Error(
                f'module "{module}", with {", ".join(modules[module])}, fits no layer that is left'
            )
        yield left.pop(found), module
    if left:
        raise Error(f"the model has no weights for: {', '.join(left)}")


def scales_norm(net: Net, index: int) -> bool:
    """PyTorch's batch norm includes the Scale layer that follows Caffe's."""
    return [layer.type for layer in net.layers[max(index - 1, 0) : index + 1]] == [
        "BatchNorm",
        "Scale",
    ]
