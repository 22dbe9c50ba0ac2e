"""caffe test and caffe time."""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial

from caffe._core import Error
from caffe.cli.devices import choose_device
from caffe.cli.flags import listed, required
from caffe.engine import scoring
from caffe.engine.net import TEST, TRAIN, Net
from caffe.support.logs import describe_output, log

_USUAL_ITERATIONS = 50


def _open_net(options: argparse.Namespace, phase: int) -> Net:
    model = required(options, "model")
    if options.iterations is not None and options.iterations < 1:
        raise Error(f"--iterations must be at least 1, not {options.iterations}")
    log.info("Using %s", choose_device(options))
    return Net(model, phase, options.level, listed(options.stage))


def _batches(net: Net, iterations: int | None) -> Iterator[int]:
    """Runs each batch, and gives its weight."""
    if iterations is None and net.runner.record_counts:
        if not (size := scoring.size_of_data(net.runner)):
            raise Error("the data layers differ in their records or batch_size. Give --iterations")
        log.info("Running for %d iterations, over all %d records.", -(-size[0] // size[1]), size[0])
        yield from scoring.each_batch_once(net.runner, *size)
        return
    log.info("Running for %d iterations.", count := iterations or _USUAL_ITERATIONS)
    for _ in range(count):
        net.runner.forward()
        yield 1


def test(options: argparse.Namespace) -> None:
    """Score a model."""
    required(options, "weights")
    net, tally = _open_net(options, TEST), scoring.Tally()
    net.fill_from(listed(options.weights))
    for batch, items in enumerate(_batches(net, options.iterations)):
        tally.add_last_pass(net.graph, items)
        for name in net.outputs:
            for value in net.blobs[name].read().flat:
                log.info("Batch %d, %s = %g", batch, name, value)
    means = tally.means()
    weights = net.blob_loss_weights
    log.info("Loss: %g", sum(weights[name] * values.sum() for name, values in means.items()))
    for name, mean in means.items():
        for element in mean.ravel().tolist():
            log.info("%s", describe_output(name, element, weights[name]))


def _milliseconds(action: Callable[[], None], iterations: int) -> float:
    action()  # plans and compiles
    start = time.perf_counter()
    for _ in range(iterations):
        action()
    return (time.perf_counter() - start) * 1000 / iterations


def benchmark(options: argparse.Namespace) -> None:
    """Time a model's forward and backward passes."""
    net = _open_net(options, TEST if options.phase == "TEST" else TRAIN)
    for file in listed(options.weights):
        net.copy_from(file)
    count = options.iterations or _USUAL_ITERATIONS
    log.info("*** Benchmark begins ***")
    log.info("Testing for %d iterations.", count)
    forward = _milliseconds(net.runner.forward, count)
    backward = _milliseconds(net.runner.backward, count)

    log.info("Average time per layer, each run alone and unfused: ")
    for i, name in enumerate(node.name for node in net.graph.nodes):
        for label, run in (("forward", net.runner.forward), ("backward", net.runner.backward)):
            log.info("%10s\t%s: %g ms.", name, label, _milliseconds(partial(run, i, i), count))
    log.info("Average Forward pass: %g ms.", forward)
    log.info("Average Backward pass: %g ms.", backward)
    log.info("Average Forward-Backward: %g ms.", forward + backward)
    log.info("Total Time: %g ms.", (forward + backward) * count)
    log.info("*** Benchmark ends ***")
