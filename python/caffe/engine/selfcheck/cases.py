"""A case is a few layers with made-up inputs. A family's cases run side by side in one net, so that
their steps share launches and there is little to compile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffe import _core
from caffe.data import sources
from caffe.data.arrays import ArraySet
from caffe.data.readers import ArrayReader
from caffe.engine import device
from caffe.engine.description import Description
from caffe.engine.net import TRAIN, Net
from caffe.net_spec import NetSpec, Top, to_proto
from caffe.net_spec import layers as L
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import Block
from caffe.proto.params import to_params

Results = dict[str, NDArray[np.float32]]  # by what they are, such as "output 0"


@dataclass(frozen=True)
class Labels:
    """A bottom of whole numbers below `classes`."""

    shape: tuple[int, ...]
    classes: int


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[..., Any]  # from the bottoms to one top or several
    bottoms: Sequence[tuple[int, ...] | Labels] = ()
    # Whole inputs and weights, with half a unit of bias, make sums exact even in TF32 and keep them
    # off a gate's kink, where the gradient jumps.
    whole: bool = False
    positive: bool = False
    backward: bool = True
    # A pass is cut after such a layer, so it needs a family of its own with nothing after it.
    sizes_vary: bool = False


@dataclass
class Run:
    results: dict[str, Results] = field(default_factory=dict)  # by case
    kernels: dict[str, list[_core.Kernel]] = field(default_factory=dict)


def _open(param: Message, backend: _core.Backend, planned: bool) -> Net:
    description = Description(param, Block("the self-check"))
    with device.using(backend):
        return Net.from_description(
            description, description.state(TRAIN, None, None), 0, planned=planned
        )


def _unchanged(top: Top) -> Any:
    """Lets the plan give its own layout to the blob on one side."""
    return L.ReLU(top, negative_slope=1)


def _describe(cases: Sequence[Case]) -> Message:
    """Every layer's and blob's name starts with its case's number and a slash."""
    whole = caffe_pb2.NetParameter(force_backward=any(case.backward for case in cases))
    for number, case in enumerate(cases):
        spec, bottoms = NetSpec(), []
        for i, bottom in enumerate(case.bottoms):
            shape = bottom.shape if isinstance(bottom, Labels) else bottom
            spec[f"input {i}"] = top = L.Input(shape={"dim": list(shape)})
            bottoms.append(top if isinstance(bottom, Labels) else _unchanged(top))
        tops = case.build(*bottoms)
        for i, top in enumerate([tops] if isinstance(tops, Top) else tops):
            spec[f"output {i}"] = top if case.sizes_vary else _unchanged(top)
        for layer in spec.to_proto().layer:
            layer.name = f"{number}/{layer.name}"
            for names in (layer.bottom, layer.top):
                names[:] = [f"{number}/{name}" for name in names]
            if layer.type.endswith("Loss"):
                layer.loss_weight.append(0)  # its gradient comes from the layer after it
            whole.layer.append(layer)
    return whole


def _fill(net: Net, cases: Sequence[Case]) -> None:
    random = np.random.default_rng(0)

    def draw(name: str, shape: tuple[int, ...], offset: float = 0) -> NDArray[Any]:
        case = cases[int(name.partition("/")[0])]
        if case.whole:
            return random.integers(-1, 2, shape) + offset
        return random.uniform(0.5 if case.positive else -1, 1, shape)

    for number, case in enumerate(cases):
        for i, bottom in enumerate(case.bottoms):
            view = net.blobs[name := f"{number}/input {i}"].data
            if isinstance(bottom, Labels):
                view[...] = random.integers(bottom.classes, size=view.shape)
            else:
                view[...] = draw(name, view.shape)
    for name, blobs in net.params.items():
        for blob in blobs:
            blob.data[...] = draw(name, blob.shape, 0.5 * (len(blob.shape) == 1))
    for name in net.outputs:
        net.blobs[name].diff[...] = draw(name, net.blobs[name].shape)


def record_cases(cases: Sequence[Case], backend: _core.Backend) -> _core.Explanation:
    """Plans and compiles both passes, on a backend that need not be able to run them."""
    net = _open(_describe(cases), backend, True)
    net.runner.forward()
    net.runner.backward()
    return net.runner.core.explain()


