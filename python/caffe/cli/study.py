"""caffe study run and caffe study report."""

import argparse
import shlex
import time
from datetime import timedelta

from caffe import study
from caffe._core import Error
from caffe.cli.flags import listed
from caffe.study.folder import Row, StudyFolder
from caffe.support.bars import new_bar
from caffe.support.logs import LogStream


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class _Progress:
    """A line for each run, under a bar if there is a terminal."""

    def __init__(self, response: str) -> None:
        self._column, self._format = f"test_{response}", ".2%" if "accuracy" in response else ".4g"
        self.bar = new_bar("{task.description}", disable=not LogStream().isatty())
        self._task = self.bar.add_task("checking the nets", total=None)

    def __call__(self, row: Row | None, done: int, total: int) -> None:
        status = f"{done}/{total} runs"
        if row is None:
            self._start, self._before = time.monotonic(), done
        else:
            each = (time.monotonic() - self._start) / (done - self._before)
            status += f", {_duration(each * (total - done))} left"
        result = (
            f": {row['run']} {row[self._column]:{self._format}}{' diverged' * row['diverged']}"
            if row
            else ""
        )
        self.bar.console.print(status + result)
        self.bar.update(self._task, completed=done, total=total, description=status, refresh=True)


def _dry_run(design: study.Design, options: argparse.Namespace, resources: study.Resources) -> None:
    runs = StudyFolder(options.out, design).missing() if options.out else list(design.runs())
    for run in runs:
        print(f"{run.cell.name}  replicate {run.replicate}  seed {run.seed}")
    seconds = study.estimate_seconds(design, runs, resources)
    devices = ", ".join(backend.name for backend in resources.backends())
    print(f"{len(runs)} runs of {design.epochs} epochs on {design.data.name}.")
    print(f"Estimate: {_duration(seconds)} here ({devices}; {resources.slots()} runs at once).")


def run(options: argparse.Namespace) -> None:
    """Train every run of a design that the folder lacks."""
    if not options.out and not options.dry_run:
        raise Error("study run needs --out DIR")
    if (options.cpu and options.gpu) or (options.jobs is not None and options.jobs < 1):
        raise Error("give --cpu or --gpu but not both, and at least 1 for --jobs")
    design = study.load_design(options.design, options.epochs, options.replicates, options.data)
    resources = study.Resources(
        "none" if options.cpu else options.gpu, options.jobs, options.scheduler
    )
    if options.dry_run:
        return _dry_run(design, options, resources)
    try:
        with (progress := _Progress(design.response.name)).bar:
            study.run(design, options.out, resources, progress)
    except KeyboardInterrupt:
        LogStream().write("Stopped. The same command carries on from here.\n")
        raise
    print(f"The results are in {options.out / 'runs.csv'}. For the report:")
    print(f"  caffe study report {shlex.quote(str(options.out))}")


def report(options: argparse.Namespace) -> None:
    """Analyse a study folder or a CSV file."""
    if not options.out and options.results.is_file():
        raise Error("a report on a CSV file needs --out DIR")
    out = options.out or options.results / "report"
    factors = listed(options.factors)
    print(
        "Wrote", study.write_report(options.results, out, options.response, factors, options.goal)
    )
