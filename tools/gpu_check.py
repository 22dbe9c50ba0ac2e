"""Build, check, benchmark and test on a GPU machine without a network, the most valuable first.

Each stage has a deadline, writes its log and its line of summary.txt as it goes, and does not stop
the next. The Python that runs this must already have PyTorch, pytest, pytest-xdist,
scikit-build-core, nanobind and qcaffe's dependencies. Tests that need lmdb or pooch are skipped
without them.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from environment import ROOT

FOLDER = ROOT / "build" / "gpu-check"


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float
    command: Sequence[object]
    variables: Mapping[str, str] = field(default_factory=dict)


def _benchmark(suite: str, seconds: float, arguments: str) -> Stage:
    return Stage(suite, seconds, [sys.executable, "tools/benchmark.py", suite, *arguments.split()])


def _sanitizer(tool: str) -> Stage:
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *_CHECK]
    return Stage(tool, 120, command)


_CHECK = [sys.executable, "-m", "caffe", "check", "--gpu=0"]
_INSTALL = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--upgrade"]
_INSTALL += ["--no-build-isolation", f"--target={FOLDER / 'site'}", f"-Cbuild-dir={FOLDER}", "."]
_TEST = [sys.executable, "-m", "pytest", "-v", "--numprocesses=logical", "--dist=worksteal"]
_ONE_CORE_EACH = {"CAFFE_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}

STAGES = (
    Stage("build", 300, _INSTALL),
    Stage("check", 60, _CHECK),
    _benchmark("study", 180, "--modes tuned --models mnist/FQReLU-QFC-1 cifar10/FQReLU-QIP-1"),
    _benchmark(
        "resnets", 180, "--modes eager --batch 64 --models imagenet/repaa-26 imagenet/resnet-26"
    ),
    _benchmark("random_nets", 120, "--modes eager --count 6"),
    _sanitizer("memcheck"),
    _sanitizer("racecheck"),
    Stage("kernels", 180, [*_TEST, "-k", "gpu", "tests/backend"], _ONE_CORE_EACH),
    Stage("tests", 600, [*_TEST, "-k", "gpu"], _ONE_CORE_EACH),
)


def run_stage(stage: Stage, seconds: float, log: Path) -> str:
    """Returns its outcome. Nothing that it started outlives it."""
    if seconds <= 0:
        return "not run, for want of time"
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                [str(word) for word in stage.command],
                cwd=ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **stage.variables},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return f"not run: {error}"
    try:
        return f"failed with status {status}" if (status := process.wait(seconds)) else "passed"
    except subprocess.TimeoutExpired:
        return "stopped at its deadline"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_stages(stages: Sequence[Stage], out: Path, seconds: float) -> bool:
    out.mkdir(parents=True, exist_ok=True)
    end, passed = time.monotonic() + seconds, True
    for stage in stages:
        start, log = time.monotonic(), out / f"{stage.name}.log"
        outcome = run_stage(stage, min(stage.seconds, end - start), log)
        line = f"{stage.name}: {outcome} ({time.monotonic() - start:.0f} s)"
        with (out / "summary.txt").open("a") as summary:
            print(line, file=summary)
        print(line, flush=True)
        passed &= outcome == "passed"
    return passed


def main() -> None:
    names = [stage.name for stage in STAGES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--out", type=Path, default=FOLDER / "results", help="for the logs")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="for all stages")
    options = parser.parse_args()
    search = filter(None, [str(FOLDER / "site"), os.environ.get("PYTHONPATH")])
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(search),
        "CAFFE_KERNEL_DIR": str(FOLDER / "kernels"),
    }
    chosen = [stage for stage in STAGES if stage.name in options.stages]
    passed = run_stages(chosen, options.out, options.seconds)
    print(f"The logs are in {options.out}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
