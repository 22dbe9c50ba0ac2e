"""Quaternion recurrent layers and attention, for (items, steps, channels).

Each has two forms. The plain one is that of the quaternion libraries: linear layers that expand
their weights at every call, in a loop over the steps. The fused one is the best that PyTorch
offers: it expands the weights once, and hands them to the function behind torch.nn's layer.
"""

import torch
import torch.nn.functional as F
from torch import nn

from peers.layers import PHM, QuaternionLinear, Tensor, hamilton_matrix

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


class _Direction(nn.Module):  # type: ignore[misc]
    def __init__(self, cell: str, channels: int) -> None:
        super().__init__()
        self.cell = cell
        self.of_input, self.of_hidden = (
            nn.ModuleList(QuaternionLinear(channels, channels, bias) for _ in range(_GATES[cell]))
            for bias in (True, cell == "GRU")
        )

    def expanded(self) -> list[Tensor]:
        sides = self.of_input, self.of_hidden
        weights = [torch.cat([hamilton_matrix(*gate.weight) for gate in side]) for side in sides]
        bias = torch.cat([gate.bias for gate in self.of_input])
        if self.cell == "GRU":
            return [*weights, bias, torch.cat([gate.bias for gate in self.of_hidden])]
        return [*weights, bias, torch.zeros_like(bias)]

    def forward(self, x: Tensor) -> Tensor:
        hidden = cell = torch.zeros_like(x[:, 0])
        outputs = []
        for given in zip(*(gate(x).unbind(1) for gate in self.of_input), strict=True):
            own = [gate(hidden) for gate in self.of_hidden]
            if self.cell == "LSTM":
                admit, keep, candidate, show = map(torch.add, given, own)
                cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
                hidden = show.sigmoid() * cell.tanh()
            elif self.cell == "GRU":
                candidate = (given[2] + (given[0] + own[0]).sigmoid() * own[2]).tanh()
                hidden = torch.lerp(candidate, hidden, (given[1] + own[1]).sigmoid())
            else:
                hidden = (given[0] + own[0]).tanh()
            outputs.append(hidden)
        return torch.stack(outputs, 1)


class Recurrent(nn.Module):  # type: ignore[misc]
    def __init__(self, cell: str, both: bool, channels: int, fused: bool) -> None:
        super().__init__()
        self.cell, self.both, self.fused = cell, both, fused
        self.directions = nn.ModuleList(_Direction(cell, channels) for _ in range(1 + both))

    def forward(self, x: Tensor) -> Tensor:
        if not self.fused:
            y = self.directions[0](x)
            return torch.cat([y, self.directions[1](x.flip(1)).flip(1)], 2) if self.both else y
        weights = [values for direction in self.directions for values in direction.expanded()]
        state = x.new_zeros(len(self.directions), len(x), x.shape[2])
        function = {"RNN": torch.rnn_tanh, "GRU": torch.gru, "LSTM": torch.lstm}[self.cell]
        states = (state, state) if self.cell == "LSTM" else state
        return function(x, states, weights, True, 1, 0.0, True, self.both, True)[0]


class Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, is_phm: bool, heads: int, channels: int, fused: bool) -> None:
        super().__init__()
        self.heads, self.fused = heads, fused
        self.before, self.after = (
            PHM(4, channels, outputs) if is_phm else QuaternionLinear(channels, outputs)
            for outputs in (3 * channels, channels)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.before(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q @ k.transpose(2, 3) * q.shape[3] ** -0.5).softmax(3) @ v
        return self.after(mixed.transpose(1, 2).flatten(2))
