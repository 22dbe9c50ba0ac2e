"""Whole detectors, in which the data decide some blobs' sizes."""

import numpy as np
import pytest

import caffe
from caffe import _core
from caffe import layers as L
from caffe.proto import caffe_pb2
from caffe.proto.params import to_params
from support import GAUSSIAN, assert_close, inputs, net_from, solver_from


def conv(x, outputs, **settings):
    return L.Convolution(x, num_output=outputs, kernel_size=1, weight_filler=GAUSSIAN, **settings)


def ssd(items):
    spec = inputs(x=(items, 3, 8, 6))
    spec.features = L.Normalize(L.ReLU6(conv(spec.x, 8, stride=2)), across_spatial=False)
    offsets, scores = (
        L.Flatten(L.Permute(conv(spec.features, n), order=[0, 2, 3, 1])) for n in (12, 9)
    )
    priors = L.PriorBox(spec.features, spec.x, min_size=3, aspect_ratio=2)
    spec.y = L.DetectionOutput(
        offsets, scores, priors, num_classes=3, code_type="CENTER_SIZE", confidence_threshold=0.5
    )
    return spec


def faster_rcnn(spec=None):
    spec = spec or inputs(x=(1, 3, 5, 6), image=(1, 3))
    spec.features = L.ReLU(conv(spec.x, 8))
    bottoms = conv(spec.features, 6), L.Power(conv(spec.features, 12), scale=0.1), spec.image
    spec.rois = L.Proposal(*bottoms, scale=2, drop_small=True, post_nms_topn=50)
    spec.pooled = L.ROIPooling(
        spec.features, spec.rois, pooled_h=2, pooled_w=2, spatial_scale=1 / 16
    )
    spec.hidden = L.ReLU(L.InnerProduct(spec.pooled, num_output=6, weight_filler=GAUSSIAN))
    spec.means = L.PSROIPooling(
        spec.features, spec.rois, output_dim=2, group_size=2, spatial_scale=1 / 16
    )
    spec.votes = L.Reshape(L.Pooling(spec.means, pool="AVE", kernel_size=2), shape={"dim": [-1, 2]})
    spec.y = L.Softmax(L.Concat(spec.hidden, spec.votes))
    return spec


def twins(spec, monkeypatch):
    """A planned net, and one that runs layer by layer."""
    planned = net_from(spec, caffe.TEST)
    monkeypatch.setenv("CAFFE_PLAN", "off")
    (literal := net_from(spec, caffe.TEST)).share_with(planned)
    return planned, literal


def assert_same_blobs(planned, literal, side):
    for name, blob in literal.blobs.items():
        assert_close(getattr(planned.blobs[name], side), getattr(blob, side), floor=1e-2)


def test_the_head_follows_the_count_of_regions(device, monkeypatch, rng):
    nets, counts = twins(faster_rcnn(), monkeypatch), []
    for size, scale in [((5, 6), 1), ((5, 6), 2), ((5, 6), 99), ((3, 4), 1), ((5, 6), 1.5)]:
        x, image = rng.normal(size=(1, 3, *size)), [[16 * size[0], 16 * size[1], scale]]
        for net in nets:
            net.blobs["x"].reshape(*x.shape)
            y = net.forward(x=x, image=image)["y"]
            assert y.shape == (net.blobs["rois"].num, 8)
            net.blobs["y"].diff[...] = np.cos(np.arange(y.size)).reshape(y.shape)
            net.backward()
            net.blobs["x"].data[...] = 0  # a look must replay what the pass saw
        assert_same_blobs(*nets, "data")
        assert_same_blobs(*nets, "diff")
        counts.append(len(y))
    assert counts[2] == 0
    assert len(set(counts)) == 5


def test_a_range_can_end_at_the_regions_or_start_from_the_user_s(device, rng):
    net, x = net_from(faster_rcnn(), caffe.TEST), rng.normal(size=(1, 3, 5, 6))
    whole = net.forward(x=x, image=[[80, 96, 1.5]])["y"].copy()
    chosen = net.forward(end="rois")["rois"][[4, 1]]
    net.blobs["rois"].reshape(2, 5)
    net.blobs["rois"].data[...] = chosen
    assert_close(net.forward(start="pooled")["y"], whole[[4, 1]])
    assert_close(net.forward()["y"], whole)


def test_a_solver_trains_through_the_regions(device):
    spec = caffe.NetSpec()
    spec.x = L.DummyData(shape={"dim": [1, 3, 5, 6]}, data_filler=GAUSSIAN)
    spec.image = L.DummyData(shape={"dim": [1, 3]}, data_filler={"value": 90})
    spec = faster_rcnn(spec)
    spec.rois.fn.params["min_size"] = 0
    spec.loss = L.Reduction(spec.hidden, operation="SUMSQ", coeff=0.01, loss_weight=1)
    solver = solver_from(spec, 'base_lr: 0.05 lr_policy: "fixed"')
    before = solver.net.forward()["loss"].item()
    solver.step(20)
    assert solver.net.forward()["loss"].item() < before / 10
    with pytest.raises(caffe.Error, match="depend on the data"):
        _core.Solver(solver.net.runner.core, to_params(caffe_pb2.SolverParameter())).profile()


def test_ssd_at_other_sizes_and_batches(device, monkeypatch, rng):
    nets = twins(ssd(1), monkeypatch)
    for shape in [(1, 3, 8, 6), (3, 3, 5, 9), (1, 3, 8, 6)]:
        x = rng.normal(size=shape)
        for net in nets:
            net.blobs["x"].reshape(*shape)
            assert set(net.forward(x=x)["y"][0, 0, :, 0]) == set(range(shape[0]))
        assert_same_blobs(*nets, "data")


@pytest.mark.parametrize("blank", [[], [2, 3], range(5)])
@pytest.mark.parametrize("batch", [1, 2])
def test_forward_all_gives_the_detections_of_one_large_batch(batch, blank, rng):
    net, whole = net_from(ssd(batch), caffe.TEST), net_from(ssd(5), caffe.TEST)
    whole.share_with(net)
    x = rng.normal(size=(5, 3, 8, 6))
    x[blank] = 0
    expected = whole.forward(["features"], x=x)
    for found in (
        net.forward_all(["features"], x=x),
        net.forward_backward_all(["features"], x=x)[0],
    ):
        assert_close(found["y"], expected["y"])
        assert_close(found["features"], expected["features"])


def test_forward_all_keeps_every_region(rng):
    net, x = net_from(faster_rcnn(), caffe.TEST), rng.normal(size=(3, 3, 5, 6))
    found = net.forward_all(["rois"], x=x, image=[[80, 96, 2]] * 3)
    for index, image in enumerate(x):
        alone = net.forward(x=image[None], image=[[80, 96, 2]])["y"]
        assert_close(found["y"][found["rois"][:, 0] == index], alone)
