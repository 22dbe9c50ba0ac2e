"""Finds which sizes a file can leave open, by reshaping the net and seeing what follows."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations

from caffe._core import Blob, Error
from caffe.engine.description import Description
from caffe.engine.net import TEST, Net
from caffe.engine.prediction import SEQUENCE_TYPES
from caffe.export.deployed import (
    RECURRENT_TYPES,
    Deployed,
    Layer,
    Shape,
    is_time_first,
    on_the_cpu,
)
from caffe.export.onnx.registry import COUNTED_AXES
from caffe.proto import caffe_pb2
from caffe.proto.files import Block

Axis = tuple[str, int]  # of an input
Shapes = dict[str, Shape]
Resize = Callable[[int], int]

# An axis is open if the net takes one of these. They reach far, to move every size that can move,
# and suit nets that need a multiple of a power of two, or one more than that.
_DOUBLE: tuple[Resize, ...] = (lambda n: 2 * n + 1, lambda n: 2 * n)
_FAR: tuple[Resize, ...] = (lambda n: n + 4096, lambda n: 32 * n, *_DOUBLE)
# For the second comparison. Odd steps come first, since they change what pooling rounds.
_STEPS = (5, 3, 8, 16, 32, 64, 128, 256)
_MOST_TIES = 6  # whose subsets are all tried
_SPATIAL_NAMES = {3: ["length"], 4: ["height", "width"], 5: ["depth", "height", "width"]}


def _resized(shapes: Shapes, axes: Sequence[Axis], resize: Resize) -> Shapes:
    return {
        name: tuple(resize(n) if (name, axis) in axes else n for axis, n in enumerate(shape))
        for name, shape in shapes.items()
    }


def _follow(net: Net, blobs: Mapping[str, Blob], inputs: Shapes) -> Shapes | None:
    """Each blob's shape for these inputs, unless the net refuses them."""
    try:
        for name, shape in inputs.items():
            blobs[name].reshape(*shape)
        net.reshape()
    except Error:
        return None
    return {name: blob.shape for name, blob in blobs.items()}


def _far_shapes(
    net: Net, blobs: Mapping[str, Blob], inputs: Shapes, axes: Sequence[Axis]
) -> list[Shapes]:
    tried = (_follow(net, blobs, _resized(inputs, axes, resize)) for resize in _FAR)
    return [shapes for shapes in tried if shapes]


def _downstream(layers: Sequence[Layer], blobs: Sequence[str]) -> list[Layer]:
    reached, found = set(blobs), []
    for layer in layers:
        if reached.intersection(layer.param.bottom):
            reached.update(layer.param.top)
            found.append(layer)
    return found


