"""The sequence and rotation layers' definitions in float64, and a check of a net against one."""

import math

import numpy as np

import caffe
from caffe import layers as L
from reference import conjugate, hamilton
from support import assert_close, inputs, net_from


def net_of(kind, arrays, tops=1, fixed=(), **settings):
    """From inputs x0, x1... to y0, y1... The plan is free to lay out all but the `fixed` ones."""
    spec = inputs(**{f"x{i}": np.shape(x) for i, x in enumerate(arrays)})
    bottoms = [
        x if i in fixed else L.ReLU(x, negative_slope=1) for i, x in enumerate(spec.tops.values())
    ]
    results = getattr(L, kind)(
        *bottoms, ntop=tops, name="layer", loss_weight=[0] * tops, **settings
    )
    for i, top in enumerate(results if tops > 1 else [results]):
        spec[f"y{i}"] = L.ReLU(top, negative_slope=1)
    return net_from(spec, caffe.TRAIN)


def randomise(net, rng):
    for blob in net.params.get("layer", []):
        blob.data[...] = rng.normal(size=blob.shape) / max(math.sqrt(blob.shape[-1]), 2)


def assert_follows(net, arrays, define, rng, tolerance=1e-4, fixed=(), weighted=None):
    """`define(arrays, blobs)` gives the tops. Its central differences judge the gradients.

    They are taken in float64 along a few random directions, each of which involves every value.
    """
    arrays = [np.asarray(x, np.float32).astype(float) for x in arrays]
    params = net.params.get("layer", [])
    blobs = [blob.data.astype(float) for blob in params]
    for i, x in enumerate(arrays):
        net.blobs[f"x{i}"].reshape(*x.shape)
    outputs = net.forward(**{f"x{i}": x for i, x in enumerate(arrays)})
    expected = define(arrays, blobs)[: len(outputs)]
    for i, y in enumerate(expected):
        assert_close(outputs[f"y{i}"], y, tolerance)

    weights = [rng.normal(size=np.shape(y)) for y in expected]
    net.clear_param_diffs()
    net.backward(**{f"y{i}": w for i, w in enumerate(weights)})

    def objective():
        return sum(np.vdot(w, y) for w, y in zip(weights[:weighted], define(arrays, blobs)))  # noqa: B905

    moved = [(x, net.blobs[f"x{i}"]) for i, x in enumerate(arrays) if i not in fixed]
    for values, blob in [*moved, *zip(blobs, params, strict=True)]:
        for direction in rng.normal(size=(2, *values.shape)):
            start, sides, step = values.copy(), [], 1e-7
            for sign in (1, -1):
                values[...] = start + sign * step * direction
                sides.append(objective())
            values[...] = start
            # An error of this relative size has a normal share in each direction: allow 4 sigma.
            allowed = 4 * tolerance * np.linalg.norm(blob.diff) + 1e-5
            assert abs(np.vdot(blob.diff, direction) - (sides[0] - sides[1]) / (2 * step)) < allowed


def components(x):
    """From interleaved on the last axis to a new first axis."""
    return np.moveaxis(x.reshape(*x.shape[:-1], -1, 4), -1, 0)


def interleaved(q):
    return np.moveaxis(q, 0, -1).reshape(*q.shape[1:-1], -1)


def left_matrix(weights):
    """The real matrix of multiplying by quaternion weights of (outputs, channels)."""
    columns = [hamilton(components(weights), unit[:, None, None]) for unit in np.eye(4)]
    return np.einsum("qpoi->opiq", np.array(columns)).reshape(4 * len(weights), -1)


def rotated(w, x, product):
    """With the components on the first axis."""
    if product == "ROTATION":
        return hamilton(hamilton(w, x), conjugate(w))
    vector, norm = np.concatenate([0 * x[:1], x[1:]]), (w * w).sum(0)
    return (rotated(w, vector, "ROTATION") + 1e-4 * vector) / (norm + 1e-4)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _step(kind, from_input, from_hidden, states):
    if kind == "LSTM":
        i, f, g, o = np.split(from_input + from_hidden, 4)
        cell = sigmoid(f) * states[1] + sigmoid(i) * np.tanh(g)
        return [sigmoid(o) * np.tanh(cell), cell]
    if kind == "GRU":
        (r, z, n), (hr, hz, hn) = np.split(from_input, 3), np.split(from_hidden, 3)
        keep = sigmoid(z + hz)
        return [(1 - keep) * np.tanh(n + sigmoid(r + hr) * hn) + keep * states[0]]
    return [(np.tanh if kind == "TANH" else lambda x: x.clip(0))(from_input + from_hidden)]


def recurrent(kind, x, blobs, initial=(), lengths=None):
    """Each sequence alone, cut to its length. Gives the output and the final states."""
    (items, steps, _), (directions, _, width) = x.shape, blobs[1].shape
    biases = [*blobs[2:], np.zeros(directions), np.zeros(directions)]
    y = np.zeros((items, steps, directions, width))
    final = np.zeros((1 + (kind == "LSTM"), directions, items, width))
    if len(initial):
        final[...] = initial
    for d in range(directions):
        w, u = left_matrix(blobs[0][d]), left_matrix(blobs[1][d])
        for n in range(items):
            states = final[:, d, n]
            for t in range(steps if lengths is None else int(lengths[n]))[:: 1 - 2 * d]:
                shares = w @ x[n, t] + biases[0][d], u @ states[0] + biases[1][d]
                states[...] = _step(kind, *shares, states)
                y[n, t, d] = states[0]
    return [y.reshape(items, steps, -1), *final]


def attention(x, memory, blobs, heads, projection, allowed):
    """`allowed` broadcasts to (items, heads, steps, keys). Gives the output and the weights."""
    count = 2 if memory is None else 3
    blobs, each = list(blobs), len(blobs) // count

    def project(rows):
        own = [blobs.pop(0) for _ in range(each)]
        if projection == "PHM":
            own[:2] = [sum(map(np.kron, own[1], own[0]))]
        return rows @ (left_matrix(own[0]) if projection == "QUATERNION" else own[0]).T + sum(
            own[1:]
        )

    parts = np.split(project(x), 3, 2) if memory is None else [project(x)]
    parts += [] if memory is None else np.split(project(memory), 2, 2)
    q, k, v = (part.reshape(*part.shape[:2], heads, -1) for part in parts)
    powers = np.exp(np.einsum("nthc,nshc->nhts", q, k) / math.sqrt(q.shape[3])) * allowed
    weights = powers / np.maximum(powers.sum(3, keepdims=True), 1e-300)
    return [project(np.einsum("nhts,nshc->nthc", weights, v).reshape(x.shape)), weights]
