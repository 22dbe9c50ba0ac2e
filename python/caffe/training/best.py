"""Judges a run's tests: which weights were best, and whether it is time to stop."""

import math

from caffe._core import Error
from caffe.engine.net import Net
from caffe.engine.prediction import is_lower_better
from caffe.engine.runner import Arrays
from caffe.engine.scoring import main_output, producer
from caffe.proto import Message, caffe_pb2
from caffe.support.errors import suggestion


class Best:
    def __init__(self, param: Message, net: Net) -> None:
        self.output = name = param.keep_best or main_output(net.graph)
        if name not in net.outputs:
            hint = suggestion(name, net.outputs) or f". Its outputs are {', '.join(net.outputs)}"
            raise Error(f'keep_best: the test net has no output "{name}"{hint}')
        lower = is_lower_better(producer(net.graph, name).param)
        if param.HasField("goal"):
            lower = param.goal == param.LOWEST
        elif lower is None:
            raise Error(f'keep_best: say what is best for "{name}", with goal: HIGHEST or LOWEST')
        self._param, self._sign = param, -1 if lower else 1
        self.state = caffe_pb2.BestTest(output=name)

    def __str__(self) -> str:
        return f"Best {self.output} {self.state.value:g}, at iteration {self.state.iter}"

    def restore(self, state: Message) -> None:
        self.state = (
            state if state.output == self.output else caffe_pb2.BestTest(output=self.output)
        )

    @property
    def is_exhausted(self) -> bool:
        return bool(0 < self._param.patience <= self.state.worse_tests)

    def judge(self, iteration: int, scores: Arrays) -> bool:
        """Whether these are the best scores yet. A vector counts as its mean."""
        state, value = self.state, float(scores[self.output].mean())
        if state.HasField("last_iter") and iteration <= state.last_iter:
            return False  # a resumed run repeats the test that it stopped after
        state.last_iter = iteration
        is_best = math.isfinite(value) and (
            not state.HasField("value") or self._sign * (value - state.value) > 0
        )
        state.worse_tests = 0 if is_best else state.worse_tests + 1
        if is_best:
            state.value, state.iter = value, iteration
        return is_best
