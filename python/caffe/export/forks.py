"""The forks' layers that equal one of Caffe's.

Their batch norms all become a BatchNorm that has a scale and a shift after its three blobs.
"""

import numpy as np

from caffe.export.deployed import Layer
from caffe.export.rewrites import rewrites

_SEGNET_EPS, _LEAST_NVCAFFE_EPS = 1e-9, 1e-5


@rewrites("ConvolutionDepthwise", "DepthwiseConvolution")
def _depthwise(layer: Layer) -> None:
    own, (outputs, inputs, *_) = layer.param.convolution_param, layer.blobs[0].shape
    layer.param.type = "Convolution"
    own.num_output, own.group = outputs, layer.bottom_shapes[0][own.axis] // inputs


@rewrites("Dropout")
def _dropout(layer: Layer) -> None:
    param = layer.param
    if not param.dropout_param.scale_train:
        param.type, param.power_param.scale = "Power", 1 - param.dropout_param.dropout_ratio
        param.ClearField("dropout_param")


@rewrites("BatchNorm")
def _nvcaffe_batch_norm(layer: Layer) -> None:
    own = layer.param.batch_norm_param
    if own.scale_bias:
        own.eps, own.use_global_stats = max(own.eps, _LEAST_NVCAFFE_EPS), True
        layer.blobs[2] = np.ones(1, np.float32)


@rewrites("BN")
def _bn(layer: Layer) -> None:
    param, (scale, shift, *stored) = layer.param, (blob.ravel() for blob in layer.blobs)
    if param.bn_param.bn_mode == param.bn_param.INFERENCE:
        param.type, param.scale_param.bias_term = "Scale", True
        layer.blobs = [scale, shift]
        return
    param.type, own = "BatchNorm", param.batch_norm_param
    own.eps, own.use_global_stats = param.bn_param.eps if stored else _SEGNET_EPS, bool(stored)
    statistics = stored or [np.zeros_like(scale)] * 2
    layer.blobs = [*statistics, np.ones(1, np.float32), scale, shift]
