"""Runs a test net. Workers divide its batches among them, so each record counts once."""

from collections.abc import Callable

from caffe.engine import positions
from caffe.engine.runner import Arrays, Runner
from caffe.engine.scoring import Tally, score_each_record
from caffe.training.workers import Workers


class StoppedError(Exception):
    """Ends a test between two batches."""


def _can_be_divided(runner: Runner) -> bool:
    """Not if a batch may depend on those before it."""
    has_memory = any(node.type in ("Python", "HDF5Output") for node in runner.graph.nodes)
    return not (has_memory or positions.carried(runner))


def _tally(
    runner: Runner, passes: int, between: Callable[[], None], part: int, parts: int
) -> Tally:
    if not passes:
        return score_each_record(runner, between, part, parts)
    first, end = passes * part // parts, passes * (part + 1) // parts
    positions.skip(runner, first)
    tally = Tally().add_passes(runner, end - first, 1, between)
    positions.skip(runner, passes - end)
    return tally


def score(runner: Runner, passes: int, between: Callable[[], None], workers: Workers) -> Arrays:
    """The mean of each output over so many batches, or without them over each record."""
    parts = workers.count if workers.count == 1 or _can_be_divided(runner) else 1
    if parts > 1:  # a script may have run the net in one of them
        positions.move(runner, workers.broadcast("test", positions.in_data(runner)))
    part, tally = parts - 1 - workers.rank, Tally()  # the leader's blobs end as one worker's would
    try:
        tally = _tally(runner, passes, between, part, parts) if part >= 0 else tally
        own = tally.totals, tally.weights
    except StoppedError:
        own = None
    whole = Tally()
    for result in workers.gather("test", own):
        if result is None:
            raise StoppedError
        for name, total in result[0].items():
            whole.totals[name] = whole.totals.get(name, 0) + total
            whole.weights[name] = whole.weights.get(name, 0) + result[1][name]
    return whole.means()
