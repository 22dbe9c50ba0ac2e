"""The lines of Caffe's log that report on training, in the words that its parsers expect."""

import statistics
import time
from collections import deque

from caffe.engine.net import Net
from caffe.engine.runner import Arrays
from caffe.proto import Message
from caffe.support.logs import describe_output, log
from caffe.training.rates import rates


class LogLines:
    def __init__(self, param: Message) -> None:
        self._param = param
        self.losses: deque[float] = deque(maxlen=param.average_loss)  # the latest
        self.start(0)

    def start(self, iteration: int) -> None:
        """The next line's speed counts from here."""
        self._since = (iteration, time.perf_counter())

    def trained(self, iteration: int, net: Net, outputs: Arrays) -> None:
        first, then = self._since
        self.start(iteration)
        seconds = self._since[1] - then
        log.info(
            "Iteration %d (%g iter/s, %gs/%d iters), loss = %g",
            iteration,
            (iteration - first) / seconds,
            seconds,
            self._param.display,
            statistics.fmean(self.losses),
        )
        _log_outputs("Train", net, outputs)
        log.info("Iteration %d, lr = %g", iteration, rates(self._param, iteration, 1)[0])

    def finished(self, iteration: int, loss: float) -> None:
        self.losses.append(loss)
        log.info("Iteration %d, loss = %g", iteration, statistics.fmean(self.losses))

    def tested(self, net: Net, scores: Arrays) -> None:
        if self._param.test_compute_loss:
            weights = net.blob_loss_weights
            log.info("Test loss: %g", sum(weights[name] * v.sum() for name, v in scores.items()))
        _log_outputs("Test", net, scores)


def _log_outputs(kind: str, net: Net, outputs: Arrays) -> None:
    elements = ((name, value) for name, values in outputs.items() for value in values.flat)
    for index, (name, value) in enumerate(elements):
        description = describe_output(name, float(value), net.blob_loss_weights[name])
        log.info("    %s net output #%d: %s", kind, index, description)
