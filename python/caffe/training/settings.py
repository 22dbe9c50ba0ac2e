"""Reads and checks a solver file, and finds the nets that it names."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from caffe._core import Error
from caffe.engine.description import Description
from caffe.engine.net_source import NetSource, description_of
from caffe.net_spec import assign_all
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block, read_text
from caffe.proto.upgrade import SOLVER_TYPES, upgrade_solver
from caffe.support.errors import at_place, suggestion
from caffe.support.files import as_file_name, as_text
from caffe.training.rates import check_policy
from caffe.training.validation import hold_out

SolverSource: TypeAlias = NetSource | None

TYPES = (*SOLVER_TYPES, "AdamW")

Stated = tuple[Description, Message]


def set_fields(param: Message, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if name in param.DESCRIPTOR.fields_by_name:
            param.ClearField(name)
        if isinstance(value, os.PathLike):
            value = as_text(value)
        if name in ("net", "train_net", "test_net") and not isinstance(value, str | list):
            param.MergeFrom(type(param)(**{f"{name}_param": _in_field(name, value)}))
        elif value is not None and (name, value) != ("keep_best", False):
            assign_all(param, {name: "" if (name, value) == ("keep_best", True) else value})


def _in_field(name: str, net: NetSource) -> Message:
    param = description_of(net).param
    return [param] if name == "test_net" else param


@dataclass
class SolverSettings:
    param: Message
    origin: Block

    @staticmethod
    def read(
        source: SolverSource, solver_type: str | None = None, **fields: Any
    ) -> "SolverSettings":
        """`fields` replace the source's. A net as the source gets a fixed rate."""
        param, origin = caffe_pb2.SolverParameter(), Block("solver")
        if is_file := isinstance(source, str | os.PathLike):
            origin = read_text(source, param)
        elif isinstance(source, caffe_pb2.SolverParameter):
            param.CopyFrom(source)
        else:
            fields = {"lr_policy": "fixed"} | ({} if source is None else {"net": source}) | fields
        with at_place(origin):
            set_fields(param, fields)
            upgrade_solver(param)
            if solver_type and param.HasField("type") and param.type != solver_type:
                raise Error(f"its type is {param.type}, not {solver_type}. Open it with get_solver")
            param.type = solver_type or param.type
            if not (is_file or param.snapshot_prefix or param.HasField("snapshot_after_train")):
                param.snapshot_after_train = False  # it has no place for files
            check_solver(param)
        return SolverSettings(param, origin)

    def path(self, written: str) -> Path:
        if self.param.paths_from_solver_folder:
            return Path(as_file_name(self.origin.file)).parent / as_file_name(written)
        return Path(as_file_name(written))

    def snapshot_prefix(self) -> str:
        solver, written = Path(as_file_name(self.origin.file)), self.param.snapshot_prefix
        if not written:
            return str(solver.with_suffix(""))
        prefix = self.path(written)
        return str(prefix / solver.stem if written.endswith("/") or prefix.is_dir() else prefix)

    def weight_files(self) -> list[Path]:
        return [
            self.path(name.strip()) for entry in self.param.weights for name in entry.split(",")
        ]

    def nets(self) -> tuple[Stated, list[Stated]]:
        """The training net and the test nets, of which that for validation comes first."""
        training, tests = self._train_net(), self._test_nets()
        if self.param.validation:
            like, state = tests[0] if tests else (training[0], _state(caffe_pb2.TEST, training[0]))
            training = description_of(training[0].param, training[0].origin), training[1]
            tests.insert(0, (hold_out(*training, self.param.validation, like), state))
        return training, tests

    def _train_net(self) -> Stated:
        nets = self._nets("net", "net_param", "train_net", "train_net_param")
        if len(nets) != 1:
            raise Error(f"{self.origin}: give one of net, net_param, train_net and train_net_param")
        return nets[0], _state(caffe_pb2.TRAIN, nets[0], self.param.train_state)

    def _test_nets(self) -> list[Stated]:
        param, wanted = self.param, len(self.param.test_iter)
        nets = self._nets("test_net_param", "test_net")
        if wanted > len(nets):
            nets += self._nets("net", "net_param") * (wanted - len(nets))
        if len(nets) != wanted:
            raise Error(f"{self.origin}: there are {wanted} test_iter for {len(nets)} test nets")
        states = list(param.test_state) or [caffe_pb2.NetState()] * wanted
        if len(states) != wanted:
            raise Error(f"{self.origin}: there are {len(states)} test_state for {wanted} test nets")
        return [(n, _state(caffe_pb2.TEST, n, s)) for n, s in zip(nets, states, strict=True)]

    def _nets(self, *names: str) -> list[Description]:
        present = {field.name: (field, value) for field, value in self.param.ListFields()}
        nets = []
        for field, value in (present[name] for name in names if name in present):
            for index, item in enumerate(value if field.is_repeated else [value]):
                if field.message_type:
                    nets.append(Description(item, self.origin.child(field.name, index)))
                elif self.path(item).exists():
                    nets.append(Description.read(self.path(item)))
                else:
                    raise Error(
                        f"{self.origin}: {field.name} {self.path(item).absolute()} does not exist"
                    )
        return nets


def _state(phase: int, net: Description, stated: Message = None) -> Message:
    state = caffe_pb2.NetState(phase=phase)
    state.MergeFrom(net.param.state)
    state.MergeFrom(stated or caffe_pb2.NetState())
    return state


def check_solver(param: Message) -> None:
    """It also gives AdamW its usual momentum."""
    if param.type == "AdamW" and not param.HasField("momentum"):
        param.momentum = 0.9
    if param.type not in TYPES:
        hint = suggestion(param.type, TYPES) or f". The types are {', '.join(TYPES)}"
        raise Error(f'unknown solver type "{param.type}"{hint}')
    if param.type in ("AdaGrad", "RMSProp") and param.momentum:
        raise Error(f"{param.type} takes no momentum")
    if not 0 <= param.rms_decay < 1 and param.type == "RMSProp":
        raise Error("rms_decay must be at least 0 and below 1")
    if param.regularization_type not in ("L1", "L2"):
        raise Error(f'regularization_type is "{param.regularization_type}", not "L1" or "L2"')
    if not param.HasField("base_lr"):
        raise Error("base_lr is missing")
    check_policy(param)
    least = {"iter_size": 1, "average_loss": 1, "display": 0, "snapshot": 0, "max_iter": 0}
    has_tests = bool(param.test_iter or param.validation)
    for name in ("ema_decay", "validation"):
        if not 0 <= getattr(param, name) < 1:
            raise Error(f"{name} must be at least 0 and below 1, not {getattr(param, name):g}")
    if (param.HasField("keep_best") or param.patience) and not has_tests:
        raise Error("keep_best and patience need a test net, or validation")
    for name, bound in (least | {"test_interval": int(has_tests)}).items():
        if getattr(param, name) < bound:
            raise Error(f"{name} must be at least {bound}, not {getattr(param, name)}")
    if min(param.test_iter, default=0) < 0:
        raise Error("test_iter must be at least 1, or 0 for each record once")
