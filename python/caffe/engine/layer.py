"""pycaffe's Layer: a layer of a net, and the base class of layers written in Python."""

from collections.abc import Callable, Sequence

from caffe._core import Blob, Error
from caffe.proto import Message, caffe_pb2


class BlobVec(list[Blob]):
    """A layer's parameters."""

    _add: Callable[[Sequence[int]], Blob] | None = None

    def add_blob(self, *shape: int) -> None:
        if self._add is None:
            raise Error("a layer can add parameters only in its setup")
        self.append(self._add(shape))


class Layer:
    """Subclass this and name it in a Python layer's python_param."""

    def __init__(self, param: Message = None) -> None:
        self.layer_param: Message = param or caffe_pb2.LayerParameter()
        self.type: str = self.layer_param.type
        self.param_str: str = self.layer_param.python_param.param_str
        self.phase: int = self.layer_param.phase
        self.blobs = BlobVec()

    def __repr__(self) -> str:
        shapes = ", ".join(str(blob.shape) for blob in self.blobs)
        return (
            f"<{self.type} layer {self.layer_param.name!r}{f' with blobs {shapes}' * bool(shapes)}>"
        )

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Called once: check the bottoms, read param_str and add parameters."""

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Called before each forward pass: shape the tops."""

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Write the data of the tops."""

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        """Write the diffs of the bottoms that propagate, and add to those of the parameters."""

    def save_state(self) -> bytes:
        """Whatever a resumed run needs to go on exactly, such as a place in the data."""
        return b""

    def restore_state(self, state: bytes) -> None:
        """Called with what save_state gave for the snapshot, unless that was empty."""
