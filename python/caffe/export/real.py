"""The quaternion and PHM layers that equal one of Caffe's with other weights."""

import numpy as np

from caffe.export.deployed import Array, Layer
from caffe.export.rewrites import rewrites
from caffe.proto import Message, caffe_pb2

_RENAMED = {"QIP": "InnerProduct", "SQReLU": "ReLU", "QuaternionDropout": "Dropout"}

_PRODUCTS, _ROTATION_EPS = caffe_pb2.DESCRIPTOR.enum_types_by_name["QuaternionProduct"], 1e-4

# HAMILTON[t] is the matrix of multiplying from the left by unit t: the rule of a PHM layer.
_I = np.array([[0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 0, -1], [0, 0, 1, 0]])
_J = np.array([[0, 0, -1, 0], [0, 0, 0, 1], [1, 0, 0, 0], [0, -1, 0, 0]])
HAMILTON = np.array([np.eye(4), _I, _J, _I @ _J], np.float32)


def kronecker(rule: Array, weights: Array) -> Array:
    """From (n, outputs, channels, pixels) to a real (outputs, channels, pixels)."""
    blocks = np.einsum("tpq,taci->apcqi", rule, weights, optimize=True)
    return np.reshape(blocks, (rule.shape[1] * weights.shape[1], -1, weights.shape[3]))


def _rotations(w: Array, unit: bool) -> Array:
    """The matrix of w x w*, on two first axes in place of the components' one."""
    left = np.einsum("tpq,t...->pq...", HAMILTON, w.astype(float))
    # x w* is the conjugate of w x*.
    signs = np.array([1, -1, -1, -1])
    matrices: Array = np.einsum("ps...,s,sq...,q->pq...", left, signs, left, signs)
    if unit:
        norms, matrices[0, 0] = matrices[0, 0] + _ROTATION_EPS, 0
        matrices[[1, 2, 3], [1, 2, 3]] += _ROTATION_EPS
        matrices /= norms
    return matrices