class OpenSizes:
    def __init__(self, net: Deployed, only_batch: bool) -> None:
        self.axes = defaultdict[str, set[int]](set)  # each blob's open ones
        self._net = net
        self._shapes = {
            top: shape
            for layer in net.layers
            for top, shape in zip(layer.param.top, layer.top_shapes, strict=True)
        }
        self._inputs = {name: self._shapes[name] for name in net.inputs}
        self._groups: list[list[Axis]] = []  # of axes that change together
        self._seen: list[Shapes] = []
        self._counted: set[Axis] = set()
        types = {layer.param.type for layer in net.layers}
        self._is_time_first = bool(types & RECURRENT_TYPES) or any(map(is_time_first, net.layers))
        has_channels = types.isdisjoint({"Embed", *RECURRENT_TYPES, *SEQUENCE_TYPES})
        self._candidates = [
            (name, axis)
            for name, shape in self._inputs.items()
            for axis in range(len(shape))
            if not (axis == 1 and has_channels) and not (axis > 1 and only_batch)
        ]
        for name, axis in self._candidates:
            if axis not in self.axes[name]:
                self._try_to_open((name, axis))
        for layer in net.layers:
            if layer.param.type in COUNTED_AXES:
                self._open_count(layer)

    def _changes(self, shapes: Shapes) -> set[Axis]:
        return {
            (name, axis)
            for name, shape in shapes.items()
            for axis, size in enumerate(self._shapes[name])
            if shape[axis : axis + 1] != (size,)
        }

    def _open(self, axes: set[Axis]) -> None:
        for name, axis in axes:
            self.axes[name].add(axis)

    def _groups_with(self, first: Axis) -> Iterator[list[Axis]]:
        """An axis may change only together with others, as the batches of two inputs do."""
        size = self._inputs[first[0]][first[1]]
        others = [axis for axis in self._candidates if axis != first]
        equal = [(name, axis) for name, axis in others if self._inputs[name][axis] == size]
        yield [first]
        for count in range(len(equal) if len(equal) <= _MOST_TIES else 0):
            yield from ([first, *ties] for ties in combinations(equal, count + 1))
        for pool in (equal, others):
            if parallel := [axis for axis in pool if axis[1] == first[1]]:
                yield [first, *parallel]

    def _try_to_open(self, axis: Axis) -> None:
        for group in self._groups_with(axis):
            if seen := _far_shapes(self._net.net, self._net.blobs, self._inputs, group):
                self._groups.append(group)
                self._seen += seen
                return self._open(set().union(*map(self._changes, seen)))

    def _open_count(self, layer: Layer) -> None:
        """No input sets such a size, so the layers that follow are probed as a net of their own."""
        counted = [(top, COUNTED_AXES[layer.param.type]) for top in layer.param.top]
        self._counted.update(counted)
        if rest := [x.param for x in _downstream(self._net.layers, layer.param.top)]:
            made = {top for param in rest for top in param.top}
            inputs = {b: self._shapes[b] for param in rest for b in param.bottom if b not in made}
            shapes = {"shape": [{"dim": shape} for shape in inputs.values()]}
            first = caffe_pb2.LayerParameter(type="Input", top=inputs, input_param=shapes)
            description = Description(caffe_pb2.NetParameter(layer=[first, *rest]), Block(""))
            net = on_the_cpu(description, description.state(TEST, None, ()))
            blobs = {name: net.blobs[name] for name in (*inputs, *made)}
            self._counted.update(*map(self._changes, _far_shapes(net, blobs, inputs, counted)))
        self._open(self._counted)

    def _history(self, blob: str, axis: int) -> list[Shape]:
        return [shapes[blob][axis : axis + 1] for shapes in (self._shapes, *self._seen)]

    def _name(self, blob: str, axis: int) -> str:
        """Runtimes take axes of one name to be equal, so few share theirs."""
        first = next(iter(self._inputs), blob)
        spatial = _SPATIAL_NAMES.get(len(self._shapes[blob]), [])
        leading = ["batch"]
        if first in self._inputs and 1 in self.axes[first]:
            leading = ["steps", "batch"] if self._is_time_first else ["batch", "tokens"]
        if (blob, axis) in self._counted:
            return f"{blob}_count{axis}"
        for index, name in enumerate(leading):
            if self._history(blob, axis) == self._history(first, index):
                return name
        name = dict(enumerate(spatial, start=2)).get(axis, f"axis{axis}")
        return name if blob == first else f"{blob}_{name}"

    def declared(self, blob: str) -> list[int | str]:
        shape = self._shapes[blob]
        return [self._name(blob, a) if a in self.axes[blob] else n for a, n in enumerate(shape)]

    def examples(self) -> list[Shapes]:
        """The inputs' own shapes, and if any size is open, others that the net takes."""
        other = self._inputs
        for group in self._groups:
            nearby: list[Resize] = [step.__add__ for step in _STEPS]
            if group[0][1] == 0:  # a small batch saves time
                nearby.insert(0, lambda n: 3 if n == 2 else 2)
            tried = (_resized(other, group, resize) for resize in (*nearby, *_DOUBLE))
            other = next((x for x in tried if _follow(self._net.net, self._net.blobs, x)), other)
        return [self._inputs] if other == self._inputs else [self._inputs, other]
