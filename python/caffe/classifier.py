"""pycaffe's Classifier."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from caffe import io
from caffe.engine.net import TEST, Net
from caffe.support.files import StrPath


class Classifier(Net):
    """A net that resizes, crops and preprocesses images before it scores them."""

    def __init__(
        self,
        model_file: StrPath,
        pretrained_file: StrPath,
        image_dims: Sequence[int] | None = None,
        mean: ArrayLike | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, TEST)
        self.fill_from([pretrained_file])
        name = self.inputs[0]
        self.transformer = transformer = io.Transformer({name: self.blobs[name].shape})
        transformer.set_transpose(name, (2, 0, 1))
        if mean is not None:
            transformer.set_mean(name, mean)
        if input_scale is not None:
            transformer.set_input_scale(name, input_scale)
        if raw_scale is not None:
            transformer.set_raw_scale(name, raw_scale)
        if channel_swap is not None:
            transformer.set_channel_swap(name, channel_swap)
        self.crop_dims = self.blobs[name].shape[2:]
        self.image_dims = self.crop_dims if image_dims is None else image_dims

    def predict(self, inputs: Sequence[io.Image], oversample: bool = True) -> io.Image:
        """The first output for each image: the mean over ten crops, or of the centre crop alone."""
        name = self.inputs[0]
        images = (io.resize_image(image, self.image_dims) for image in inputs)
        if oversample:
            crops = (crop for image in images for crop in io.oversample([image], self.crop_dims))
        else:
            crops = (io.centre_crop(image, self.crop_dims) for image in images)
        batch = [self.transformer.preprocess(name, crop) for crop in crops]
        scores = self.forward_all(None, **{name: batch})[self.outputs[0]]
        return scores.reshape(len(inputs), 10, -1).mean(1) if oversample else scores
