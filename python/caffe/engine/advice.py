"""Finds weights and settings that would make a net's results useless in silence."""

from collections.abc import Iterable, Sequence

from caffe._core import Error
from caffe.engine.graph import Graph, Node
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
    "ConvolutionDepthwise": "convolution_param",
    "Deconvolution": "convolution_param",
    "DepthwiseConvolution": "convolution_param",
    "InnerProduct": "inner_product_param",
    "Embed": "embed_param",
}
_KEEP_ZEROS = ("Dropout", "Flatten", "LRN", "Pooling", "Reshape", "Split")


def uses_batch_statistics(node: Node, graph: Graph) -> bool:
    phase = node.param.phase if node.param.HasField("phase") else graph.phase
    trains = bool(phase == caffe_pb2.TRAIN)
    if node.type == "BN":
        own = node.param.bn_param
        return bool(own.bn_mode == own.LEARN) if len(node.blobs) == 2 else trains and not own.frozen
    if node.type not in _NORMS:
        return False
    own = getattr(node.param, _NORMS[node.type])
    if own.HasField("use_global_stats") and not node.param.batch_norm_param.scale_bias:
        return not own.use_global_stats
    return trains


def _lacks_statistics(node: Node, graph: Graph) -> bool:
    stores = node.type in _NORMS or (node.type == "BN" and len(node.blobs) == 4)
    # It goes by the weight of the running sums, or by the variance where they have none.
    place = 1 if node.param.batch_norm_param.scale_bias else -1
    return stores and not uses_batch_statistics(node, graph) and not node.blobs[place].read().any()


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


def _keeps_zeros(node: Node, graph: Graph) -> bool:
    if node.type == "Scale":
        return not any(blob.read().any() for blob in node.blobs[1:])
    return node.type in _KEEP_ZEROS or (
        node.type == "BatchNorm" and uses_batch_statistics(node, graph)
    )


def _refuse_dead_layers(graph: Graph) -> None:
    """Zero weights can learn, unless their layer sees no data or a shut gate follows it."""
    # For each blob that does not depend on the data: the layer to blame, and whether it is zero.
    blank: dict[int, tuple[Node, bool]] = {}
    for node in graph.nodes:
        state = None
        if node.bottom and all(blob in blank for blob in node.bottom):
            cause, is_zero = blank[node.bottom[0]]
            is_shut = is_zero and node.type == "ReLU" and not node.param.relu_param.negative_slope
            if is_shut or _lacks_filler(node):
                raise Error(
                    f"{cause.place}: it has no weight_filler and no loaded weights. With all of "
                    f'them zero, nothing can be learned through "{node.name}". Add '
                    'weight_filler { type: "msra" }'
                )
            state = cause, is_zero and _keeps_zeros(node, graph)
        elif _lacks_filler(node) and node.learns[0]:
            state = node, not any(blob.read().any() for blob in node.blobs)
        for top in node.top:
            blank.pop(top, None)
        if state:
            blank.update(dict.fromkeys(node.top, state))


class Advice:
    """Stops a net whose results would be wrong, and warns of one whose results mean nothing.

    It looks before the first passes, since a net may be filled after it has been built.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.warns_of_weights = True
        self._may_train = self._has_checked_gradients = False
        self._unchecked: set[str] = set()  # of the unloaded layers
        self._unloaded: set[str] | None = None  # the layers that the files have left out

    def note_loaded(self, unfilled: Iterable[str]) -> None:
        self._unloaded = set(unfilled) if self._unloaded is None else self._unloaded & set(unfilled)
        self._unchecked = set(self._unloaded)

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
        if not self._may_train:
            remedy = "Load weights that have them, or remove use_global_stats"
            _refuse_missing_statistics(self._graph.nodes, self._graph, remedy)
            _refuse_dead_layers(self._graph)
            self._may_train = True

    def before_forward(self, first: int, last: int) -> None:
        if self._unchecked:
            self._refuse_holes([node for node in self._graph.nodes[first : last + 1] if node.blobs])
        if self.warns_of_weights:
            _warn_of_empty_layers(self._graph)
            self.warns_of_weights = False

    def _refuse_holes(self, nodes: list[Node]) -> None:
        graph, unloaded = self._graph, self._unloaded or ()
        left_out = [node for node in nodes if node.name in self._unchecked]
        _refuse_missing_statistics(left_out, graph, "The loaded weights lack this layer")
        # An empty head may be there only to be ignored, as when features are extracted.
        loaded = max((node.index for node in nodes if node.name not in unloaded), default=0)
        for node in left_out:
            if node.index < loaded and graph.phase == caffe_pb2.TEST and _lacks_filler(node):
                raise Error(f"{node.place}: the loaded weights lack it, so it gives only zeros")
        self._unchecked.difference_update(node.name for node in left_out)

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
