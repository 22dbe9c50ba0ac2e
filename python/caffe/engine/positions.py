"""What a net remembers between passes besides its weights: its places in the data and in its
random numbers, and its layers' own states."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from caffe._core import Error
from caffe.engine.runner import Runner

Cursor = tuple[int, int]  # a seed, and a count of passes
Position = tuple[dict[str, Cursor], dict[str, bytes]]


def _keys(runner: Runner) -> Iterator[tuple[int, str]]:
    """Layers without weights may share a name, so later ones are numbered."""
    seen = Counter[str]()
    for index, name in enumerate(node.name for node in runner.graph.nodes):
        yield index, f"{name}#{seen[name]}" if seen[name] else name
        seen[name] += 1


def _keeps_cursor_in_python(layer: Any) -> bool:
    return bool(layer.type == "HDF5Data")


def start(runner: Runner) -> None:
    """Give the layers in Python the seeds that the net has drawn for them."""
    for index, cursor in runner.core.cursors().items():
        if _keeps_cursor_in_python(layer := runner.graph.nodes[index].layer):
            vars(layer)["cursor"] = cursor


def cursors(runner: Runner) -> dict[str, Cursor]:
    in_core = runner.core.cursors()
    return {
        key: vars(runner.graph.nodes[i].layer)["cursor"]
        if _keeps_cursor_in_python(runner.graph.nodes[i].layer)
        else in_core[i]
        for i, key in _keys(runner)
        if i in in_core
    }


def set_cursors(runner: Runner, saved: Mapping[str, Cursor]) -> None:
    runner.core.set_cursors({i: saved[key] for i, key in _keys(runner) if key in saved})
    start(runner)


def states(runner: Runner) -> dict[str, bytes]:
    found = {
        key: runner.graph.nodes[i].layer.save_state()
        if i in runner.python_steps
        else runner.core.state(i)
        for i, key in _keys(runner)
    }
    return {key: state for key, state in found.items() if state}


def set_states(runner: Runner, saved: Mapping[str, bytes]) -> None:
    for index, key in _keys(runner):
        if key in saved and index in runner.python_steps:
            runner.graph.nodes[index].layer.restore_state(saved[key])
        elif key in saved:
            if len(saved[key]) != len(runner.core.state(index)):
                raise Error(f'the saved state of layer "{key}" does not fit it')
            runner.core.set_state(index, saved[key])


def of(runner: Runner) -> Position:
    return cursors(runner), states(runner)


def move(runner: Runner, position: Position) -> None:
    set_cursors(runner, position[0])
    set_states(runner, position[1])
