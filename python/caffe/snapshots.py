"""A solver's snapshots: the weights, and the state that resumes the run bit for bit."""

import tempfile
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from caffe import weights
from caffe._core import Error
from caffe.errors import at_place
from caffe.files import StrPath
from caffe.io import array_to_blobproto
from caffe.logs import log
from caffe.proto import caffe_pb2
from caffe.proto.files import read_binary, write_binary
from caffe.rates import steps_taken

if TYPE_CHECKING:
    from caffe.solver import Solver


class Snapshots:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._folder = Path(f"{prefix}_").parent
        self._own: set[Path] = set()
        self._earlier = self._folder / f"before-{datetime.now():%Y%m%d-%H%M%S-%f}"

    def check_writable(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            raise Error(f"cannot write snapshots to {self._folder}: {error.strerror}") from None

    def save(self, solver: "Solver") -> Path:
        stem = f"{self._prefix}_iter_{solver.iter}"
        model, state_file = Path(f"{stem}.caffemodel"), Path(f"{stem}.solverstate")
        self._keep_other_runs(model, state_file)
        log.info("Snapshotting to binary proto file %s", model)
        solver.net.save(model, solver.param.snapshot_diff)

        state = caffe_pb2.SolverState(
            iter=solver.iter,
            learned_net=str(model),
            history=[array_to_blobproto(blob.data) for blob in solver._core.history()],
            current_step=steps_taken(solver.param, np.array([max(solver.iter - 1, 0)]))[0],
        )
        for index, net in enumerate([solver.net, *solver.test_nets]):
            for layer, (seed, passes) in net._core.cursors().items():
                state.cursor.add(net=index, layer=layer, seed=seed, passes=passes)
        log.info("Snapshotting solver state to binary proto file %s", state_file)
        write_binary(state_file, state)
        return state_file

    def _keep_other_runs(self, *paths: Path) -> None:
        for path in paths:
            if path not in self._own and path.exists():
                self._earlier.mkdir(exist_ok=True)
                path.rename(self._earlier / path.name)
                log.warning("Moved another run's %s to %s", path.name, self._earlier)
            self._own.add(path)


def restore(solver: "Solver", state_file: StrPath) -> None:
    state = read_binary(state_file, caffe_pb2.SolverState())
    with at_place(state_file):
        if not state.learned_net or not state.HasField("iter") or state.iter < 0:
            raise Error(
                "this is not a solver state. To start from a caffemodel, give it as weights"
            )
        history = weights.match_blobs(state.history, solver._core.history())
        # The weights beside the state come first, since the folder may have been moved.
        beside = Path(state_file).with_name(Path(state.learned_net).name)
        solver.net.copy_from(beside if beside.exists() else state.learned_net)
        for index, net in enumerate([solver.net, *solver.test_nets]):
            net._core.set_cursors(
                {c.layer: (c.seed, c.passes) for c in state.cursor if c.net == index}
            )
    weights.assign(history)
    solver._core.iteration = state.iter
