"""The layers' definitions in float64, written for clarity."""

import itertools
import math

import numpy as np


def hamilton(p, q):
    """The product of quaternions whose components are on the first axis."""
    (a, b, c, d), (e, f, g, h) = p, q
    return np.stack(
        [
            a * e - b * f - c * g - d * h,
            a * f + b * e + c * h - d * g,
            a * g - b * h + c * e + d * f,
            a * h + b * g - c * f + d * e,
        ]
    )


def conjugate(q):
    return np.concatenate([q[:1], -q[1:]])


def split(array, components):
    """Move the components, interleaved on axis 1, to a new first axis."""
    shape = array.shape
    return np.moveaxis(array.astype(float).reshape(shape[0], -1, components, *shape[2:]), 2, 0)


def join(array):
    moved = np.moveaxis(array, 0, 2)
    return moved.reshape(moved.shape[0], -1, *moved.shape[3:])


def convolution(x, weights, bias, dy, stride, pad, dilation, group, quaternion):
    """Returns y and the gradients of x, the weights and the bias (equations 10 and 26 to 28)."""
    components, times = (4, hamilton) if quaternion else (1, np.multiply)
    x = split(np.pad(x, [(0, 0), (0, 0), *((p, p) for p in pad)]), components)
    w, dy = split(weights, components), split(dy, components)
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
    outputs, inputs, spatial = w.shape[1], w.shape[2], tuple(range(3, x.ndim))
    for o, tap in itertools.product(range(outputs), np.ndindex(w.shape[3:])):
        first = o // (outputs // group) * inputs
        pixels = [
            slice(t * d, t * d + (n - 1) * s + 1, s)
            for t, d, n, s in zip(tap, dilation, y.shape[3:], stride, strict=True)
        ]
        window = (..., slice(first, first + inputs), *pixels)
        weight = np.expand_dims(w[:, o, :, *tap], (1, *spatial))
        gradient = dy[:, :, o : o + 1]
        y[:, :, o] += times(weight, x[window]).sum(2)
        dx[window] += times(conjugate(weight), gradient)
        dw[:, o, :, *tap] = times(gradient, conjugate(x[window])).sum((1, *spatial))
    inner = [slice(p, n - p) for p, n in zip(pad, x.shape[3:], strict=True)]
    y = join(y) + np.expand_dims(bias, tuple(range(1, 1 + len(pad))))
    return y, join(dx[..., *inner]), join(dw), join(dy.sum((1, *spatial))[:, None])[0]


def pooled_size(size, kernel, stride, pad, any_pad):
    count = math.ceil((size + 2 * pad - kernel) / stride) + 1
    return count - (any_pad and (count - 1) * stride >= size + pad)


def pooling(x, dy, method, kernel, stride, pad):
    """Returns y and the gradient of x. `method` is AVE, MAX or NORM."""
    x = x.astype(float)
    y, dx = np.zeros(dy.shape), np.zeros_like(x)
    for at in np.ndindex(dy.shape[2:]):
        starts = [o * s - p for o, s, p in zip(at, stride, pad, strict=True)]
        window = (..., *(slice(max(s, 0), s + k) for s, k in zip(starts, kernel, strict=True)))
        values = x[window]
        if values.size == 0:
            continue
        if method == "AVE":
            bounds = zip(starts, kernel, x.shape[2:], pad, strict=True)
            shares = np.ones_like(values) / math.prod(
                min(s + k, n + p) - s for s, k, n, p in bounds
            )
        else:
            keys = np.repeat((split(values, 4) ** 2).sum(0), 4, 1) if method == "NORM" else values
            flat = keys.reshape(*x.shape[:2], -1)
            shares = (np.arange(flat.shape[2]) == flat.argmax(2)[..., None]).reshape(values.shape)
        y[..., *at] = (values * shares).sum((2, 3))
        dx[window] += dy[..., *at, None, None] * shares
    return y, dx


def softmax(x, axis=1):
    powers = np.exp(x.astype(float) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)
