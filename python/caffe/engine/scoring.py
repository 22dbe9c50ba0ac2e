"""The means of a net's outputs over many batches, in which each item that counts counts alike."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from caffe._core import Error
from caffe.engine import positions
from caffe.engine.graph import Graph, Node
from caffe.engine.prediction import is_lower_better
from caffe.engine.runner import Arrays, Runner
from caffe.proto import caffe_pb2

# Python gets control back this often, to answer signals and draw progress.
SLICE_SECONDS = 0.1

_FLOAT32_PASSES = 1024  # how many the device adds up before float64 takes over

Weight = float | NDArray[np.float64]


def _ignored_label(node: Node) -> int | None:
    param = node.param
    own = {"Accuracy": param.accuracy_param, "IoU": param.iou_param}.get(
        node.type, param.loss_param
    )
    return int(own.ignore_label) if own.HasField("ignore_label") else None


def _is_mean_over_labels(node: Node, top: int) -> bool:
    """Whether a top is divided by a count of labels that varies from batch to batch."""
    if node.type == "IoU":
        return True
    if node.type == "Accuracy":
        return top == 1 or _ignored_label(node) is not None
    loss = node.param.loss_param
    if loss.HasField("normalization"):
        is_mean = loss.normalization == caffe_pb2.LossParameter.VALID
    else:
        is_mean = loss.normalize if loss.HasField("normalize") else "Sigmoid" not in node.type
    return is_mean and top == 0 and len(node.bottom) > 1 and _ignored_label(node) is not None


def _labelled_outputs(graph: Graph) -> dict[int, tuple[Node, int]]:
    found = {}
    for node in graph.nodes:
        for top, blob in enumerate(node.top):
            if _is_mean_over_labels(node, top):
                found[blob] = node, top
            elif node.is_inserted and node.bottom[0] in found:
                found[blob] = found[node.bottom[0]]
    return {blob: found[blob] for blob in graph.outputs if blob in found}


def _steady_outputs(graph: Graph) -> list[int]:
    """Those with a mean: not a list of detections, nor a row for each of them."""
    varying: set[int] = set()
    for node in graph.nodes:
        if node.sizes_vary or varying.intersection(node.bottom):
            varying.update(top for top in node.top if graph.blobs[top].shape)
    return [blob for blob in graph.outputs if blob not in varying]


def _count_labels(graph: Graph, node: Node, top: int) -> Weight:
    labels = graph.blobs[node.bottom[1]].read().ravel()
    counted = labels[labels != _ignored_label(node)]
    if top == 0:
        return len(counted)
    return np.bincount(counted.astype(int), minlength=graph.blobs[node.top[1]].count).astype(float)


def _count_overlaps(graph: Graph, node: Node) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each class's intersection and union. A whole set's ratio is not the mean of its batches'."""
    own, (scores, labels) = node.param.iou_param, (graph.blobs[b].read() for b in node.bottom)
    classes = scores.shape[own.axis]
    predicted = scores.argmax(own.axis) if classes > 1 else scores > own.threshold
    counted = labels.ravel() != _ignored_label(node)
    guesses, truths = (x.ravel()[counted].astype(int) for x in (predicted, labels))
    both, guessed, true = (
        np.bincount(x, minlength=max(classes, 2))[-classes:].astype(float)
        for x in (truths[guesses == truths], guesses, truths)
    )
    return both, guessed + true - both


class Tally:
    """It can take the batches of several nets with the same outputs."""

    def __init__(self) -> None:
        self.totals: dict[str, NDArray[np.float64]] = {}
        self.weights: dict[str, Weight] = {}
        self._over_classes: set[str] = set()  # means of the ratios of the classes that were seen
        self._labelled = cache(_labelled_outputs)
        self._steady = cache(_steady_outputs)

    def means(self) -> Arrays:
        return {name: np.asarray(self._mean(name), np.float32) for name in self.totals}

    def _mean(self, name: str) -> Weight:
        ratios = self.totals[name] / np.maximum(self.weights[name], 1)
        if name in self._over_classes:
            return float(ratios.sum() / max(np.count_nonzero(self.weights[name]), 1))
        return ratios

    def _add(self, name: str, total: NDArray[np.float64], weight: Weight) -> None:
        if name in self.totals and self.totals[name].shape != total.shape:
            raise Error(f'the output "{name}" has no mean, since its shape changes between batches')
        self.totals[name] = self.totals.get(name, 0) + total
        self.weights[name] = self.weights.get(name, 0) + weight

    def add_last_pass(self, graph: Graph, items: int = 1) -> None:
        labelled = self._labelled(graph)
        for blob in self._steady(graph):
            name, values = graph.blob_names[blob], graph.blobs[blob].read().astype(float)
            if blob in labelled and labelled[blob][0].type == "IoU":
                self._add(name, *_count_overlaps(graph, labelled[blob][0]))
                self._over_classes.update([name] if labelled[blob][1] == 0 else [])
                continue
            weight = _count_labels(graph, *labelled[blob]) if blob in labelled else items
            usual = self.totals.get(name, values)
            if values.ndim and len(values) == items < len(usual):
                continue  # a short batch has no value for the later places of a whole one
            self._add(name, values * weight, weight)

    def add_passes(
        self,
        runner: Runner,
        passes: int,
        items: int = 1,
        between: Callable[[], None] = lambda: None,
    ) -> "Tally":
        """Each pass has so many `items`. `between` is called every few passes, and may raise."""
        graph = runner.graph
        judges = [node for node, _ in self._labelled(graph).values()]
        labels = [blob for node in judges for blob in node.bottom[node.type != "IoU" : 2]]
        if labels or runner.needs_python:
            for _ in range(passes):
                between()
                runner.forward(wanted=labels)
                self.add_last_pass(graph, items)
            return self
        for first in range(0, passes, _FLOAT32_PASSES):
            count = min(passes - first, _FLOAT32_PASSES)
            sums = _sum_outputs(runner, count, between)
            for blob in graph.outputs:
                own, sums = np.split(sums, [graph.blobs[blob].count])
                total = own.reshape(graph.blobs[blob].shape) * items
                self._add(graph.blob_names[blob], total, count * items)
        return self


