"""Finds the causes of results that are silently useless, or not finite."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from caffe.proto import Message, caffe_pb2
from caffe.support.errors import some_of
from caffe.support.logs import log

if TYPE_CHECKING:
    from caffe.engine.net import Net

_NORMS = {
    "BatchNorm": "batch_norm_param",
    "QuaternionBatchNorm": "quaternion_batch_norm_param",
    "AxialAttention": "axial_attention_param",
}
_ZERO_BY_DEFAULT = {
    "Convolution": "convolution_param",
    "Deconvolution": "convolution_param",
    "InnerProduct": "inner_product_param",
    "Embed": "embed_param",
}


def _uses_stored_statistics(layer: Message, training: bool) -> bool:
    own = getattr(layer, _NORMS[layer.type])
    if own.HasField("use_global_stats"):
        return bool(own.use_global_stats)
    return bool(layer.phase == caffe_pb2.TEST) if layer.HasField("phase") else not training


def warn_of_empty_layers(net: "Net") -> None:
    unmeasured, unfilled = [], []
    for param, layer in zip(net._layer_params, net.layers, strict=True):
        if param.type in _NORMS:
            if _uses_stored_statistics(param, net._training) and not layer.blobs[-1].data.any():
                unmeasured.append(param.name)
        elif param.type in _ZERO_BY_DEFAULT:
            has_filler = getattr(param, _ZERO_BY_DEFAULT[param.type]).HasField("weight_filler")
            if not has_filler and not layer.blobs[0].data.any():
                unfilled.append(param.name)
    if unmeasured:
        log.warning(
            "These layers normalise by stored statistics, but have none, so their outputs mean "
            "nothing: %s",
            some_of(unmeasured),
        )
    if unfilled:
        log.warning(
            "These layers have no weight_filler and no loaded weights, so their weights are all "
            "zero: %s",
            some_of(unfilled),
        )


def warn_if_no_gradient(net: "Net") -> None:
    if not any(wiring.needs_backward for wiring in net._wiring):
        log.warning(
            "No layer runs backward, so the gradients stay zero. A net without a loss needs "
            "force_backward: true"
        )


def layers_with_bad_weights(net: "Net") -> Iterator[str]:
    for name, blobs in net.params.items():
        if any(np.isnan(blob.data).any() for blob in blobs):
            yield name


def first_not_finite(net: "Net", passes: int) -> str:
    """Run forward layer by layer, and say where values first stop being finite."""
    rates = net._core.lr_mults
    for _ in range(passes):
        for index, (layer, wiring) in enumerate(zip(net.layers, net._wiring, strict=True)):
            if index not in net._passes.hosts:
                net._core.forward(index, index)
            elif wiring.bottom:  # a source that is written in Python cannot give its batch again
                net._passes.hosts[index].forward()
            if all(np.isfinite(net._blobs[top].data).all() for top in wiring.top):
                continue
            where = f'{layer.type} layer "{net._layer_names[index]}"'
            learned = (
                blob for blob, i in zip(layer.blobs, wiring.learnables, strict=True) if rates[i]
            )
            if not wiring.bottom and not wiring.learnables:
                return f"The data of {where} is not finite"
            if not all(np.isfinite(blob.data).all() for blob in learned):
                return f"The weights of {where} are not finite. Try a lower base_lr"
            return f"The first output that is not finite is that of {where}. Try a lower base_lr"
    return "Each layer's output is finite, but not their weighted sum. Try a lower base_lr"
