"""Measures how long a study would take on this machine."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from caffe.engine.scoring import Tally
from caffe.proto import caffe_pb2
from caffe.proto.files import parse_text
from caffe.study.design import Design, Run
from caffe.study.scheduling import Resources
from caffe.study.training import Trainer, evaluated_epochs
from caffe.support.logs import only_warnings

_SAMPLE_SECONDS = 0.25


def _architecture(run: Run) -> bytes:
    """The net without its fillers, which do not change its speed."""
    parse_text(run.cell.net, "net", net := caffe_pb2.NetParameter())
    for layer in net.layer:
        layer.convolution_param.ClearField("weight_filler")
        layer.inner_product_param.ClearField("weight_filler")
    return bytes(net.SerializeToString())


def _seconds_for(run: Run, design: Design, resources: Resources) -> float:
    """The machine's time for one run, while it is full of runs like it."""
    backends, slots, data = resources.backends(), resources.slots(), design.data
    with ThreadPoolExecutor(slots) as pool:

        def each(action: Callable[[Trainer], object]) -> float:
            start = time.perf_counter()
            list(pool.map(action, trainers))
            return (time.perf_counter() - start) / slots

        def iterations(count: int) -> float:
            return each(lambda trainer: trainer.solver.step(count)) / count

        def test_images(batches: int) -> float:
            batch = trainers[0].scorers("test")[0][1]
            return each(lambda t: Tally().add_passes(t.scorers("test")[0][0].runner, batches)) / (
                batches * batch
            )

        def per_unit(measure: Callable[[int], float], units: int = 1) -> float:
            measure(1)  # compiles
            return measure(min(max(int(_SAMPLE_SECONDS / (slots * units * measure(2))), 2), 1000))

        trainers = [Trainer(run, data, backends[i % len(backends)]) for i in range(slots)]
        for trainer in trainers:
            trainer.solver.param.base_lr = 0  # so that no sample diverges
        step = per_unit(iterations)
        image = per_unit(test_images, trainers[0].scorers("test")[0][1])
    held_out = sum(data.size(split) for split in data.splits if split != "train")
    images = held_out * len(evaluated_epochs(run)) + data.size("train")
    return step * run.epochs * trainers[0].epoch_length + image * images


@only_warnings()
def estimate_seconds(
    design: Design, runs: list[Run] | None = None, resources: Resources | None = None
) -> float:
    """For training and testing but not compiling, from a short sample of each different net."""
    runs = list(design.runs()) if runs is None else runs
    by_cell = {run.cell.name: run for run in runs}
    kinds = {name: _architecture(run) for name, run in by_cell.items()}
    samples = {kinds[name]: run for name, run in by_cell.items()}
    counts = Counter(kinds[run.cell.name] for run in runs)
    return sum(
        counts[kind] * _seconds_for(run, design, resources or Resources())
        for kind, run in samples.items()
    )
