"""Finds the causes of results that are silently useless, or not finite."""

from collections.abc import Iterator

import numpy as np

from caffe.engine.graph import Graph
from caffe.engine.runner import Runner
from caffe.proto import Message, caffe_pb2
from caffe.support.errors import some_of
from caffe.support.logs import log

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


class Advice:
    """Warns once, before the first pass each way."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.has_checked_weights = self._has_checked_gradients = False

    def before_forward(self) -> None:
        if not self.has_checked_weights:
            _warn_of_empty_layers(self._graph)
            self.has_checked_weights = True

    def before_backward(self) -> None:
        if not self._has_checked_gradients:
            _warn_if_no_gradient(self._graph)
            self._has_checked_gradients = True


def _warn_of_empty_layers(graph: Graph) -> None:
    unmeasured, unfilled = [], []
    for param, layer in ((node.param, node.layer) for node in graph.nodes):
        if param.type in _NORMS:
            if (
                _uses_stored_statistics(param, graph.phase == caffe_pb2.TRAIN)
                and not layer.blobs[-1].data.any()
            ):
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


def _warn_if_no_gradient(graph: Graph) -> None:
    if not any(node.needs_backward for node in graph.nodes):
        log.warning(
            "No layer runs backward, so the gradients stay zero. A net without a loss needs "
            "force_backward: true"
        )


def layers_with_bad_weights(graph: Graph) -> Iterator[str]:
    return (n.name for n in graph.nodes if any(np.isnan(blob.data).any() for blob in n.blobs))


def first_not_finite(runner: Runner, passes: int) -> str:
    """Run forward layer by layer, and say where values first stop being finite."""
    graph, core = runner.graph, runner.core
    # What a recurrent layer carries over comes from after the failure.
    for index in set(range(len(graph.nodes))).difference(runner.python_steps):
        carried = np.frombuffer(core.state(index), np.float32)
        core.set_state(index, np.where(np.isfinite(carried), carried, 0).tobytes())
    for _ in range(passes):
        for node in graph.nodes:
            if node.index not in runner.python_steps:
                core.forward(node.index, node.index, ())
            elif node.bottom:  # a source that is written in Python cannot give its batch again
                runner.python_steps[node.index].forward()
            if all(np.isfinite(graph.blobs[top].data).all() for top in node.top):
                continue
            where = f'{node.type} layer "{node.name}"'
            learned = (blob for blob, learns in zip(node.blobs, node.learns, strict=True) if learns)
            if not node.bottom and not node.blobs:
                return f"The data of {where} is not finite"
            if not all(np.isfinite(blob.data).all() for blob in learned):
                return f"The weights of {where} are not finite. Try a lower base_lr"
            return f"The first output that is not finite is that of {where}. Try a lower base_lr"
    return "Each layer's output is finite, but not their weighted sum. Try a lower base_lr"
