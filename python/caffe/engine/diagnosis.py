"""Finds the causes of results that are silently useless, or not finite."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from caffe._core import Error
from caffe.engine.graph import Graph, Node
from caffe.engine.runner import Runner
from caffe.proto import caffe_pb2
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


def uses_batch_statistics(node: Node, graph: Graph) -> bool:
    if node.type not in _NORMS:
        return False
    own = getattr(node.param, _NORMS[node.type])
    if own.HasField("use_global_stats"):
        return not own.use_global_stats
    return bool(
        (node.param.phase if node.param.HasField("phase") else graph.phase) == caffe_pb2.TRAIN
    )


def _lacks_statistics(node: Node, graph: Graph) -> bool:
    return (
        node.type in _NORMS
        and not uses_batch_statistics(node, graph)
        and not node.blobs[-1].read().any()
    )


def _lacks_filler(node: Node) -> bool:
    return (
        node.type in _ZERO_BY_DEFAULT
        and not getattr(node.param, _ZERO_BY_DEFAULT[node.type]).HasField("weight_filler")
        and not node.blobs[0].read().any()
    )


def _refuse_missing_statistics(nodes: Iterable[Node], graph: Graph, remedy: str) -> None:
    for node in nodes:
        if _lacks_statistics(node, graph):
            raise Error(f"{node.place}: it normalises by stored statistics, but has none. {remedy}")


def _refuse_dead_layers(graph: Graph) -> None:
    """Zero weights can learn, unless their layer sees only zeros or a shut gate follows it."""
    blank: dict[int, Node] = {}  # blobs that do not depend on the data, and the layer to blame
    for node in graph.nodes:
        is_blank = bool(node.bottom) and all(blob in blank for blob in node.bottom)
        cause = blank[node.bottom[0]] if is_blank else node if _lacks_filler(node) else None
        is_shut = node.type == "ReLU" and not node.param.relu_param.negative_slope
        if is_blank and cause and any(cause.learns):
            follows = cause.top == node.bottom and cause.index + 1 == node.index
            if _lacks_filler(node) or (
                is_shut and follows and not any(blob.read().any() for blob in cause.blobs)
            ):
                raise Error(
                    f"{cause.place}: it has no weight_filler and no loaded weights. With all of "
                    f'them zero, nothing can be learned through "{node.name}". Add '
                    'weight_filler { type: "msra" }'
                )
        for top in node.top:
            blank.pop(top, None)
        if cause:
            blank.update(dict.fromkeys(node.top, cause))


class Advice:
    """Stops a net whose results would be wrong, and warns of one whose results mean nothing.

    It looks before the first passes, since a net may be filled after it has been built.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.has_checked_weights = self._has_checked_gradients = False
        self._unloaded: set[str] | None = None  # the layers that the files have left out

    def note_loaded(self, unfilled: Iterable[str]) -> None:
        self._unloaded = set(unfilled) if self._unloaded is None else self._unloaded & set(unfilled)

    def require_complete(
        self, files: Sequence[object], blobs: Iterable[int] | None = None, is_trained: bool = True
    ) -> None:
        """The files must have filled every layer that these blobs, or else any, depend on."""
        needed = set(range(len(self._graph.blobs)) if blobs is None else blobs)
        nodes: list[Node] = []
        for node in reversed(self._graph.nodes):
            if needed.intersection(node.top):
                needed.update(node.bottom)
                nodes.insert(0, node)
        unloaded = [
            node.name
            for node in nodes
            if node.blobs
            and (self._unloaded is None or node.name in self._unloaded)
            and not _is_fixed(node)
        ]
        if unloaded:
            raise Error(
                f"{', '.join(map(str, files))} is cut short, or for another net: there are no "
                f"weights for: {some_of(unloaded)}"
            )
        if is_trained:
            _refuse_missing_statistics(nodes, self._graph, "The weights have not been trained")

    def before_training(self) -> None:
        if not self.has_checked_weights:
            remedy = "Load weights that have them, or remove use_global_stats"
            _refuse_missing_statistics(self._graph.nodes, self._graph, remedy)
            _refuse_dead_layers(self._graph)
            self.has_checked_weights = True

    def before_forward(self, first: int, last: int) -> None:
        if self.has_checked_weights:
            return
        graph = self._graph
        if self._unloaded:
            nodes = [node for node in graph.nodes[first : last + 1] if node.blobs]
            left_out = [node for node in nodes if node.name in self._unloaded]
            _refuse_missing_statistics(left_out, graph, "The loaded weights lack this layer")
            # An empty head may be there only to be ignored, as when features are extracted.
            loaded = max((n.index for n in nodes if n.name not in self._unloaded), default=0)
            for node in left_out:
                if node.index < loaded and graph.phase == caffe_pb2.TEST and _lacks_filler(node):
                    raise Error(f"{node.place}: the loaded weights lack it, so it gives only zeros")
        _warn_of_empty_layers(graph)
        self.has_checked_weights = True

    def before_backward(self) -> None:
        if not self._has_checked_gradients:
            _warn_if_no_gradient(self._graph)
            self._has_checked_gradients = True


def _is_fixed(node: Node) -> bool:
    """Whether the prototxt alone gives a layer its values, as for bilinear upsampling."""
    own = node.param.convolution_param
    is_given = own.HasField("weight_filler") and own.weight_filler.type in ("bilinear", "constant")
    return bool(node.param.blobs) or (not any(node.learns) and is_given)


def _warn_of_empty_layers(graph: Graph) -> None:
    if unmeasured := [node.name for node in graph.nodes if _lacks_statistics(node, graph)]:
        log.warning(
            "These layers normalise by stored statistics, but have none, so their outputs mean "
            "nothing: %s",
            some_of(unmeasured),
        )
    if unfilled := [node.name for node in graph.nodes if _lacks_filler(node)]:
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
    return (n.name for n in graph.nodes if any(np.isnan(blob.read()).any() for blob in n.blobs))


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
