"""A solver's snapshots: the weights, and the state that resumes the run bit for bit."""

import tempfile
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from caffe import weights
from caffe._core import Error
from caffe.errors import at_place
from caffe.files import StrPath
from caffe.hdf5 import create_hdf5, is_hdf5, open_hdf5
from caffe.logs import log
from caffe.proto import Message, caffe_pb2
from caffe.proto.arrays import array_to_blobproto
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

    def save(self, solver: "Solver") -> tuple[Path, Path]:
        """Returns the files of the weights and the state."""
        param = solver.param
        in_hdf5 = param.snapshot_format == param.HDF5
        stem, suffix = f"{self._prefix}_iter_{solver.iter}", ".h5" * in_hdf5
        model, state_file = Path(f"{stem}.caffemodel{suffix}"), Path(f"{stem}.solverstate{suffix}")
        self._keep_other_runs(model, state_file)
        kind = "HDF5" if in_hdf5 else "binary proto"
        log.info("Snapshotting to %s file %s", kind, model)
        (solver.net.save_hdf5 if in_hdf5 else solver.net.save)(model, param.snapshot_diff)

        step = steps_taken(param, np.array([max(solver.iter - 1, 0)]))[0]
        state = caffe_pb2.SolverState(iter=solver.iter, learned_net=str(model), current_step=step)
        for index, net in enumerate([solver.net, *solver.test_nets]):
            for layer, (seed, passes) in net._cursors().items():
                state.cursor.add(net=index, layer=layer, seed=seed, passes=passes)
        log.info("Snapshotting solver state to %s file %s", kind, state_file)
        history = [blob.data for blob in solver._core.history()]
        if in_hdf5:
            _write_hdf5_state(state_file, state, history)
        else:
            state.history.extend(map(array_to_blobproto, history))
            write_binary(state_file, state)
        return model, state_file

    def _keep_other_runs(self, *paths: Path) -> None:
        for path in paths:
            if path not in self._own and path.exists():
                self._earlier.mkdir(exist_ok=True)
                path.rename(self._earlier / path.name)
                log.warning("Moved another run's %s to %s", path.name, self._earlier)
            self._own.add(path)


def _write_hdf5_state(path: Path, state: Message, history: list[NDArray[np.float32]]) -> None:
    with create_hdf5(path) as file:
        file["iter"], file["current_step"] = np.array(
            [[state.iter], [state.current_step]], np.int32
        )
        file["learned_net"] = np.bytes_(state.learned_net.encode() + b"\0")
        group = file.create_group("history")
        for index, values in enumerate(history):
            group[str(index)] = values
        file["cursors"] = np.frombuffer(
            caffe_pb2.SolverState(cursor=state.cursor).SerializeToString(), np.uint8
        )


def _read_state(path: StrPath) -> tuple[Message, Sequence[weights.Stored | None]]:
    state = caffe_pb2.SolverState()
    if not is_hdf5(path):
        read_binary(path, state)
        with at_place(path):
            return state, list(map(weights.Stored.of, state.history))
    with open_hdf5(path) as file:
        if "iter" not in file:
            return state, []
        state.ParseFromString(np.asarray(file.get("cursors", [])).tobytes())
        state.iter, state.learned_net = (
            np.asarray(file["iter"]).item(),
            bytes(file["learned_net"][()]).decode(),
        )
        return state, weights.numbered_arrays(file["history"])


def restore(solver: "Solver", state_file: StrPath) -> None:
    state, stored_history = _read_state(state_file)
    with at_place(state_file):
        if not state.learned_net or not state.HasField("iter") or state.iter < 0:
            raise Error(
                "this is not a solver state. To start from a caffemodel, give it as weights"
            )
        history = weights.match_blobs(stored_history, solver._core.history())
        # The weights beside the state come first, since the folder may have been moved.
        beside = Path(state_file).with_name(Path(state.learned_net).name)
        solver.net.copy_from(beside if beside.exists() else state.learned_net)
        for index, net in enumerate([solver.net, *solver.test_nets]):
            net._set_cursors({c.layer: (c.seed, c.passes) for c in state.cursor if c.net == index})
    weights.assign(history)
    solver._core.iteration = state.iter
