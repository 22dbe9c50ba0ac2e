"""A solverstate's two formats, and its age."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffe._core import Error
from caffe.engine import weights
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import read_binary
from caffe.support.errors import at_place
from caffe.support.files import StrPath
from caffe.support.hdf5 import add_array, create_hdf5, is_hdf5, open_hdf5

DAMAGED = sys.maxsize, 0  # as an age: it is tried first, so that its damage is reported


def write_hdf5_state(path: Path, state: Message, history: list[NDArray[np.float32]]) -> None:
    with create_hdf5(path) as file:
        file["iter"], file["current_step"] = np.array(
            [[state.iter], [state.current_step]], np.int32
        )
        file["learned_net"] = np.bytes_(state.learned_net.encode() + b"\0")
        group = file.create_group("history")
        for index, values in enumerate(history):
            add_array(group, str(index), values)
        file["cursors"] = np.frombuffer(state.SerializeToString(), np.uint8)  # and our other fields


def read_state(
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


def age_of(path: Path) -> tuple[int, int]:
    """Greater for a later run, and then for a later iteration."""
    try:
        state = read_state(path, with_history=False)[0]
    except Error:
        return DAMAGED
    return state.run, state.iter
