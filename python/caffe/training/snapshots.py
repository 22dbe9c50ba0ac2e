"""A solver's snapshots: the weights, and the state that resumes the run bit for bit."""

import os
import re
import sys
import tempfile
import time
import zlib
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from caffe._core import Blob, DivergedError, Error
from caffe.engine import diagnosis, positions, weights
from caffe.proto import Message, caffe_pb2, wire
from caffe.proto.files import read_binary, write_pieces
from caffe.support.errors import at_place, some_of
from caffe.support.files import StrPath, as_file_name, as_text, folder_for_earlier
from caffe.support.hdf5 import add_array, create_hdf5, is_hdf5, open_hdf5
from caffe.support.logs import log
from caffe.training import saved_positions
from caffe.training.prefix_lock import PrefixLock, lock_prefix
from caffe.training.rates import steps_taken
from caffe.training.workers import Workers

if TYPE_CHECKING:
    from caffe.training.best import Best
    from caffe.training.solver import Solver

_DAMAGED = sys.maxsize, 0  # as an age: it is tried first, so that its damage is reported


class Snapshots:
    def __init__(self, prefix: str, in_hdf5: bool) -> None:
        self.prefix = prefix
        self._folder = Path(f"{prefix}_").parent
        self._run = time.time_ns()
        self._own: set[Path] = set()
        self.best_file = Path(f"{prefix}_best.caffemodel{'.h5' * in_hdf5}")
        self.last_weights = Path()
        self._earlier = folder_for_earlier(Path(f"{prefix}_"))
        self._lock: PrefixLock | None = None
        self._restored = caffe_pb2.SolverState()  # without its history

    def claim(self, solver: "Solver") -> None:
        """Makes sure that snapshots can be written and read again, and that nobody else's are."""
        if self._lock:
            return
        if solver.param.snapshot_format != solver.param.HDF5:
            model = solver.net.serialised()
            sizes = (
                wire.size_of(model) * (1 + solver.param.snapshot_diff),
                sum(4 * blob.count + 64 for blob in _kept_in_state(solver)),
            )
            cursors = 1 << 16
            wire.require_fit(max(sizes) + cursors, "a snapshot", "Set snapshot_format: HDF5")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
            self._lock = lock_prefix(self.prefix)
        except OSError as error:
            raise Error(f"cannot write snapshots to {self._folder}: {error.strerror}") from None
        except ValueError as error:
            raise Error(f"cannot write snapshots to {self.prefix!r}: {error}") from None

    def release(self) -> None:
        self._lock = None

    def save(
        self,
        solver: "Solver",
        tests: list[positions.Position] | None,
        others: Sequence[Mapping[str, bytes]] = (),
    ) -> tuple[Path, Path]:
        """Returns the files of the weights and the state. `tests` are the test nets' places, and
        `others` the layers' states in the other workers."""
        held = self._lock
        self.claim(solver)
        try:
            tests = tests or [positions.of(net.runner) for net in solver.test_nets]
            return self._save(solver, tests, others)
        finally:
            self._lock = held

    def _save(
        self,
        solver: "Solver",
        tests: list[positions.Position],
        others: Sequence[Mapping[str, bytes]],
    ) -> tuple[Path, Path]:
        param = solver.param
        in_hdf5 = param.snapshot_format == param.HDF5
        stem, suffix = f"{self.prefix}_iter_{solver.iter}", ".h5" * in_hdf5
        model, state_file = Path(f"{stem}.caffemodel{suffix}"), Path(f"{stem}.solverstate{suffix}")
        _require_finite(solver)
        self.keep_other_runs(model, state_file)
        kind = "HDF5" if in_hdf5 else "binary proto"
        log.info("Snapshotting to %s file %s", kind, model)
        _save_weights(solver, model)

        step = steps_taken(param, np.array([max(solver.iter - 1, 0)]))[0]
        state = caffe_pb2.SolverState(
            iter=solver.iter, learned_net=as_text(model), current_step=step
        )
        state.run, state.checksum = self._run, _checksum(solver)
        if solver.averages:
            state.averaged = True
        if solver.best:
            state.best.CopyFrom(solver.best.state)
        saved_positions.add(state, [positions.of(solver.net.runner), *tests], others)
        log.info("Snapshotting solver state to %s file %s", kind, state_file)
        history = [blob.read() for blob in _kept_in_state(solver)]
        if in_hdf5:
            _write_hdf5_state(state_file, state, history)
        else:
            write_pieces(state_file, wire.extended(state, "history", map(wire.blob, history)))
        self.last_weights = model
        return model, state_file

    def restore(self, solver: "Solver", state_file: StrPath, strict: bool = False) -> None:
        """If `strict`, the weights have to lie beside the state."""
        state, stored_history = _read_state(state_file)
        with at_place(state_file):
            if not state.learned_net or not state.HasField("iter") or state.iter < 0:
                raise Error(
                    "this is not a solver state. To start from a caffemodel, give it as weights"
                )
            if state.averaged != bool(solver.averages):
                raise Error(
                    f"it was saved {'with' if state.averaged else 'without'} an ema_decay, unlike "
                    "this solver. To start from its weights, give them as weights"
                )
            history = weights.match_blobs(stored_history, _kept_in_state(solver))
            # The weights beside the state come first, since the folder may have been moved.
            written = Path(as_file_name(state.learned_net))
            beside = Path(state_file).parent / written.name
            model = beside if strict or os.path.exists(beside) else written  # noqa: PTH110
            if unfilled := weights.load_weights(model, solver.net.graph):
                raise Error(
                    f"{model} is cut short, or for another net: it lacks {some_of(unfilled)}"
                )
            saved_positions.move_to(state, [solver.net, *solver.test_nets], solver.workers)
            solver.start_averages()
            weights.assign(history)
            if state.HasField("checksum") and state.checksum != _checksum(solver):
                raise Error(
                    f"its values, or those of {model}, are not the ones that were saved. To start "
                    "from weights that you have changed, give them as weights"
                )
        self._own |= {Path(state_file), model}
        self._restored = caffe_pb2.SolverState(
            **{field.name: value for field, value in state.ListFields() if field.name != "history"}
        )
        self._go_on_from(solver, state)
        if solver.best and solver.workers.is_leader:
            self._take_over_best(state_file, solver.best)

    def _go_on_from(self, solver: "Solver", state: Message) -> None:
        solver._core.iteration = state.iter
        self._run = max(self._run, state.run + 1)  # even if this machine's clock is behind
        if solver.best:
            solver.best.restore(state.best)

    def hand_on(self, solver: "Solver", holder: int) -> None:
        """Gives all workers what one has restored, since they need not share a disk."""
        workers, nets = solver.workers, [solver.net, *solver.test_nets]
        if workers.count == 1:
            return
        blobs = [*solver.learnables, *solver.history, *solver.averages]
        workers.broadcast_blobs("restore", blobs, holder)
        content = workers.broadcast("restore", self._restored.SerializeToString(), holder)
        if workers.rank != holder:
            saved_positions.move_to(
                state := caffe_pb2.SolverState.FromString(content), nets, workers
            )
            self._go_on_from(solver, state)
        if not workers.is_leader:
            self.release()
        if (
            best := solver.best
        ):  # the leader's disk decides whether the best weights are still there
            if workers.is_leader and holder:
                self._take_over_best(self.best_file, best)
            best.restore(
                caffe_pb2.BestTest.FromString(
                    workers.broadcast("restore", best.state.SerializeToString())
                )
            )

    def _take_over_best(self, state_file: StrPath, best: "Best") -> None:
        """A file from after the snapshot will be written again. Another run's is not ours."""
        is_ours = Path(state_file).resolve().parent == self._folder.resolve()
        if is_ours and best.state.HasField("value") and self.best_file.exists():
            self._own.add(self.best_file)
        elif best.state.HasField("value"):
            log.warning("%s is missing, so the best weights are sought afresh", self.best_file)
            best.restore(caffe_pb2.BestTest())

    def save_best(self, solver: "Solver") -> None:
        self.claim(solver)
        self.keep_other_runs(self.best_file)
        _save_weights(solver, self.best_file)

    def _listing(self) -> tuple[str, list[Path], list[Path]]:
        """The pattern that starts a snapshot's name, all files in the folder, and our states."""
        name = re.escape(Path(f"{self.prefix}_").name) + r"iter_\d+\."
        files = sorted(self._folder.iterdir()) if self._folder.is_dir() else []
        states = [file for file in files if re.fullmatch(rf"{name}solverstate(\.h5)?", file.name)]
        return name, files, states

    def holder_of_newest(self, workers: Workers) -> int:
        """A restart may give the lead to a machine that has none of the snapshots."""
        if workers.count == 1:
            return 0
        states = self._listing()[2] if workers.is_first_on_machine else []
        ages = (age if age != _DAMAGED else (-1, 0) for age in map(_age, states))
        newest = workers.gather("resume", max(ages, default=(-2, 0)))
        return newest.index(max(newest))

    def restore_newest(self, solver: "Solver") -> Path | None:
        name, files, states = self._listing()
        if files and os.access(self._folder, os.W_OK):
            self.claim(solver)  # or an unfinished file could be a live run's
        for file in files if self._lock else ():
            if re.fullmatch(rf"\.{name}.*\.partial", file.name):  # from a process that was killed
                file.unlink(missing_ok=True)
        for file in sorted(states, key=_age, reverse=True):
            try:
                self.restore(solver, file, strict=True)
            except Error as error:
                log.warning("Passing over a snapshot: %s", error)
            else:
                return file
        if states:
            raise Error(
                f"none of the {len(states)} snapshots in {self._folder} can be resumed. Move them "
                "away to start afresh"
            )
        return None

    def keep_other_runs(self, *paths: Path) -> None:
        for path in paths:
            if path not in self._own and path.exists():
                self._earlier.mkdir(exist_ok=True)
                path.rename(self._earlier / path.name)
                log.warning("Moved another run's %s to %s", path.name, self._earlier)
            self._own.add(path)


