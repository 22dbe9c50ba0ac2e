"""caffe test and caffe time."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from caffe._core import Error
from caffe.cli.devices import choose_device
from caffe.cli.flags import listed, required
from caffe.engine.net import TEST, TRAIN, Net
from caffe.support.logs import describe_output, log


def _open_net(options: argparse.Namespace, phase: int) -> Net:
    model = required(options, "model")
    if options.iterations < 1:
        raise Error(f"--iterations must be at least 1, not {options.iterations}")
    log.info("Using %s", choose_device(options))
    net = Net(model, phase, options.level, listed(options.stage))
    for file in listed(options.weights):
        net.copy_from(file)
    return net


def test(options: argparse.Namespace) -> None:
    """Score a model."""
    required(options, "weights")
    net = _open_net(options, TEST)
    log.info("Running for %d iterations.", options.iterations)
    means = {name: np.zeros(net.blobs[name].count) for name in net.outputs}
    for batch in range(options.iterations):
        for name, values in net.forward().items():
            means[name] += values.ravel().astype(float) / options.iterations
            for value in values.flat:
                log.info("Batch %d, %s = %g", batch, name, value)
    weights = net.blob_loss_weights
    log.info("Loss: %g", sum(weights[name] * values.sum() for name, values in means.items()))
    for name, mean in means.items():
        for element in mean.tolist():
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
    count = options.iterations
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
