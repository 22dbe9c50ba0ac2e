"""What a net remembers between passes besides its weights: its places in the data and in its
random numbers, and its layers' own states."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from caffe._core import Error

if TYPE_CHECKING:
    from caffe.engine.net import Net

Cursor = tuple[int, int]  # a seed, and a count of passes


def _keys(net: "Net") -> Iterator[tuple[int, str]]:
    """Layers without weights may share a name, so later ones are numbered."""
    seen = Counter[str]()
    for index, name in enumerate(net._layer_names):
        yield index, f"{name}#{seen[name]}" if seen[name] else name
        seen[name] += 1


def _keeps_cursor_in_python(layer: Any) -> bool:
    return bool(layer.type == "HDF5Data")


def start(net: "Net") -> None:
    """Give the layers in Python the seeds that the net has drawn for them."""
    for index, cursor in net._core.cursors().items():
        if _keeps_cursor_in_python(layer := net.layers[index]):
            vars(layer)["cursor"] = cursor


def cursors(net: "Net") -> dict[str, Cursor]:
    in_core = net._core.cursors()
    return {
        key: vars(net.layers[i])["cursor"] if _keeps_cursor_in_python(net.layers[i]) else in_core[i]
        for i, key in _keys(net)
        if i in in_core
    }


def set_cursors(net: "Net", saved: Mapping[str, Cursor]) -> None:
    net._core.set_cursors({i: saved[key] for i, key in _keys(net) if key in saved})
    start(net)


def states(net: "Net") -> dict[str, bytes]:
    found = {
        key: net.layers[i].save_state() if i in net._passes.hosts else net._core.state(i)
        for i, key in _keys(net)
    }
    return {key: state for key, state in found.items() if state}


def set_states(net: "Net", saved: Mapping[str, bytes]) -> None:
    for index, key in _keys(net):
        if key in saved and index in net._passes.hosts:
            net.layers[index].restore_state(saved[key])
        elif key in saved:
            if len(saved[key]) != len(net._core.state(index)):
                raise Error(f'the saved state of layer "{key}" does not fit it')
            net._core.set_state(index, saved[key])
