"""Times, memory, the machine's limits, and the tables that show them."""

import ctypes
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import caffe
from caffe import layers as L
from caffe.cli.describe import multiply_adds
from caffe.engine import device

TRIALS = 5
TRIAL_SECONDS = 0.15

Run = Callable[[int], object]  # so many times


def place() -> str:
    return "cuda" if device.backend().is_gpu else "cpu"


def repeated(*steps: Callable[[], object]) -> Run:
    def run(count: int) -> None:
        for step in steps * count:
            step()
        if place() == "cuda":
            torch.cuda.synchronize()

    return run


def seconds_each(*runs: Run) -> list[float]:
    """Medians of trials that take turns, so that a change in the machine's speed hits all alike."""

    def timed(run: Run, count: int) -> float:
        start = time.perf_counter()
        run(count)
        return (time.perf_counter() - start) / count

    counts = []
    for run in runs:
        run(2)
        counts.append(max(int(TRIAL_SECONDS / timed(run, max(int(0.02 / timed(run, 1)), 1))), 1))
    trials: list[list[float]] = []
    for _ in range(TRIALS):
        trials.append([])
        for run, count in zip(runs, counts, strict=True):
            time.sleep(0.02)  # the other side's threads stop spinning
            trials[-1].append(timed(run, count))
    return [statistics.median(times) for times in zip(*trials, strict=True)]


def peak_bytes(create: Callable[[], Run]) -> int:
    """What setting up and running adds to the process's memory, or to the GPU's."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    gc.collect()
    if place() == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
        (run := create())(2)
        return int(free - torch.cuda.mem_get_info()[0])
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    run = create()
    run(2)
    return status("VmHWM") - before


@cache
def limits() -> tuple[float, float]:
    """The multiply-adds in a second of a large matrix product, by whichever of PyTorch and qcaffe
    is faster, and the bytes in a second of a large copy."""
    torch.backends.cuda.matmul.allow_tf32 = True
    rows, side = (8192, 8192) if place() == "cuda" else (6144, 512)
    spec = caffe.NetSpec()
    spec.x = L.Input(shape={"dim": [rows, side]})
    spec.y = L.InnerProduct(spec.x, num_output=side)
    Path("product.prototxt").write_text(str(spec.to_proto()))
    with mock.patch.dict(os.environ, CAFFE_PLAN="off"):  # which would copy the input each time
        net = caffe.Net("product.prototxt", caffe.TEST)
    matrix = torch.ones(rows, side, device=place())
    source, target = torch.ones(2, 1 << 26, device=place())
    actions: tuple[Callable[[], object], ...] = (
        partial(net.runner.forward, 1, 1),
        lambda: matrix @ matrix[:side],
        lambda: target.copy_(source),
    )
    *products, copy = seconds_each(*map(repeated, actions))
    return rows * side**2 / min(products), 8 * source.numel() / copy


def share_of_limit(net: caffe.Net, seconds: float, training: bool) -> str:
    """Counts 8 multiplications for a quaternion product, and each product's operands once.

    The plan may do less work than that, and a small net stays in the caches, so it can pass 100%.
    """
    arithmetic = traffic = 0.0
    for node in net.graph.nodes:
        if count := multiply_adds(net.graph, node):
            products = 2 + node.propagates[0] if training else 1
            arithmetic += (
                products * count / (2 if node.type.startswith(("Quaternion", "QFC")) else 1)
            )
            blobs = [net.graph.blobs[node.bottom[0]], net.graph.blobs[node.top[0]], *node.blobs]
            traffic += products * 4 * sum(blob.count for blob in blobs)
    least, kind = max((arithmetic / limits()[0], "arithmetic"), (traffic / limits()[1], "memory"))
    return f"{least / seconds:.0%} of {kind}"


def figure(value: float) -> str:
    """With three digits, or all of those before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class Table:
    """Markdown, printed as it grows. It sums up the ratios that pass through `ratio`."""

    def __init__(self, title: str, *columns: str) -> None:
        self._ratios: dict[str, list[float]] = {}
        print(f"\n{title}\n")
        self.row(*columns)
        print("|" + "---|" * len(columns))

    def row(self, *cells: Any) -> None:
        print(
            "|",
            " | ".join(figure(c) if isinstance(c, float) else str(c) for c in cells),
            "|",
            flush=True,
        )

    def ratio(self, kind: str, theirs: Iterable[float], ours: float) -> str:
        self._ratios.setdefault(kind, []).append(value := min(theirs) / ours)
        return f"{value:.1f}x"

    def finish(self) -> None:
        for kind, ratios in self._ratios.items():
            print(
                f"\n{kind}: geometric mean {statistics.geometric_mean(ratios):.2f}x, least "
                f"{min(ratios):.2f}x"
            )


def scaled(times: Sequence[float], factor: float) -> list[float]:
    return [factor * seconds for seconds in times]
