"""caffe check."""

import argparse
import time
from functools import partial

from caffe._core import Error
from caffe.engine import device, selfcheck


def check(options: argparse.Namespace) -> None:
    """Check a device's kernels against the plain CPU path."""
    if options.cpu and options.gpu is not None:
        raise Error("give --cpu or --gpu, not both")
    ordinals = [] if options.cpu else device.chosen_gpus(options.gpu)
    subjects: list[selfcheck.Subject] = [device.open_gpu(ordinal) for ordinal in ordinals]
    failures = [
        failure for subject in subjects or [selfcheck.Cpu()] for failure in _print_table(subject)
    ]
    if failures:
        raise Error(f"{'; '.join(failures)}. Please report this with the table above")


def _print_table(subject: selfcheck.Subject) -> list[str]:
    """Returns the failures."""
    run = partial(selfcheck.check, subject=subject)
    judge = selfcheck.Guard(subject).check if isinstance(subject, selfcheck.Gpu) else run
    row = "{:<24}{:>8}{:>9}{:>9}{:>9}  {}".format
    print(
        subject.describe(),
        row("Family", "Kernels", "Error", "Allowed", "Seconds", "Result"),
        sep="\n\n",
    )
    failures: list[str] = []
    for family in selfcheck.FAMILIES:
        start = time.perf_counter()
        if verdict := judge(family):
            failures += filter(None, [verdict.failure])
            figures = f"{verdict.error:.1e}", f"{verdict.tolerance:.0e}"
            seconds, result = time.perf_counter() - start, "WRONG" if verdict.failure else "ok"
            print(
                row(family.name, len(verdict.kernels), *figures, f"{seconds:.1f}", result),
                flush=True,
            )
    return failures
