"""Two workers of one thread beside PyTorch's DistributedDataParallel."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import caffe
from benchmarks import subjects
from benchmarks.measuring import Run, Table, figure, repeated, scaled
from benchmarks.study import invent_data, project_of
from caffe import models
from caffe.training.workers.iterations import running_statistics
from peers import modes
from peers.graph import Graph

SIZED = ("cifar10/FQReLU-QIP-1", "imagenet/repaa-26", "imagenet/quate-50", "imagenet/resnet-50")
WORKERS = 2
TRIALS = 9
TRIAL_SECONDS = 0.5


def _seconds_each(runs: list[Run], everyone: Any) -> list[float]:
    """Medians of trials that take turns. A trial lasts until its slowest worker has finished."""

    def timed(run: Run, count: int) -> float:
        everyone.gather("start", None)
        start = time.perf_counter()
        run(count)
        return float(max(everyone.gather("stop", time.perf_counter() - start)) / count)

    for run in runs:
        timed(run, 3)
    counts = [max(int(TRIAL_SECONDS / timed(run, 3)), 2) for run in runs]
    trials = [list(map(timed, runs, counts)) for _ in range(TRIALS)]
    return [median(times) for times in zip(*trials, strict=True)]


def _in_first_worker(run: Run) -> Run:
    return lambda count: caffe.solver_rank() or run(count)


def _peer(net: caffe.Net, mode: str, wrap: Callable[[Any], Any]) -> Run:
    model = wrap(Graph(net))
    return repeated(modes.training_step(model, mode, "cpu", net.blobs["data"].shape))


def _work(name: str, solver_file: str, *peer_modes: str) -> None:
    with mock.patch.dict(os.environ, WORLD_SIZE=""):
        alone = caffe.get_solver(solver_file)
    solver = caffe.get_solver(solver_file)
    runs = [_in_first_worker(alone.step), solver.step, alone.step]
    for mode in peer_modes:
        runs.append(_in_first_worker(_peer(alone.net, mode, lambda model: model)))
        runs.append(_peer(alone.net, mode, torch.nn.parallel.DistributedDataParallel))
    one, two, apart, *peers = _seconds_each(runs, solver.workers)
    if dist.get_rank():
        return
    table = Table(
        f"{name}: milliseconds for an iteration",
        *("Trainer", "One worker", "Two workers", "Share of twice one"),
    )
    rows = {"qcaffe": (one, two), "qcaffe, two separate runs": (one, apart)}
    rows |= {f"PyTorch, {m}": (peers[2 * i], peers[2 * i + 1]) for i, m in enumerate(peer_modes)}
    for trainer, times in rows.items():
        table.row(trainer, *scaled(times, 1e3), f"{times[0] / times[1]:.0%}")
    lead, shared_lead = min(peers[::2]) / one, min(peers[1::2]) / two
    table.row("Speed-up", f"{lead:.2f}x", f"{shared_lead:.2f}x", f"{shared_lead / lead:.0%} of it")


def _print_bytes() -> None:
    table = Table("What an iteration sums", "Model", "Bytes", "Buckets, in MB")
    for name in SIZED:
        project = subjects.from_deploy(models.build(name).deploy, 1)
        solver = caffe.get_solver(subjects.write(project))
        statistics = running_statistics(solver.net.graph)
        solver._core.join(WORKERS, statistics, lambda _: None, lambda: None, lambda _: None)
        sizes = [4 * size for size in solver._core.bucket_sizes()]
        table.row(name, f"{sum(sizes):,}", ", ".join(figure(size / 1e6) for size in sizes))


def run(options: argparse.Namespace) -> None:
    _print_bytes()
    invent_data()
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={WORKERS}"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variables = dict.fromkeys(("CAFFE_NUM_THREADS", "OMP_NUM_THREADS", "GLOG_minloglevel"), "1")
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(__file__).parents[1])}
    for name in options.models or ["cifar10/FQReLU-QIP-1"]:
        solver = str(subjects.write(project_of(name, options.batch)))
        arguments = ["-m", __name__, name, solver, *(options.modes or ["eager", "tuned"])]
        subprocess.run([*launch, *arguments], env=os.environ | variables, check=True)


if __name__ == "__main__":
    _work(*sys.argv[1:])
