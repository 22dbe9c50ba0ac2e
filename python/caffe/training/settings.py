"""Reads and checks a solver file, and finds the nets that it names."""

from dataclasses import dataclass
from pathlib import Path

from caffe._core import Error
from caffe.engine.description import Description
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block, read_text
from caffe.proto.upgrade import SOLVER_TYPES, upgrade_solver
from caffe.support.errors import at_place, suggestion
from caffe.support.files import StrPath, as_file_name
from caffe.training.rates import check_policy


@dataclass
class SolverSettings:
    param: Message
    origin: Block

    @staticmethod
    def read(path: StrPath, solver_type: str | None = None) -> "SolverSettings":
        param = caffe_pb2.SolverParameter()
        settings = SolverSettings(param, read_text(path, param))
        with at_place(path):
            upgrade_solver(param)
            if solver_type and param.HasField("type") and param.type != solver_type:
                raise Error(f"its type is {param.type}, not {solver_type}. Open it with get_solver")
            param.type = solver_type or param.type
            check_solver(param)
        return settings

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

    def train_net(self) -> tuple[Description, Message]:
        nets = self._nets("net", "net_param", "train_net", "train_net_param")
        if len(nets) != 1:
            raise Error(f"{self.origin}: give one of net, net_param, train_net and train_net_param")
        return nets[0], _state(caffe_pb2.TRAIN, nets[0], self.param.train_state)

    def test_nets(self) -> list[tuple[Description, Message]]:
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


def _state(phase: int, net: Description, stated: Message) -> Message:
    state = caffe_pb2.NetState(phase=phase)
    state.MergeFrom(net.param.state)
    state.MergeFrom(stated)
    return state


def check_solver(param: Message) -> None:
    if param.type not in SOLVER_TYPES:
        hint = suggestion(param.type, SOLVER_TYPES) or f". The types are {', '.join(SOLVER_TYPES)}"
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
    for name, bound in (least | {"test_interval": min(len(param.test_iter), 1)}).items():
        if getattr(param, name) < bound:
            raise Error(f"{name} must be at least {bound}, not {getattr(param, name)}")
    if min(param.test_iter, default=1) < 1:
        raise Error("test_iter must be at least 1")
