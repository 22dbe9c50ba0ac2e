"""Any Caffe net as a module."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from google.protobuf import text_format
from torch import Tensor, nn

from caffe import _core
from caffe._core import Error
from caffe.engine import device
from caffe.engine import weights as stored
from caffe.engine.description import Description
from caffe.engine.graph import Node
from caffe.engine.net import TEST, TRAIN
from caffe.engine.net import Net as CaffeNet
from caffe.engine.net_source import NetSource, description_of
from caffe.export.torch_weights import torch_weights_of
from caffe.nn.calling import call
from caffe.nn.recipe import STATISTIC, Recipe
from caffe.proto import caffe_pb2
from caffe.support.errors import ArgumentError
from caffe.support.files import StrPath

_SOURCES = ("Data", "ImageData", "HDF5Data", "MemoryData", "Input")


def _key(layer: str) -> str:
    """A module's name has no dots, and is no attribute of its parent."""
    key = layer.replace(".", "_")
    return f"{key}_" if not key or hasattr(nn.ModuleDict(), key) else key


class _Blobs(nn.Module):  # type: ignore[misc]
    """A layer's parameters, and the statistics that it updates itself, by their numbers."""

    def __len__(self) -> int:
        return len(self._parameters) + len(self._buffers)

    def __getitem__(self, index: int) -> Tensor:
        return getattr(self, str(range(len(self))[index]))


class _Phase:
    """What the module computes in one phase. The net's data layers become inputs."""

    def __init__(self, net: CaffeNet) -> None:
        param = caffe_pb2.NetParameter(name=net.name)
        self.inputs: list[str] = []
        self.blobs: list[tuple[str, int]] = []
        forms = []
        for node in net.graph.nodes:
            _refuse_unfit(net, node)
            layer = param.layer.add()
            if node.type in _SOURCES:
                self.inputs += node.param.top
                shapes = [{"dim": net.graph.blobs[top].shape} for top in node.top]
                layer.MergeFrom(
                    caffe_pb2.LayerParameter(
                        name=node.name,
                        type="Input",
                        top=node.param.top,
                        input_param={"shape": shapes},
                    )
                )
                continue
            layer.CopyFrom(node.param)
            for field in ("blobs", "include", "exclude"):
                layer.ClearField(field)
            for i, is_statistic in enumerate(_statistics(net, node)):
                if not node.borrowed[i]:
                    self.blobs.append((_key(node.name), i))
                    forms.append(STATISTIC if is_statistic else 1)
        self.outputs = net.outputs
        self.recipe = Recipe(
            text_format.MessageToString(param, as_one_line=True),
            (1,) * len(self.inputs),
            tuple(forms),
            (1,) * len(self.outputs),
            training=net.graph.phase == TRAIN,
            draws=any(net.graph.nodes[i].type not in _SOURCES for i in net.runner.core.cursors()),
        )


def _refuse_unfit(net: CaffeNet, node: Node) -> None:
    if node.index in net.runner.python_steps and node.type not in _SOURCES:
        raise Error(f"{node.place}: it runs in Python, so it cannot be part of a module")
    if node.sizes_vary:
        raise Error(f"{node.place}: its sizes depend on the data, so it cannot be part of a module")


def _statistics(net: CaffeNet, node: Node) -> list[bool]:
    count = _core.count_statistics(net.runner.core, node.index)
    return [i + count >= len(node.blobs) for i in range(len(node.blobs))]


def _open(description: Description, phase: int, level: int | None, stages: Any) -> CaffeNet:
    """PyTorch's generator seeds the fillers."""
    seed = int(torch.randint(1 << 62, (), device="cpu"))
    with device.using(_core.cpu_backend()):
        return CaffeNet.from_description(description, description.state(phase, level, stages), seed)


class Net(nn.Module):  # type: ignore[misc]
    """A Caffe net, in Caffe's channel order. train() and eval() choose its phase.

    It takes a tensor of any size for each name in `inputs`, and returns its one output, or a dict
    of them. `params[layer][i]` are its weights.
    """

    def __init__(
        self,
        prototxt: NetSource,
        weights: StrPath | None = None,
        *,
        level: int | None = None,
        stages: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        description, stages = description_of(prototxt), list(stages or ())
        nets = [_open(description, phase, level, stages) for phase in (TRAIN, TEST)]
        nets[1].share_with(nets[0])
        self._phases = [_Phase(net) for net in nets]
        self._layers: dict[str, str] = {}  # by key
        self.params = nn.ModuleDict()
        shared: dict[str, Tensor] = {}
        for net in nets:
            if weights is not None and not net.params.keys() <= set(self._layers.values()):
                net.copy_from(weights)
            for node in net.graph.nodes:
                if node.blobs and self._layers.setdefault(_key(node.name), node.name) != node.name:
                    raise Error(f'{node.place}: another layer is also called "{_key(node.name)}"')
                if node.blobs and _key(node.name) not in self.params:
                    self.params[_key(node.name)] = self._blobs_of(net, node, shared)

    @staticmethod
    def _blobs_of(net: CaffeNet, node: Node, shared: dict[str, Tensor]) -> _Blobs:
        blobs, names = _Blobs(), {i: spec.name for i, spec in enumerate(node.param.param)}
        for i, is_statistic in enumerate(_statistics(net, node)):
            tensor = torch.tensor(node.blobs[i].read())
            tensor = tensor if is_statistic else nn.Parameter(tensor, node.learns[i])
            tensor = shared.setdefault(names[i], tensor) if names.get(i) else tensor
            (blobs.register_buffer if is_statistic else blobs.register_parameter)(str(i), tensor)
        return blobs

    @property
    def _phase(self) -> _Phase:
        return self._phases[0 if self.training else 1]

    @property
    def inputs(self) -> list[str]:
        return self._phase.inputs

    @property
    def outputs(self) -> list[str]:
        return self._phase.outputs

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor | dict[str, Tensor]:
        phase = self._phase
        if len(inputs) > len(phase.inputs) or set(named) != set(phase.inputs[len(inputs) :]):
            raise ArgumentError(
                f"the net takes {', '.join(phase.inputs)}, but was given {len(inputs)} by position "
                f"and {', '.join(named) or 'none'} by name"
            )
        given = [*inputs, *[named[name] for name in phase.inputs[len(inputs) :]]]
        # Caffe keeps labels as floats.
        given = [x if x.is_floating_point() or x.is_complex() else x.float() for x in given]
        weights = [getattr(self.params[key], str(i)) for key, i in phase.blobs]
        outputs = call(phase.recipe, given, weights)
        return outputs[0] if len(outputs) == 1 else dict(zip(phase.outputs, outputs, strict=True))

    def to_caffe(self) -> CaffeNet:
        """A caffe.Net in the current phase, with a copy of the weights."""
        param = text_format.Parse(self._phase.recipe.net, caffe_pb2.NetParameter())
        net = CaffeNet(param, TRAIN if self.training else TEST)
        stored.assign(
            [
                (net.params[self._layers[key]][i], self.params[key][i].float().numpy(force=True))
                for key, i in self._phase.blobs
            ]
        )
        return net

    def save(self, path: StrPath) -> None:
        """Write the weights as a caffemodel."""
        self.to_caffe().save(path)


def load_from_net(model: Any, net: CaffeNet, names: Mapping[str, str] | None = None) -> None:
    """Give a PyTorch model a net's weights: the reverse of caffe.load_torch_weights."""
    like = {key: tensor.numpy(force=True) for key, tensor in model.state_dict().items()}
    state = torch_weights_of(net, like, names)
    model.load_state_dict({key: torch.as_tensor(values) for key, values in state.items()})