def expanded(weights: Array, channels: int, product: int = 0, transposed: bool = False) -> Array:
    """Quaternion weights as real ones of (outputs, channels, pixels)."""
    w = np.moveaxis(weights.reshape(len(weights), channels // 4, 4, -1), 2, 0)
    rule, kind = HAMILTON, _PRODUCTS.values_by_number[product].name
    if kind != "HAMILTON":
        rule = np.eye(16, dtype=np.float32).reshape(16, 4, 4)
        w = _rotations(w, kind == "UNIT_ROTATION").reshape(16, *w.shape[1:])
    return kronecker(rule.swapaxes(1, 2) if transposed else rule, w.astype(np.float32))


def mean_of(total: Array, weight: Array) -> Array:
    """Of a running sum, in double."""
    return total.astype(float) / weight[0] if weight[0] else np.zeros(total.shape)


def uses_batch_statistics(param: Message) -> bool:
    norms = (param.batch_norm_param, param.quaternion_batch_norm_param, param.axial_attention_param)
    return any(own.HasField("use_global_stats") and not own.use_global_stats for own in norms)


def symmetric(packed: Array) -> Array:
    full, upper = np.zeros((len(packed), 4, 4)), np.triu_indices(4)
    full[:, upper[0], upper[1]] = full[:, upper[1], upper[0]] = packed
    return full


def _whitening(layer: Layer) -> tuple[Array, Array]:
    """A 4 x 4 matrix for each quaternion channel, and a bias."""
    scale, shift, means, variances, weight = layer.blobs
    eps, variance = layer.param.quaternion_batch_norm_param.eps, mean_of(variances, weight)
    if scale.ndim == 1:
        matrices = (scale / np.sqrt((variance if weight[0] else 2) + eps))[:, None, None] * np.eye(
            4
        )
    else:
        covariance = symmetric(variance) if weight[0] else np.eye(4) / 2
        # Rounding can leave a singular covariance with a slightly negative eigenvalue.
        least = np.linalg.eigvalsh(covariance).min(-1)[..., None, None]
        eps = np.where(least < -eps / 2, eps - least, eps)
        matrices = symmetric(scale) @ np.linalg.inv(
            np.linalg.cholesky(covariance + eps * np.eye(4))
        )
    return matrices, shift - (matrices @ mean_of(means, weight).reshape(-1, 4, 1)).ravel()


def _embedding(layer: Layer) -> Array:
    own = layer.param.to_quaternion_param
    if layer.bottom_shapes[0][1] == 1:
        return np.eye(4, 1)
    matrix = np.eye(4, 3, -1)
    matrix[0] = np.multiply((0.299, 0.587, 0.114), own.real_part == own.LUMINANCE)
    return matrix[:, :: -1 if own.channel_order == own.BGR else 1]


def _pointwise(param: Message, axes: int, matrices: Array, *bias: Array) -> list[Array]:
    """A matrix for each group of channels."""
    groups, outputs, inputs = matrices.shape
    if axes == 2:
        param.type, own = "InnerProduct", param.inner_product_param
        weights = np.einsum("gpq,gh->gphq", matrices, np.eye(groups)).reshape(groups * outputs, -1)
    else:
        param.type, own = "Convolution", param.convolution_param
        own.kernel_size[:], own.group = [1], groups
        weights = matrices.reshape(-1, inputs, *[1] * (axes - 2))
    own.num_output, own.bias_term = groups * outputs, bool(bias)
    return [weights, *bias]


@rewrites(*_RENAMED)
def _rename(layer: Layer) -> None:
    layer.param.type = _RENAMED[layer.param.type]


@rewrites("QuaternionConvolution", "QuaternionDeconvolution")
def _convolution(layer: Layer) -> None:
    param, shape = layer.param, layer.blobs[0].shape
    param.type = param.type.removeprefix("Quaternion")
    own = param.convolution_param
    weights = expanded(layer.blobs[0], shape[1], own.product, param.type == "Deconvolution")
    layer.blobs[0] = weights.reshape(-1, *shape[1:])
    own.num_output *= 4
    own.ClearField("product")


@rewrites("QFC")
def _fully_connected(layer: Layer) -> None:
    own = layer.param.inner_product_param
    rows = layer.blobs[0].T if own.transpose else layer.blobs[0]
    layer.param.type, own.num_output = "InnerProduct", 4 * own.num_output
    layer.blobs[0] = expanded(rows, layer.input_channels, own.product).reshape(own.num_output, -1)
    own.ClearField("product")
    own.ClearField("transpose")


@rewrites("PHM")
def _phm(layer: Layer) -> None:
    own, blobs = layer.param.inner_product_param, layer.blobs
    n, outputs, _ = blobs[1].shape
    weights = blobs[1].reshape(n, outputs, layer.input_channels // n, -1)
    blobs[:2] = [kronecker(blobs[0], weights).reshape(n * outputs, -1)]
    layer.param.type, own.num_output, own.bias_term = "InnerProduct", n * outputs, len(blobs) > 1
    if layer.param.phm_param.HasField("axis"):
        own.axis = layer.param.phm_param.axis


@rewrites("PHMConvolution")
def _phm_convolution(layer: Layer) -> None:
    layer.param.type, (rule, weights) = "Convolution", layer.blobs[:2]
    matrix = kronecker(rule, weights.reshape(*weights.shape[:3], -1))
    layer.blobs[:2] = [matrix.reshape(*matrix.shape[:2], *weights.shape[3:])]


@rewrites("QuaternionBatchNorm")
def _batch_norm(layer: Layer) -> None:
    if not uses_batch_statistics(layer.param):
        layer.blobs = _pointwise(layer.param, len(layer.top_shapes[0]), *_whitening(layer))


@rewrites("ToQuaternion")
def _to_quaternion(layer: Layer) -> None:
    layer.blobs = _pointwise(layer.param, len(layer.top_shapes[0]), _embedding(layer)[None])


@rewrites("FromQuaternion")
def _from_quaternion(layer: Layer) -> None:
    own = layer.param.from_quaternion_param
    is_bgr = own.channel_order == caffe_pb2.ToQuaternionParameter.BGR
    matrix = np.eye(4)[[0] if own.grey else [3, 2, 1] if is_bgr else [1, 2, 3]]
    layer.blobs = _pointwise(layer.param, len(layer.top_shapes[0]), matrix[None])


@rewrites("QuaternionPooling")
def _average(layer: Layer) -> None:
    if layer.param.pooling_param.pool == layer.param.pooling_param.AVE:
        layer.param.type = "Pooling"
