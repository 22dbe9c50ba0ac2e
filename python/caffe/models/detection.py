"""Reads a detector's boxes: the rows of an SSD's last layer, or the regions of a Faster R-CNN.

A box is a class, its probability, and its left, top, right and bottom as shares of the input.
"""

from collections.abc import Sequence

import numpy as np

from caffe.data.arrays import Array
from caffe.engine.graph import Node
from caffe.engine.net import Net
from caffe.engine.scoring import producer
from caffe.models.passes import Passes, Rows
from caffe.models.preprocessing import Preprocessing

# Those of py-faster-rcnn's tests.
_SIDES, _LEAST_PROBABILITY, _MOST_OVERLAP = (600, 1000), 0.05, 0.3


class _SingleShot(Passes):
    finds_boxes = True

    def results(self, count: int) -> Rows:
        rows = self.net.blobs[self._outputs[0]].read().reshape(-1, 7)
        return {"boxes": [rows[(rows[:, 0] == i) & (rows[:, 1] >= 0), 1:] for i in range(count)]}


def _moved(regions: Array, deltas: Array) -> Array:
    sizes = regions[:, 2:] - regions[:, :2] + 1
    centres = regions[:, :2] + sizes * (0.5 + deltas[:, :2])
    halves = sizes * np.exp(deltas[:, 2:].clip(None, 20)) / 2
    return np.hstack([centres - halves, centres + halves])


class _TwoStage(Passes):
    finds_boxes, limits = True, _SIDES

    def __init__(self, net: Net, proposal: Node, chances: str, deltas: str) -> None:
        self._regions, self._about = proposal.param.top[0], net.inputs[1]
        super().__init__(net, [chances, deltas, self._regions], exact=True)
        self.inputs, self.size = net.inputs[:1], 1

    def run(self, inputs: Sequence[Preprocessing], batch: Sequence[Array]) -> None:
        self.net.blobs[self._about].data.flat[:3] = (*batch[0].shape[2:], 1)
        super().run(inputs, batch)

    def results(self, count: int) -> Rows:
        import cv2

        blobs = (self.net.blobs[name].read() for name in self._outputs)
        chances, deltas, regions = (x.reshape(len(x), x[:1].size) for x in blobs)
        size = np.tile(self.net.blobs[self.inputs[0]].shape[:1:-1], 2)
        found = [np.empty((0, 6))]
        for label in range(1, chances.shape[1]):
            # R-FCN has one box for all classes.
            own = deltas[:, 4 * min(label, deltas.shape[1] // 4 - 1) :][:, :4]
            boxes = _moved(regions[:, 1:], own).clip(0, size - 1)
            sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2] + 1])
            scores = chances[:, label].tolist()
            kept = list(cv2.dnn.NMSBoxes(sized.tolist(), scores, _LEAST_PROBABILITY, _MOST_OVERLAP))
            found.append(np.c_[[label] * len(kept), chances[kept, label], boxes[kept] / size])
        return {"boxes": [np.concatenate(found, dtype=np.float32)]}


def _gives_chances(net: Net, name: str) -> bool:
    node = producer(net.graph, name)
    if node.type in ("Flatten", "Reshape"):
        return _gives_chances(net, net.graph.blob_names[node.bottom[0]])
    return node.type == "Softmax"


def passes_for(net: Net, outputs: Sequence[str], exact: bool) -> Passes:
    for name in (x for x in outputs if producer(net.graph, x).type == "DetectionOutput"):
        return _SingleShot(net, [name], exact)
    proposals = [node for node in net.graph.nodes if node.type == "Proposal"]
    chances = [name for name in outputs if _gives_chances(net, name)]
    if len(proposals) == len(chances) == 1 and len(outputs) == len(net.inputs) == 2:
        return _TwoStage(net, proposals[0], *chances, *set(outputs).difference(chances))
    return Passes(net, outputs, exact)
