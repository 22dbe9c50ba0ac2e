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