def _sum_outputs(runner: Runner, passes: int, between: Callable[[], None]) -> NDArray[np.float64]:
    """The sums stay on the device, so their bits do not depend on how the passes are sliced."""
    done, sums = 0, list[float]()
    while done < passes:
        between()
        count, start = min(runner.passes_in_a_slice, passes - done), time.perf_counter()
        sums = runner.core.sum_outputs(count, done > 0)
        runner.passes_in_a_slice = int(count * SLICE_SECONDS / (time.perf_counter() - start)) + 1
        done += count
    return np.array(sums, float)


def _sources(runner: Runner) -> list[Node]:
    return [runner.graph.nodes[index] for index in runner.record_counts]


def size_of_data(runner: Runner) -> tuple[int, int] | None:
    """The records and the batch size, if the net's sources have an end and agree on them."""
    sizes = {
        (runner.record_counts[node.index], runner.graph.blobs[node.top[0]].shape[0])
        for node in _sources(runner)
    }
    return sizes.pop() if len(sizes) == 1 else None


def producer(graph: Graph, name: str) -> Node:
    blob = graph.blob_names.index(name)
    node = next(node for node in reversed(graph.nodes) if blob in node.top)
    return producer(graph, graph.blob_names[node.bottom[0]]) if node.is_inserted else node


def is_accuracy(graph: Graph, output: str) -> bool:
    return producer(graph, output).type == "Accuracy"


def main_output(graph: Graph) -> str:
    """The first accuracy, IoU or PSNR, or else the first loss."""
    names = [graph.blob_names[blob] for blob in sorted(graph.outputs)]
    for lower in (False, True):
        for name in (
            name for name in names if is_lower_better(producer(graph, name).param) is lower
        ):
            return name
    raise Error("the test net has neither an accuracy nor a loss. Name the output that counts")


def _forward_short_batch(runner: Runner, items: int) -> None:
    sources = _sources(runner)
    for node in sources:
        runner.forward(node.index, node.index)
        for blob in (runner.graph.blobs[top] for top in node.top):
            kept = blob.data[:items].copy()
            blob.reshape(*kept.shape)
            blob.data[...] = kept
    for before, after in pairwise([-1, *(node.index for node in sources), runner.last + 1]):
        if before + 1 < after:
            runner.forward(before + 1, after - 1)


def _forward_rest(runner: Runner, records: int, batch: int) -> int:
    try:
        _forward_short_batch(runner, rest := records % batch)
    except Error as error:
        raise Error(
            f"the last {rest} of {records} records cannot be run: {error}. Choose a batch_size "
            "that divides them, or a number of iterations"
        ) from None
    return rest


def each_batch_once(runner: Runner, records: int, batch: int) -> Iterator[int]:
    """Runs a new net over its data, and gives the size of each batch. The last may be short."""
    for _ in range(records // batch):
        runner.forward()
        yield batch
    if records % batch:
        yield _forward_rest(runner, records, batch)


def score_each_record(
    runner: Runner, between: Callable[[], None], part: int = 0, parts: int = 1
) -> Tally:
    """Goes over the data from its start, or over one of so many parts of it."""
    runner.core.reshape()
    if not (size := size_of_data(runner)):
        raise Error("test_iter: 0 needs sources that have an end, and agree on it and the batch")
    records, batch = size
    positions.set_cursors(
        runner, {k: (seed, 0) for k, (seed, _) in positions.cursors(runner).items()}
    )
    first, end = (records // batch * n // parts for n in (part, part + 1))
    positions.skip(runner, first)
    tally = Tally().add_passes(runner, end - first, batch, between)
    if records % batch and part == parts - 1:
        blobs = [runner.graph.blobs[top] for node in _sources(runner) for top in node.top]
        try:
            tally.add_last_pass(runner.graph, _forward_rest(runner, records, batch))
        finally:
            for blob in blobs:
                blob.reshape(batch, *blob.shape[1:])
    return tally
