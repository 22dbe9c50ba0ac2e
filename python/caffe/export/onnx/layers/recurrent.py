"""Recurrent layers. ONNX's LSTM and RNN cannot start a sequence midway, so these use Scan."""

from collections.abc import Callable, Sequence

from caffe.export.deployed import Array, Layer
from caffe.export.onnx.nodes import Nodes, Tensor
from caffe.export.onnx.registry import exports

# From the gates, the flags and the states besides the hidden one, to all the next states.
Cell = Callable[..., Sequence[Tensor]]


def _lstm_cell(op: Nodes, gates: Tensor, continues: Tensor, cells: Tensor) -> list[Tensor]:
    *others, candidate = op.several(4, "Split", gates, axis=-1)
    admit, keep, show = (op("Sigmoid", gate) for gate in others)
    cells = continues * keep * cells + admit * op("Tanh", candidate)
    return [show * op("Tanh", cells), cells]


def _rnn_cell(op: Nodes, gates: Tensor, continues: Tensor) -> list[Tensor]:
    return [op("Tanh", gates)]


def _unroll(
    op: Nodes, layer: Layer, cell: Cell, states: int, blobs: list[Array], bottoms: Sequence[Tensor]
) -> list[Tensor]:
    """The hidden state at each step, and then the last states."""
    own, (x, continues, *rest) = layer.param.recurrent_param, bottoms
    weights, bias, *static_weights, recurrent_weights = blobs
    steps, items = x.shape[:2]
    rows = x if len(x.shape) == 3 else op.reshape(x, [steps, items, weights.shape[1]])
    gates = op("MatMul", rows, weights.T) + bias
    for matrix in static_weights:
        gates += op("MatMul", op.reshape(rest.pop(0), [-1, matrix.shape[1]]), matrix.T)
    initial = [op.reshape(state, [-1, own.num_output]) for state in rest]

    def step(hidden: Tensor, *others: Tensor) -> list[Tensor]:
        *cells, from_input, flags = others
        total = from_input + op("MatMul", hidden * flags, recurrent_weights.T)
        following = cell(op, total, flags, *cells)
        return [*following, following[0]]

    initial = initial or [op.full([items, own.num_output], 0.0) for _ in range(states)]
    *last, hidden = op.scan(step, initial, gates, op.unsqueeze(continues, 2))
    return [hidden, *(op.unsqueeze(state, 0) for state in last)]


@exports("LSTM")
def _lstm(op: Nodes, layer: Layer, *bottoms: Tensor) -> list[Tensor]:
    return _unroll(op, layer, _lstm_cell, 2, layer.blobs, bottoms)


@exports("RNN")
def _rnn(op: Nodes, layer: Layer, *bottoms: Tensor) -> list[Tensor]:
    *blobs, weights, bias = layer.blobs
    hidden, last = _unroll(op, layer, _rnn_cell, 1, blobs, bottoms)
    return [op("Tanh", op("MatMul", hidden, weights.T) + bias), last]


@exports("LSTMUnit")
def _lstm_unit(
    op: Nodes, layer: Layer, cells: Tensor, gates: Tensor, flags: Tensor
) -> list[Tensor]:
    return _lstm_cell(op, gates, op.unsqueeze(flags, 2), cells)[::-1]
