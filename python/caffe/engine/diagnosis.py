"""Finds the cause of a loss that is not finite."""

from collections.abc import Iterator

import numpy as np

from caffe.engine.graph import Graph
from caffe.engine.runner import Runner

BAD_DATA = "The data of"  # how the cause starts if the weights are not to blame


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
                return f"{BAD_DATA} {where} is not finite"
            if not all(np.isfinite(blob.data).all() for blob in learned):
                return f"The weights of {where} are not finite. Try a lower base_lr"
            return f"The first output that is not finite is that of {where}. Try a lower base_lr"
    return "Each layer's output is finite, but not their weighted sum. Try a lower base_lr"
