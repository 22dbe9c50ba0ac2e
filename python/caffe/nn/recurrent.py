"""Quaternion LSTM and GRU, with the arguments and results of torch.nn's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from caffe.nn import checks
from caffe.nn.calling import call
from caffe.nn.recipe import TRANSPOSED_PARTS, Recipe
from caffe.nn.weights import QuaternionWeights
from caffe.support.errors import ArgumentError


class _Gates(QuaternionWeights):
    """A QuaternionLinear's weights, whose outputs go by direction, then by gate."""

    def __init__(self, inputs: int, width: int, gates: int, bias: bool, *rest: Any) -> None:
        super().__init__()
        sides = inputs // 4, width // 4
        self._create((sides[0], gates * sides[1]), sides, gates * width * bias, *rest)


class _Recurrent(nn.Module):  # type: ignore[misc]
    kind: str
    gates: int
    states: int
    has_hidden_bias: bool

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
        *,
        init_criterion: str = "glorot",
        weight_init: str = "quaternion",
    ) -> None:
        super().__init__()
        if proj_size:
            raise ArgumentError(f"{self.kind} has no proj_size")
        if not 0 <= dropout <= 1:
            raise ArgumentError(f"dropout is a probability, not {dropout}")
        self.input_size = checks.multiple("input_size", input_size, 4)
        self.hidden_size = checks.multiple("hidden_size", hidden_size, 4)
        (self.num_layers,) = checks.sizes("num_layers", num_layers, 1, 1)
        self.bias, self.batch_first, self.dropout = bool(bias), batch_first, dropout
        self.bidirectional = bool(bidirectional)
        gates = self._directions * self.gates
        start = checks.factory(device, dtype), init_criterion, weight_init, None
        for layer in range(num_layers):
            inputs = self._directions * hidden_size if layer else input_size
            self.add_module(f"ih_l{layer}", _Gates(inputs, hidden_size, gates, self.bias, *start))
            biased = self.bias and self.has_hidden_bias
            self.add_module(f"hh_l{layer}", _Gates(hidden_size, hidden_size, gates, biased, *start))

    @property
    def _directions(self) -> int:
        return 1 + self.bidirectional

    def reset_parameters(self) -> None:
        for gates in self.children():
            gates.reset_parameters()

    def flatten_parameters(self) -> None:
        """Programs for torch.nn.LSTM call this. These kernels take the weights where they lie."""

    def _layer(
        self, layer: int, x: Tensor, initial: list[Tensor], lengths: list[Tensor], time_first: bool
    ) -> Any:
        shapes = [[1, 1, self._directions * self.hidden_size if layer else self.input_size]]
        shapes += [[self._directions, 1, self.hidden_size]] * len(initial) + [[1]] * len(lengths)
        net = "".join([f'input: "x{i}" input_shape {{ dim: {s} }} ' for i, s in enumerate(shapes)])
        ends = [f'bottom: "x{i}"' for i in range(len(shapes))]
        ends += [f'top: "y{i}"' for i in range(1 + self.states)]
        net += (
            f'layer {{ name: "{self.kind}" type: "{self.kind}" {" ".join(ends)} '
            f"quaternion_recurrent_param {{ num_output: {self.hidden_size // 4} "
            f"bidirectional: {self.bidirectional} time_first: {time_first} "
            f"bias_term: {self.bias} }} }}"
        )
        ih, hh = [
            getattr(self, f"{side}_l{layer}")._weights(TRANSPOSED_PARTS)[1] for side in ("ih", "hh")
        ]
        biases = ih[4:] + hh[4:]
        recipe = Recipe(
            net,
            (4,) * (1 + len(initial)) + (1,) * len(lengths),
            (TRANSPOSED_PARTS,) * 2 + (4,) * len(biases),
            (4,) * (1 + self.states),
            axis=-1,
        )
        return call(recipe, [x, *initial, *lengths], ih[:4] + hh[:4] + biases)

    def _initial(self, hx: Any, items: tuple[int, ...]) -> list[Tensor]:
        given = [] if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)
        shape = self.num_layers * self._directions, *items, self.hidden_size
        if given and (len(given) != self.states or any(each.shape != shape for each in given)):
            raise ArgumentError(
                f"{self.kind} takes {'(h, c), each' if self.states > 1 else 'h'} of shape {shape}, "
                f"not {[tuple(each.shape) for each in given]}"
            )
        return given if items else [each.unsqueeze(1) for each in given]

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> Any:
        packed, lengths = isinstance(input, PackedSequence), []
        if packed:  # sorted by length, unlike the states
            x, steps = pad_packed_sequence(PackedSequence(input.data, input.batch_sizes))
            lengths = [steps.to(x.device, torch.float32)]
        elif input.dim() in (2, 3):
            x = input if input.dim() == 3 else input.unsqueeze(1)
        else:
            raise ArgumentError(
                f"{self.kind} takes an input with 3 axes, or 2 without a batch, not one of shape "
                f"{tuple(input.shape)}"
            )
        checks.require_channels(self, x, -1, self.input_size)
        batched = packed or input.dim() == 3
        time_first = packed or not (batched and self.batch_first)
        initial = self._initial(hx, (x.shape[int(time_first)],) if batched else ())
        if packed and input.sorted_indices is not None:
            initial = [each[:, input.sorted_indices] for each in initial]

        finals, count = [], self._directions
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training) if layer and self.dropout else x
            own = [each[layer * count : (layer + 1) * count] for each in initial]
            x, *final = self._layer(layer, x, own, lengths, time_first)
            finals.append(final)
        states = finals[0] if len(finals) == 1 else [*map(torch.cat, zip(*finals, strict=True))]

        if packed:
            x = input._replace(data=pack_padded_sequence(x, steps).data)
            if input.unsorted_indices is not None:
                states = [each[:, input.unsorted_indices] for each in states]
        elif not batched:
            x, states = x.squeeze(1), [each.squeeze(1) for each in states]
        return x, tuple(states) if self.states > 1 else states[0]

    def extra_repr(self) -> str:
        names = "num_layers", "bias", "batch_first", "dropout", "bidirectional"
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.input_size}, {self.hidden_size}, {settings}"


class QuaternionLSTM(_Recurrent):
    """A bidirectional output is whole quaternions too: each of its four blocks holds the forward
    direction's components, then the backward one's."""

    kind, gates, states, has_hidden_bias = "QuaternionLSTM", 4, 2, False


class QuaternionGRU(_Recurrent):
    """Its output is laid out like QuaternionLSTM's."""

    kind, gates, states, has_hidden_bias = "QuaternionGRU", 3, 1, True
