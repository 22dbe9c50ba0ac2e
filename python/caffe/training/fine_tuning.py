"""Starts training from weights that may have been trained for other classes."""

from collections.abc import Sequence

from caffe._core import Error
from caffe.engine import prediction, trained, weights
from caffe.engine.graph import Graph
from caffe.engine.net import Net
from caffe.support.errors import some_of
from caffe.support.files import StrPath
from caffe.support.logs import log


def _heads(graph: Graph) -> set[str]:
    """The last layers with weights before each loss."""
    heads, reaching = set(), set[int]()
    for node in reversed(graph.nodes):
        if reaching.intersection(node.top) and any(node.learns):
            heads.add(node.name)
            reaching.difference_update(node.top)
        elif reaching.intersection(node.top) or prediction.is_loss(node.param):
            reaching.update(node.bottom)
    return heads


def fine_tune(net: Net, file: StrPath, classes: Sequence[str]) -> None:
    old, heads = getattr(trained.read(file), "class_name", ()), _heads(net.graph)
    renamed = None
    if old and classes and list(old) != list(classes):
        renamed = f"it was trained for the classes {some_of(old)}, and these are {some_of(classes)}"

    def takes(layer: str, misfit: Error | None) -> bool:
        if layer not in heads or heads == net.params.keys() or not (cause := renamed or misfit):
            return True
        log.warning('Starting a new head, "%s", instead of the one in %s: %s', layer, file, cause)
        return False

    net.advice.note_loaded(weights.load_weights(file, net.graph, takes))
