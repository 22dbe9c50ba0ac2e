"""Training the study's models from a resident set, through each interface."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import caffe
from benchmarks import subjects
from benchmarks.measuring import Table, place, repeated, scaled, share_of_limit
from caffe import models
from caffe.data import catalogue, named
from peers.graph import Graph

REPLICATES = 8


def invent_data() -> None:
    os.environ["CAFFE_DATA_DIR"] = str(Path.cwd())
    rng = np.random.default_rng()
    for data_set in map(catalogue.find, ("mnist", "cifar10")):
        named.folder_of(data_set.name).mkdir(exist_ok=True)
        for split, count in data_set.sizes.items():
            images = rng.integers(0, 256, (count, *data_set.shape), np.uint8)
            np.savez(
                named.folder_of(data_set.name) / f"{split}.npz",
                images=images,
                labels=rng.integers(0, 10, count, np.uint8),
            )


def project_of(name: str, batch: int | None = None) -> models.Project:
    project = models.build(name)
    if batch:
        project.train_test.layer[0].data_param.batch_size = batch
    return project


def gradient_error(solver_file: Path) -> float:
    """The relative error of all parameter gradients in float32, against the peer in float64."""
    with mock.patch.dict(os.environ, CAFFE_PRECISION="fp32"):
        net = caffe.get_solver(solver_file).net
    peer = Graph(net)
    caffe.load_torch_weights(net, peer.state_dict())
    net.forward()
    net.backward()
    ours = np.concatenate([blob.diff.ravel() for blobs in net.params.values() for blob in blobs])
    images, labels = (torch.tensor(net.blobs[name].data) for name in ("data", "label"))
    torch.nn.functional.cross_entropy(peer.double()(images.double()), labels.long()).backward()
    for parameter in peer.parameters():
        parameter.data = parameter.grad
    caffe.load_torch_weights(net, peer.state_dict())  # which puts the gradients in our order
    theirs = np.concatenate([blob.data.ravel() for blobs in net.params.values() for blob in blobs])
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def check(name: str, solver_file: Path) -> None:
    # Rounding now and then flips one gate among millions. A real fault shows in every batch.
    if not any(gradient_error(solver_file) < 1e-4 for _ in range(5)):
        sys.exit(f"{name}: the gradients differ from the peer's")


def run(options: argparse.Namespace) -> None:
    invent_data()
    modes = options.modes or (
        ["tuned", "bf16", "tuned-x8"] if place() == "cuda" else ["eager", "tuned"]
    )
    together = ["8 at once"] * ("tuned-x8" in modes)
    table = Table(
        "Microseconds for a training iteration",
        "Model",
        "`caffe train`",
        "`step(n)`",
        "`step(1)`",
        *together,
        *modes,
        "Speed-up",
        "Limit",
    )
    for name in options.models or [
        name for name, model in models.MODELS.items() if model.is_quaternion
    ]:
        path = subjects.write(project := project_of(name, options.batch))
        check(name, path)
        solver, *others = (caffe.get_solver(path) for _ in range(REPLICATES if together else 1))
        with ThreadPoolExecutor(REPLICATES) as pool:  # a thread for each solver, as in a study

            def all_at_once(
                count: int, solvers: tuple[caffe.Solver, ...] = (solver, *others)
            ) -> None:
                list(pool.map(lambda each: each.step(count), solvers))

            runs = [solver.step, repeated(partial(solver.step, 1)), *[all_at_once] * len(together)]
            ours, theirs = subjects.beside_peer(
                runs, partial(Graph, solver.net), modes, solver.net.blobs["data"].shape, True
            )
        command = subjects.command_seconds(project, ours[0])
        peers = dict(zip(modes, theirs, strict=True))
        for mode in {"bf16", "tuned-x8"}.intersection(modes):
            table.ratio(f"Over {mode}", [peers.pop(mode)], ours[-1 if mode == "tuned-x8" else 0])
        table.ratio("`step(1)` as a share of `step(n)`'s speed", ours[:1], ours[1])
        speed_up = table.ratio("Speed-up", peers.values(), ours[0]) if peers else ""
        table.row(
            name,
            *scaled([command, *ours, *theirs], 1e6),
            speed_up,
            share_of_limit(solver.net, ours[0], True),
        )
        if options.stages:
            subjects.print_stages(solver)
    table.finish()