def _kept_in_state(solver: "Solver") -> list[Blob]:
    """Where the caffemodel has the average, the state has the weights themselves."""
    return [*solver.history, *(solver.learnables if solver.averages else ())]


def _save_weights(solver: "Solver", file: Path) -> None:
    net, in_hdf5 = solver.net, solver.param.snapshot_format == solver.param.HDF5
    with solver.averaged():
        (net.save_hdf5 if in_hdf5 else net.save)(file, solver.param.snapshot_diff)


def _write_hdf5_state(path: Path, state: Message, history: list[NDArray[np.float32]]) -> None:
    with create_hdf5(path) as file:
        file["iter"], file["current_step"] = np.array(
            [[state.iter], [state.current_step]], np.int32
        )
        file["learned_net"] = np.bytes_(state.learned_net.encode() + b"\0")
        group = file.create_group("history")
        for index, values in enumerate(history):
            add_array(group, str(index), values)
        file["cursors"] = np.frombuffer(state.SerializeToString(), np.uint8)  # and our other fields


def _read_state(
    path: StrPath, with_history: bool = True
) -> tuple[Message, Sequence[weights.Stored | None]]:
    state = caffe_pb2.SolverState()
    if not is_hdf5(path):
        read_binary(path, state)
        with at_place(path):
            return state, list(map(weights.Stored.of, state.history if with_history else ()))
    with open_hdf5(path) as file:
        if "iter" not in file:
            return state, []
        state.ParseFromString(np.asarray(file.get("cursors", [])).tobytes())
        state.iter = np.asarray(file["iter"]).item()
        state.learned_net = bytes(file["learned_net"][()]).decode()
        return state, weights.numbered_arrays(file["history"]) if with_history else []


def _age(path: Path) -> tuple[int, int]:
    """Greater for a later run, and then for a later iteration."""
    try:
        state = _read_state(path, with_history=False)[0]
    except Error:
        return _DAMAGED
    return state.run, state.iter


def _checksum(solver: "Solver") -> int:
    total = 0
    for blob in chain(*solver.net.params.values(), solver.history, solver.averages):
        total = zlib.crc32(blob.read().reshape(-1).data, total)
    return total


def _require_finite(solver: "Solver") -> None:
    """The loss shows a bad update only in the next iteration, which would be too late."""
    layer = next(diagnosis.layers_with_bad_weights(solver.net.graph), None)
    if layer is not None or not all(np.isfinite(blob.read()).all() for blob in solver.history):
        what = "the last update is" if layer is None else f'the weights of layer "{layer}" are'
        raise DivergedError(
            f"training diverged before iteration {solver.iter}: {what} not finite, so no snapshot "
            "was written"
        )
