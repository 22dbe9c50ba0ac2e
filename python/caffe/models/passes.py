"""Runs a model's net on batches of any size."""

from collections.abc import Sequence

from caffe._core import Error
from caffe.data.arrays import Array
from caffe.engine.net import Net
from caffe.models.preprocessing import Preprocessing

# For each output, an array for each item.
Rows = dict[str, Sequence[Array] | Array]

# A net that states a smaller batch runs faster with this one.
_LEAST_BATCH = 8


class Passes:
    """Runs a net on any number of items at a time, whatever batch it states."""

    finds_boxes = False
    limits: tuple[int, int] | None = None  # see Preprocessing

    def __init__(self, net: Net, outputs: Sequence[str], exact: bool) -> None:
        self.net, self._stated = net, net.blobs[net.inputs[0]].shape[0]
        self._outputs, self.inputs = outputs, list(net.inputs)
        self.follows_batch = self._follows_batch()
        self.size = (
            self._stated if exact or not self.follows_batch else max(self._stated, _LEAST_BATCH)
        )

    def _follows_batch(self) -> bool:
        """Whether the outputs are scalars or have a row for each item, in another batch too."""
        blobs, other = [self.net.blobs[name] for name in self.net.inputs], self._stated + 1
        shapes = [blob.shape for blob in blobs]
        try:
            for blob, shape in zip(blobs, shapes, strict=True):
                blob.reshape(other, *shape[1:])
            self.net.reshape()
            shaped = (self.net.blobs[name].shape[:1] == (other,) for name in self._outputs)
            return self.finds_boxes or all(shaped)
        except Error:
            return False
        finally:
            for blob, shape in zip(blobs, shapes, strict=True):
                blob.reshape(*shape)
            self.net.reshape()

    def run(self, inputs: Sequence[Preprocessing], batch: Sequence[Array]) -> None:
        for own, records in zip(inputs, batch, strict=True):
            blob = self.net.blobs[own.stated.input]
            blob.reshape(len(records) if self.follows_batch else self._stated, *records.shape[1:])
            own.write(records, blob.data[: len(records)])
        wanted = [self.net.graph.blob_names.index(name) for name in self._outputs]
        self.net.runner.forward(wanted=wanted)

    def results(self, count: int) -> Rows:
        """With a row for each item."""
        found: Rows = {}
        for name in self._outputs:
            values = self.net.blobs[name].read()
            has_rows = self.follows_batch or values.shape[:1] == (self._stated,)
            if not has_rows and self._stated > 1:
                raise Error(f'the output "{name}" has no row for each item. Make the batch 1')
            found[name] = (values[:count] if has_rows else values[None]).copy()
        return found
