"""What a net remembers between passes besides its weights: its places in the data and in its
random numbers, and its layers' own states."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from caffe._core import Error
from caffe.engine.graph import Node
from caffe.engine.layer import Layer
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


def _in_memory(runner: Runner) -> dict[str, Any]:
    nodes = runner.graph.nodes
    return {key: nodes[i].layer for i, key in _keys(runner) if nodes[i].type == "MemoryData"}


def in_data(runner: Runner) -> Position:
    """The part of a position that follows from a count of passes."""
    return cursors(runner), {key: layer.save_state() for key, layer in _in_memory(runner).items()}


def _counts_in_a_pass(node: Node) -> int:
    if node.type != "DummyData":
        return int(node.type not in ("Python", "MemoryData"))
    drawn = [filler.type != "constant" for filler in node.param.dummy_data_param.data_filler]
    return sum(drawn) * (len(node.top) if len(drawn) == 1 else 1)


def skip(runner: Runner, passes: int) -> None:
    """Moves on in the data and the random numbers, as so many forward passes would."""
    if not passes:
        return
    counts = {key: passes * _counts_in_a_pass(runner.graph.nodes[i]) for i, key in _keys(runner)}
    set_cursors(runner, {k: (seed, n + counts[k]) for k, (seed, n) in cursors(runner).items()})
    for layer in _in_memory(runner).values():
        layer.skip(passes)


def take_part(runner: Runner, part: int, parts: int) -> None:
    """From now on, each batch is this part of one that is so many times as large."""
    runner.core.take_part(part, parts)
    for node in runner.graph.nodes:
        if node.type in ("HDF5Data", "MemoryData"):
            vars(node.layer).update(part=part, parts=parts)


def carried(runner: Runner) -> list[str]:
    """The built-in layers that carry values from one batch to the next."""
    return [key for i, key in _keys(runner) if runner.core.state(i)]


def own_to_each_worker(runner: Runner) -> list[str]:
    """The layers whose states may differ between workers."""
    nodes = runner.graph.nodes
    return carried(runner) + [
        key
        for i, key in _keys(runner)
        if nodes[i].type == "Python" and type(nodes[i].layer).save_state is not Layer.save_state
    ]
