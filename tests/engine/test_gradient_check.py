"""caffe.check_gradients finds wrong backward passes, and no others."""

import numpy as np
import pytest

import caffe
from caffe import layers as L
from caffe import models
from support import GAUSSIAN, inputs


class Cube(caffe.Layer):
    """w x^3, with the fault that param_str names."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = 0.7

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = self.blobs[0].data * bottom[0].data ** 3

    def backward(self, top, propagate_down, bottom):
        x, w, fault = bottom[0], self.blobs[0], self.param_str
        kept = x.diff * (fault == "adds")
        x.diff[...] = kept + (3.2 if fault == "bottom" else 3) * w.data * x.data**2 * top[0].diff
        w.diff[...] *= fault != "overwrites"
        w.diff[...] += (x.data**3 * top[0].diff).sum() * (-1 if fault == "blob" else 1)


def cubing(fault):
    spec = inputs(x=(3, 4), y=(3,))
    spec.fc = L.InnerProduct(spec.x, num_output=5, weight_filler=GAUSSIAN)
    spec.cube = L.Python(spec.fc, module=__name__, layer="Cube", param_str=fault)
    spec.loss = L.SoftmaxWithLoss(spec.cube, spec.y)
    return spec


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("bottom", r'"cube": backward gives .* for bottom 0 at \(\d, \d\), but finite'),
        ("blob", "for blob 0 at"),
        ("adds", "has to overwrite the diff of its bottom 0"),
        ("overwrites", "has to add to the diff of its blob 0"),
    ],
)
def test_a_fault_is_named(fault, cause):
    with pytest.raises(caffe.Error, match=cause):
        caffe.check_gradients(cubing(fault))
    assert caffe.check_gradients(cubing(fault), ["fc"]).keys() == {"fc"}


def test_a_right_layer_passes_and_the_net_is_left_alone():
    net = caffe.Net(cubing(""), caffe.TRAIN)
    weights = net.params["fc"][0].data.copy()
    errors = caffe.check_gradients(net)
    assert errors.keys() == {"fc", "cube", "loss"} and max(errors.values()) < 1e-3
    assert (net.params["fc"][0].data == weights).all() and not net.blobs["x"].data.any()


@pytest.mark.parametrize("seed", range(3))
def test_kinks_randomness_and_statistics_raise_no_alarm(seed):
    spec = inputs(x=(3, 8, 6, 6))
    top = L.BatchNorm(L.QuaternionConvolution(spec.x, num_output=2, kernel_size=3))
    for layer in (L.PReLU, L.Dropout, L.FQReLU, L.AbsVal):
        top = layer(top, in_place=layer.__name__ != "AbsVal")
    spec.y = L.LRN(L.Pooling(top, kernel_size=2, pool="MAX"))
    assert len(caffe.check_gradients(spec, seed=seed)) == 8


def test_a_net_with_data_keeps_its_place():
    project = models.build("mnist/FQReLU-QIP-1-4", data="mnist-sample", batch_size=4)
    labels = []
    for checks in (True, False):
        caffe.set_random_seed(1)
        net = caffe.Net(project.train_test, caffe.TRAIN)
        assert not checks or "conv2" in caffe.check_gradients(net)
        labels.append(net.forward(["label"])["label"])
    assert np.array_equal(*labels)


def test_lengths_and_the_labels_of_scores_get_values_that_they_can_have():
    spec = inputs(x=(3, 5, 8), lengths=(3,), pixels=(2, 3, 4, 4), labels=(2, 1, 4, 4))
    spec.states = L.QuaternionGRU(spec.x, spec.lengths, num_output=2)
    spec.attended = L.MultiHeadAttention(spec.states, spec.lengths, heads=2)
    spec.mean = L.SequenceMean(spec.attended, spec.lengths)
    spec.score = L.IoU(spec.pixels, spec.labels)
    errors = caffe.check_gradients(spec)
    assert errors.keys() >= {"states", "attended", "mean"}
    assert max(errors.values()) < 1e-2
