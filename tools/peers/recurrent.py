"""What caffe.nn's recurrent modules compute, by torch.nn's own with the expanded weights."""

from functools import cache
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from peers.layers import Tensor, hamilton_matrix


@cache
def _real(kind: str, inputs: int, hidden: int, *settings: Any) -> Any:
    return getattr(torch.nn, kind.removeprefix("Quaternion"))(inputs, hidden, *settings)


def _regrouped(values: Tensor, axis: int, outer: int, inner: int) -> Tensor:
    """Swaps the two slowest factors of an axis."""
    moved = values.movedim(axis, -1).unflatten(-1, (outer, inner, -1))
    return moved.transpose(-3, -2).flatten(-3).movedim(-1, axis)


def expanded(module: Any, x: Any, states: Any = None) -> Any:
    directions, weights = 1 + module.bidirectional, {}
    for name, own in module.named_children():
        parts = (getattr(own, f"{c}_weight").T for c in "rijk")
        matrix = _regrouped(hamilton_matrix(*parts), 0, 4, directions * module.gates)
        if name.startswith("ih") and name != "ih_l0":
            matrix = _regrouped(matrix, 1, 4, directions)
        bias = matrix.new_zeros(len(matrix)) if own.bias is None else own.bias
        for kind, values in (
            ("weight", matrix),
            ("bias", _regrouped(bias, 0, 4, directions * module.gates)),
        ):
            for suffix, share in zip(("", "_reverse"), values.chunk(directions), strict=False):
                weights[f"{kind}_{name}{suffix}"] = share
    settings = module.num_layers, True, module.batch_first, 0, module.bidirectional
    real = _real(module.kind, module.input_size, module.hidden_size, *settings)
    y, states = torch.func.functional_call(real, weights, (x, states))
    if isinstance(y, PackedSequence):
        return y._replace(data=_regrouped(y.data, -1, directions, 4)), states
    return _regrouped(y, -1, directions, 4), states


def step_by_step(lstm: Any, x: Tensor) -> Any:
    """One layer and direction as the libraries run it: each step calls an expanding layer."""

    def linear(own: Any, rows: Tensor) -> Tensor:
        matrix = hamilton_matrix(*(getattr(own, f"{c}_weight").T for c in "rijk"))
        return torch.nn.functional.linear(rows, matrix, own.bias)

    hidden = cell = x.new_zeros(x.shape[1], lstm.hidden_size)
    outputs = []
    for share in linear(lstm.ih_l0, x):
        i, f, g, o = _regrouped(share + linear(lstm.hh_l0, hidden), 1, 4, 4).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        outputs.append(hidden := o.sigmoid() * cell.tanh())
    return torch.stack(outputs), (hidden, cell)
