"""Python layers in place, and their usual mistakes."""

import numpy as np
import pytest

import caffe
from caffe import layers as L
from support import GAUSSIAN, assert_close, inputs, net_from


class ForwardOnly(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        top[0].data[...] = 2 * bottom[0].data


class OneBlob(ForwardOnly):
    """Written for Caffe, where a layer's bottom in place is its top."""

    def forward(self, bottom, top):
        bottom[0].data[...] *= 2

    def backward(self, top, propagate_down, bottom):
        (top if self.param_str == "top" else bottom)[0].diff[...] *= 2


class Shapeless(caffe.Layer):
    def forward(self, bottom, top):
        top[0].data[...] = 1 if self.param_str == "scalar" else bottom[0].data


def python(bottom, layer, module=__name__, **settings):
    return L.Python(bottom, module=module, layer=layer, **settings)


@pytest.mark.parametrize("later", [False, True])
def test_the_gradient_is_right_in_place(later, device, plan, rng):
    spec = inputs(x=(3, 4))
    spec.a = L.TanH(spec.x)
    spec.python = python(spec.a, "Squash", "python_layers", in_place=True)
    spec.y = L.Power(L.Power(spec.python, scale=3, in_place=later))
    net, x = net_from(spec), rng.normal(size=(3, 4))
    net.forward(x=x)
    a = np.tanh(x)
    assert_close(net.backward(y=np.ones((3, 4)))["x"], 3 * (1 - a**2) ** 2 / (1 + a**2) ** 2)


@pytest.mark.parametrize("side", ["top", "bottom"])
def test_a_layer_may_count_on_its_bottom_being_its_top(side, rng):
    spec = inputs(x=(3, 4))
    spec.y = L.Power(python(L.Power(spec.x), "OneBlob", param_str=side, in_place=True))
    net, x = net_from(spec), rng.normal(size=(3, 4))
    assert_close(net.forward(x=x)["y"], 2 * x)
    assert_close(net.backward(y=x)["x"], 2 * x)


@pytest.mark.parametrize("learns", [True, False])
def test_a_missing_backward_is_named_where_it_is_needed(learns):
    spec = inputs(x=(2, 3))
    spec.fc = L.InnerProduct(spec.x, num_output=2, weight_filler=GAUSSIAN, param=[{"lr_mult": learns * 1.0}] * 2)  # fmt: skip
    spec.twice = python(spec.fc, "ForwardOnly")
    spec.loss = L.Reduction(L.Scale(spec.twice, name="scale"), loss_weight=1)
    net = net_from(spec, force_backward=False)
    net.forward(x=np.ones((2, 3)))
    if learns:
        with pytest.raises(caffe.Error, match='layer "twice": ForwardOnly has no backward'):
            net.backward()
    else:
        net.backward()
        assert net.params["scale"][0].diff.any()


@pytest.mark.parametrize("written", ["scalar", "array"])
def test_a_top_without_a_shape_is_named(written):
    spec = inputs(x=(2, 3))
    spec.lazy = python(spec.x, "Shapeless", param_str=written)
    with pytest.raises(caffe.Error, match='layer "lazy": its top "lazy" has no shape'):
        net_from(spec).forward()
    spec.fc = L.InnerProduct(spec.lazy, num_output=2)
    with pytest.raises(caffe.Error, match='Layer "lazy" has left its top "lazy" without a shape'):
        net_from(spec)
