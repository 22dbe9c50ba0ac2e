"""The layers that take sequences with lengths. Their quaternion weights are expanded."""

import functools
import math
import operator

import numpy as np
from onnx import TensorProto

from caffe.export.deployed import Array, Layer, is_time_first
from caffe.export.onnx.nodes import Nodes, Size, Tensor
from caffe.export.onnx.registry import exports
from caffe.export.real import expanded, kronecker

# Where each of ONNX's gates is in PyTorch's order.
_GATES = {"RNN": [0], "LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}


def _swapped(op: Nodes, x: Tensor, swaps: bool = True) -> Tensor:
    return op("Transpose", x, perm=[1, 0, 2]) if swaps else x


def _holds_lengths(shape: tuple[int, ...]) -> bool:
    return len(shape) < 3 and math.prod(shape[1:]) == 1


def _within(op: Nodes, lengths: Tensor, steps: Size) -> Tensor:
    """(items, steps), true at the steps that a sequence has."""
    return op.count_to(steps) < op("Reshape", lengths, [-1, 1])


@exports("QuaternionGRU", "QuaternionLSTM", "QuaternionRNN")
def _recurrent(op: Nodes, layer: Layer, x: Tensor, *rest: Tensor) -> list[Tensor]:
    own, kind = layer.param.quaternion_recurrent_param, layer.param.type.removeprefix("Quaternion")
    directions, _, width = layer.blobs[1].shape
    order, states = _GATES[kind], list(rest)
    lengths = states.pop() if rest and _holds_lengths(layer.bottom_shapes[-1]) else None

    def reordered(values: Array) -> Array:
        gates = values.reshape(directions, len(order), width, -1)
        return gates[:, order].reshape(directions, len(order) * width, -1)

    weights = [reordered(expanded(np.vstack(list(w)), w.shape[2])) for w in layer.blobs[:2]]
    biases = [reordered(bias)[..., 0] for bias in layer.blobs[2:]]
    biases += [np.zeros(weights[0].shape[:2])] * (2 - len(biases))
    states = [
        state if len(state.shape) == 3 else _swapped(op, op("Reshape", state, [0, -1, width]))
        for state in states
    ]
    # Runtimes disagree on an empty sequence, so it gets one step, which is then undone.
    steps = op.omitted
    if lengths is not None:
        steps = op("Cast", op("Max", op("Reshape", lengths, [-1]), 1.0), to=TensorProto.INT32)
    settings: dict[str, dict[str, object]] = {
        "RNN": {"activations": ["Relu" if own.activation == own.RELU else "Tanh"] * directions},
        "GRU": {"linear_before_reset": 1},
    }
    y, *final = op.several(
        2 + (kind == "LSTM"),
        kind,
        _swapped(op, x, not own.time_first),
        *weights,
        np.hstack(biases),
        steps,
        *states,
        hidden_size=width,
        direction="bidirectional" if own.bidirectional else "forward",
        **settings.get(kind, {}),
    )
    y = op("Reshape", op("Transpose", y, perm=[2, 0, 1, 3]), [0, 0, directions * width])
    if lengths is not None:
        y = op("Where", op.unsqueeze(_within(op, lengths, x.shape[not own.time_first]), 2), y, 0.0)
        has_steps = op("Reshape", lengths, [-1, 1]) > 0.0
        final = [
            op("Where", has_steps, h, states[i] if states else 0.0) for i, h in enumerate(final)
        ]
    if own.output == own.LAST_STEP:
        return [op("Reshape", _swapped(op, final[0]), [0, directions * width]), *final]
    return [_swapped(op, y, own.time_first), *final]


@exports("SequenceMean")
def _mean(op: Nodes, layer: Layer, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    axis = int(not is_time_first(layer))
    if lengths is None:
        return op("ReduceMean", x, axes=[axis], keepdims=0)
    within = op.unsqueeze(_within(op, lengths, x.shape[axis]), 2)
    totals = op("ReduceSum", op("Where", within, _swapped(op, x, not axis), 0.0), [1], keepdims=0)
    return totals / op("Max", op("Reshape", lengths, [-1, 1]), 1.0)


def _project(op: Nodes, layer: Layer, blobs: list[Array], x: Tensor) -> Tensor:
    """Takes its own from the front of `blobs`."""
    own, matrix = layer.param.multi_head_attention_param, blobs.pop(0)
    if own.projection == own.PHM:
        matrix = kronecker(matrix, blobs.pop(0)[..., None])[..., 0]
    elif own.projection == own.QUATERNION:
        matrix = expanded(matrix, matrix.shape[1])[..., 0]
    y = op("MatMul", x, matrix.T)
    return y + blobs.pop(0) if own.bias_term else y


@exports("MultiHeadAttention")
def _attention(op: Nodes, layer: Layer, *bottoms: Tensor) -> list[Tensor]:
    own, blobs = layer.param.multi_head_attention_param, list(layer.blobs)
    sources = [x for x in bottoms if len(x.shape) == 3]
    *first, last = (_project(op, layer, blobs, x) for x in sources)
    channels, step_axis = layer.top_shapes[0][2], int(not own.time_first)
    order = [1 - step_axis, 2, step_axis, 3]
    queries, keys, values = (
        op("Transpose", op("Reshape", x, [0, 0, own.heads, channels // own.heads]), perm=order)
        for x in (*first, *op.several(3 - len(first), "Split", last, axis=2))
    )
    scores = op("MatMul", queries, op("Transpose", keys, perm=[0, 1, 3, 2]))
    scores *= math.sqrt(own.heads / channels)

    steps, key_steps = sources[0].shape[step_axis], sources[-1].shape[step_axis]
    example_keys = layer.bottom_shapes[len(sources) - 1][step_axis]
    rules = [op.count_to(key_steps) <= op.unsqueeze(op.count_to(steps), 1)] if own.causal else []
    for x, shape in list(zip(bottoms, layer.bottom_shapes, strict=True))[len(sources) :]:
        is_mask = not _holds_lengths(shape) or shape[1:] == (example_keys,)
        rule = op("Abs", x) > 0.0 if is_mask else _within(op, x, key_steps)
        rules.append(rule if len(shape) == 4 else op.unsqueeze(rule, 1, 2))
    if rules:
        visible = functools.reduce(operator.and_, rules)
        weights = op("Softmax", op("Where", visible, scores, -1e30), axis=3) * op.floats(visible)
    else:
        weights = op("Softmax", scores, axis=3)
    mixed = op("Transpose", op("MatMul", weights, values), perm=np.argsort(order).tolist())
    return [_project(op, layer, blobs, op("Reshape", mixed, [0, 0, channels])), weights]
