"""A net's layers and blobs and how they are joined, as net.graph gives them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from caffe import _core
from caffe._core import Blob, Error
from caffe.engine.description import PlacedLayer
from caffe.engine.layer import BlobVec, Layer
from caffe.proto import Message

traits_of_type = cache(_core.traits_of_type)


@dataclass(frozen=True)
class Node:
    """A layer. Its bottoms and tops are indices into the graph's blobs."""

    index: int
    param: Message
    place: str  # its file, line and name, for errors
    is_inserted: bool  # a Split that the description does not have
    layer: Layer
    bottom: list[int]
    top: list[int]
    loss_weights: list[float]
    needs_backward: bool
    sizes_vary: bool  # its tops have a row for each thing that it finds in the data
    propagates: list[bool]  # for each bottom
    # For each of the layer's blobs: the parameter's number, which those that are shared have in
    # common, whether an earlier layer has it too, and whether the solver changes it.
    learnables: list[int]
    borrowed: list[bool]
    learns: list[bool]

    @property
    def name(self) -> str:
        return str(self.param.name)

    @property
    def type(self) -> str:
        return str(self.param.type)

    @property
    def traits(self) -> _core.TypeTraits:
        return traits_of_type(self.type)

    @property
    def blobs(self) -> BlobVec:
        return self.layer.blobs


class Graph:
    """The nodes are in running order, and the blobs have their current shapes."""

    def __init__(
        self, core: _core.Net, placed: Sequence[PlacedLayer], layers: Sequence[Layer], phase: int
    ) -> None:
        self.phase = phase
        self.blobs: list[Blob] = core.blobs()
        self.blob_names: list[str] = core.blob_names
        self.outputs: list[int] = core.outputs
        self.nodes: list[Node] = []
        rates, owned, names = core.lr_mults, 0, set[str]()
        for index, (own, layer, wiring) in enumerate(zip(placed, layers, core.wiring, strict=True)):
            if not layer.blobs:
                layer.blobs += core.parameters(index)
            if layer.blobs and own.param.name in names:
                raise Error(f"{own.place}: an earlier layer has the same name")
            if layer.blobs:
                names.add(own.param.name)
            learnables = wiring.learnables
            node = Node(
                index=index,
                param=own.param,
                place=own.place,
                is_inserted=own.is_inserted,
                layer=layer,
                bottom=wiring.bottom,
                top=wiring.top,
                loss_weights=wiring.loss_weights,
                needs_backward=wiring.needs_backward,
                sizes_vary=wiring.sizes_vary,
                propagates=wiring.propagates,
                learnables=learnables,
                borrowed=[i < owned for i in learnables],
                learns=[rates[i] != 0 for i in learnables],
            )
            self.nodes.append(node)
            owned = max([owned, *(i + 1 for i in learnables)])
