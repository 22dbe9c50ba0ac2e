"""The nets' positions in a SolverState. Workers have theirs in common, but for layers' states."""

from collections.abc import Mapping, Sequence

from caffe.engine import positions
from caffe.engine.net import Net
from caffe.proto import Message
from caffe.support.errors import some_of
from caffe.support.logs import log
from caffe.training.workers import Workers

# Entries of layer_state. The leader's states have their layers' own names.
_COUNT = "@workers"
_OF_WORKER = "{layer}@{rank}"


def add(
    state: Message, nets: Sequence[positions.Position], others: Sequence[Mapping[str, bytes]]
) -> None:
    """`others` are the states of the training nets of the workers after the first."""
    for index, (cursors, states) in enumerate(nets):
        for layer, (seed, passes) in cursors.items():
            state.cursor.add(net=index, layer=layer, seed=seed, passes=passes)
        for layer, content in states.items():
            state.layer_state.add(net=index, layer=layer, state=content)
    for rank, own in enumerate(others, 1):
        for layer, content in own.items():
            state.layer_state.add(layer=_OF_WORKER.format(layer=layer, rank=rank), state=content)
    if others:
        state.layer_state.add(layer=_COUNT, state=str(len(others) + 1).encode())


def _own_states(saved: dict[str, bytes], net: Net, workers: Workers) -> dict[str, bytes]:
    own = positions.own_to_each_worker(net.runner)
    if saved.get(_COUNT, b"1") != str(workers.count).encode():
        if changed := [layer for layer in own if layer in saved]:
            log.warning(
                "The snapshot is of another number of workers, so Python layers take the first "
                "one's state and recurrent layers start new sequences: %s",
                some_of(changed),
            )
        carried = positions.carried(net.runner)
        return {layer: state for layer, state in saved.items() if layer not in carried}
    for layer in own if workers.rank else ():
        saved.pop(layer, None)
        if content := saved.get(_OF_WORKER.format(layer=layer, rank=workers.rank)):
            saved[layer] = content
    return saved


def move_to(state: Message, nets: Sequence[Net], workers: Workers) -> None:
    """The training net comes first."""
    for index, net in enumerate(nets):
        cursors = {c.layer: (c.seed, c.passes) for c in state.cursor if c.net == index}
        states = {s.layer: s.state for s in state.layer_state if s.net == index}
        positions.move(
            net.runner, (cursors, states if index else _own_states(states, net, workers))
        )
