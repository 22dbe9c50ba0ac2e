"""A Python layer that both Caffes can run."""

import caffe


class Amplify(caffe.Layer):
    """Multiplies by param_str and by a learned gain."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = 1

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        top[0].data[...] = float(self.param_str) * self.blobs[0].data * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += float(self.param_str) * (top[0].diff * bottom[0].data).sum()
        if propagate_down[0]:
            bottom[0].diff[...] = float(self.param_str) * self.blobs[0].data * top[0].diff


class Squash(caffe.Layer):
    """x / (1 + x^2), with a backward pass that reads both its bottom and its top."""

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = bottom[0].data / (1 + bottom[0].data ** 2)

    def backward(self, top, propagate_down, bottom):
        slope = 1 / (1 + bottom[0].data ** 2) - 2 * top[0].data ** 2
        if propagate_down[0]:
            bottom[0].diff[...] = slope * top[0].diff