def run_cases(cases: Sequence[Case], backend: _core.Backend, planned: bool) -> Run:
    """One forward and one backward pass."""
    net = _open(_describe(cases), backend, planned)
    _fill(net, cases)
    net.runner.forward()
    net.runner.backward()

    run = Run({case.name: {} for case in cases}, {case.name: [] for case in cases})

    def keep(name: str, what: str, values: NDArray[np.float32]) -> None:
        number, _, own = name.partition("/")
        run.results[cases[int(number)].name][what.format(own)] = values

    for name in net.outputs:
        keep(name, "{}", net.blobs[name].data)
    for name in net.inputs:
        keep(name, "gradient of {}", net.blobs[name].diff)
    for name, blobs in net.params.items():
        for i, blob in enumerate(blobs):
            keep(name, f"blob {i} of {{}}", blob.data)
            keep(name, f"gradient of blob {i} of {{}}", blob.diff)
    for kernel in net.runner.core.explain().kernels:
        run.kernels[cases[int(kernel.step.partition("/")[0])].name].append(kernel)
    return run


def _source(backend: _core.Backend, name: str, *arrays: NDArray[Any]) -> tuple[str, object]:
    """With the records, which last as long as they are held."""
    records = sources.records_of(ArrayReader(name, ArraySet(list(arrays))))
    sources.resident[sources.sharing_key(source := f"the self-check's {name}", backend)] = records
    return source, records


def run_augmentation(backend: _core.Backend, planned: bool) -> Run:
    """A batch of jittered, erased and mixed images, and one of images with masks and vectors."""
    random, run = np.random.default_rng(0), Run()
    images = random.integers(256, size=(9, 3, 37, 35), dtype=np.uint8)
    jitter = {"brightness": 0.3, "contrast": 0.3, "saturation": 0.3, "hue": 0.2}
    blend = {"erase_probability": 0.7, "mixup_alpha": 0.5, "cutmix_alpha": 1}
    for name, transform, shapes in (
        ("augmented images", jitter | blend, [(9,)]),
        ("images with targets", {"crop_size": 33, "mirror": True}, [(9, 37, 35), (9, 5)]),
    ):
        source, _held = _source(backend, name, images, *map(random.random, shapes))
        tops = L.Data(source=source, batch_size=7, transform_param=transform, ntop=1 + len(shapes))
        net = _open(to_proto(*tops), backend, planned)
        run.results[name] = {top: values.copy() for top, values in net.forward().items()}
        run.kernels[name] = net.runner.core.explain().kernels
    return run


def run_solvers(backend: _core.Backend, planned: bool) -> Run:
    """A few iterations of each rule, on shuffled, cropped and mirrored images."""
    random = np.random.default_rng(0)
    images = random.integers(256, size=(9, 3, 7, 6), dtype=np.uint8)
    source, _held = _source(backend, "images", images, random.integers(4, size=9))

    spec = NetSpec()
    transform = {
        "crop_size": 5,
        "pad": 1,
        "mirror": True,
        "mean_value": [9, 99, 199],
        "scale": 0.01,
    }
    spec.images, spec.labels = L.Data(
        source=source, batch_size=4, shuffle=True, transform_param=transform, ntop=2
    )
    spec.scaled = L.Scale(spec.images, num_axes=-1, filler={"type": "gaussian"})
    spec.loss = L.Reduction(spec.scaled, operation="SUMSQ", coeff=0.01, loss_weight=1)
    spec.sum = L.Reduction(spec.labels)

    run = Run()
    for rule in ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "AdamW"):
        settings = caffe_pb2.SolverParameter(
            type=rule, momentum=0.9, weight_decay=0.01, clip_gradients=0.5, delta=0.01
        )
        settings.regularization_type = "L1" if rule == "Nesterov" else "L2"
        settings.ema_decay = 0.5 * (rule == "AdamW")
        net = _open(spec.to_proto(), backend, planned)
        solver = _core.Solver(net.runner.core, to_params(settings))
        if rule == "Adam":  # as one of two workers, of which the other adds nothing
            solver.join(2, [], lambda _: None, lambda: None, lambda _: None)
        losses = solver.run([0.1, 0.2, 0.7, 0.6] * 3)
        run.kernels[rule] = net.runner.core.explain().kernels
        run.results[rule] = {
            "losses": np.array(losses, np.float32),
            "labels": net.blobs["sum"].data,
            "weights": net.params["scaled"][0].data,
            "last step": net.params["scaled"][0].diff,
        } | {f"average {i}": blob.data for i, blob in enumerate(solver.averages())}
    return run
