"""Spreads a study's runs over this machine's threads, or over a Dask cluster."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from caffe import _core
from caffe._core import Error
from caffe.engine import device
from caffe.engine.launch import launch
from caffe.study.data import StudyData
from caffe.study.design import Design, Run
from caffe.study.folder import Row, StudyFolder
from caffe.study.training import Failure, Result, attempt, check
from caffe.support.files import StrPath
from caffe.support.logs import log, only_warnings

# More runs than this at once do not make an H100 any faster.
RUNS_PER_GPU = 8

Finished = Generator[tuple[Run, Result | Failure], None, None]

_busy: Counter[_core.Backend] = Counter()
_choosing = threading.Lock()


@dataclass(frozen=True)
class Resources:
    """`gpu` is "all", numbers such as "0,2", or "none". The default is a GPU if there is one."""

    gpu: str | None = None
    jobs: int | None = None
    scheduler: str | None = None

    def backends(self) -> list[_core.Backend]:
        """Those of the machine that calls this. On the CPU, each run has one thread."""
        ordinals = [] if self.gpu == "none" else device.chosen_gpus(self.gpu)
        return list(map(device.gpu_backend, ordinals)) or [_core.cpu_backend(threads=1)]

    def slots(self) -> int:
        backends = self.backends()
        return self.jobs or (
            RUNS_PER_GPU * len(backends) if backends[0].is_gpu else _core.cpu_threads()
        )


@contextlib.contextmanager
def least_busy(resources: Resources) -> Iterator[_core.Backend]:
    with _choosing:
        backend = min(resources.backends(), key=_busy.__getitem__)
        _busy[backend] += 1
    try:
        yield backend
    finally:
        with _choosing:
            _busy.subtract([backend])
            if not _busy[backend]:
                del _busy[backend]


def _locally(runs: list[Run], data: StudyData, resources: Resources) -> Finished:
    cancelled = threading.Event()

    def work(run: Run) -> tuple[Run, Result | Failure]:
        with least_busy(resources) as backend:
            return run, attempt(run, data, backend, cancelled)

    pool = ThreadPoolExecutor(resources.slots())
    try:
        for future in as_completed(pool.submit(work, run) for run in runs):
            yield future.result()
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


@only_warnings()
def run(
    design: Design,
    out: StrPath,
    resources: Resources = Resources(),
    progress: Callable[[Row | None, int, int], object] = lambda *_: None,
) -> list[Row]:
    """Train the runs that the folder lacks, and return the rows of runs.csv.

    `progress` gets each new row (None at the start), and how many runs are done and wanted.
    If any run fails, the others finish before an error says so.
    """
    if launch().count > 1:
        raise Error("a study spreads its runs over the devices itself. Start it without torchrun")
    folder = StudyFolder(Path(out), design)
    total = len(design.cells) * design.replicates
    for first in {run.cell.name: run for run in folder.missing()}.values():
        check(first, design.data)
    with folder.locked():
        missing = folder.missing()
        progress(None, total - len(missing), total)
        if resources.scheduler and missing:
            from caffe.study.cluster import on_cluster

            finished = on_cluster(missing, design.data, resources)
        else:
            finished = _locally(missing, design.data, resources)
        failures: dict[str, str] = {}
        table = folder.note_failures(failures)
        with contextlib.closing(finished):
            done = total - len(missing)
            for one, result in finished:
                if isinstance(result, Failure):
                    log.error("%s failed: %s", one.name, result.cause)
                    failures[one.name] = result.cause
                    folder.note_failures(failures)
                else:
                    folder.add(one, result)
                    progress(folder.rows[one.name], done := done + 1, total)
    if failures:
        name, cause = min(failures.items())
        raise Error(f"{len(failures)} of {total} runs failed, as {table} lists. {name}: {cause}")
    return [folder.rows[one.name] for one in design.runs()]
