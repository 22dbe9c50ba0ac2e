"""The layers of SSD, Faster R-CNN and R-FCN, against float64."""

import numpy as np
import pytest

import caffe
import fork_reference
from caffe import layers as L
from support import assert_close, inputs, net_from, surrounded

CELLS, PICTURE = (2, 5, 3, 4), (2, 3, 50, 70)
ROOT_2 = 2**0.5


@pytest.mark.parametrize(("kind", "settings", "sizes", "grid"), [
    ("PriorBox", {"min_size": 10.9}, [(10, 10)], {}),
    ("PriorBox", {"min_size": [8, 20], "max_size": [18.5, 45], "aspect_ratio": [2, 1, 0.5]},
     [(8, 8), (12, 12), (8 * ROOT_2, 8 / ROOT_2), (8 / ROOT_2, 8 * ROOT_2), (20, 20), (30, 30), (20 * ROOT_2, 20 / ROOT_2), (20 / ROOT_2, 20 * ROOT_2)], {}),
    ("PriorBox", {"min_size": 30, "aspect_ratio": 4, "flip": False, "clip": True, "variance": 0.3}, [(30, 30), (60, 15)], {}),
    ("PriorBox", {"min_size": 9, "step": 8, "offset": 0, "variance": [0.1, 0.2, 0.3, 0.4]}, [(9, 9)], {"steps": (8, 8), "offset": 0}),
    ("PriorBox", {"min_size": 9, "step_h": 8, "step_w": 5, "img_size": 30}, [(9, 9)], {"steps": (8, 5), "image": (30, 30)}),
    ("PriorBox", {"min_size": 9, "img_h": 20, "img_w": 90}, [(9, 9)], {"image": (20, 90)}),
    ("PriorBoxClustered", {"width": [9.5, 3], "height": [4.25, 7]}, [(9.5, 4.25), (3, 7)], {}),
])  # fmt: skip
def test_prior_boxes(kind, settings, sizes, grid, device, plan):
    boxes = fork_reference.priors(CELLS[2:], sizes=sizes, **{"image": PICTURE[2:], **grid})
    variances = np.broadcast_to(settings.get("variance", 0.1), boxes.shape)
    expected = [boxes.clip(0, 1) if settings.get("clip") else boxes, variances]
    net = surrounded(kind, {"cells": CELLS, "picture": PICTURE}, **settings)
    assert_close(net.forward()["y"], np.reshape(expected, (1, 2, -1)), 1e-6)


def detector(rng, items=3, count=45, **settings):
    corners = rng.uniform(-0.1, 0.7, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.2, 0.5, (count, 2))])
    places = 1 if settings.get("share_location", True) else settings["num_classes"]
    arrays = {
        "offsets": rng.normal(0, 0.3, (items, count * places * 4)),
        # Sixty-fourths make ties, and scores that are equal to a threshold.
        "scores": rng.integers(64, size=(items, count * settings["num_classes"])) / 64,
        "priors": np.reshape([boxes, rng.uniform(0.1, 0.3, boxes.shape)], (1, 2, -1)),
    }
    spec = inputs(**{name: values.shape for name, values in arrays.items()})
    spec.y = L.DetectionOutput(spec.offsets, spec.scores, spec.priors, **settings)
    return net_from(spec, caffe.TEST), arrays


@pytest.mark.parametrize("settings", [
    {},
    {"code_type": "CENTER_SIZE", "confidence_threshold": 0.5, "keep_top_k": 17, "nms_param": {"nms_threshold": 0.45, "top_k": 12}},
    {"code_type": "CORNER_SIZE", "share_location": False, "background_label_id": 2, "clip": True},
    {"code_type": "CENTER_SIZE", "variance_encoded_in_target": True, "background_label_id": -1, "keep_top_k": 5},
    {"code_type": "CENTER_SIZE", "nms_param": {"nms_threshold": 0.9, "eta": 0.95}},
    {"num_classes": 37, "keep_top_k": 40, "confidence_threshold": 0.75},
    {"num_classes": 1},
    {"keep_top_k": 0},
    {"nms_param": {"top_k": 0}},
])  # fmt: skip
def test_detection_output(settings, device, rng):
    settings = {"num_classes": 4, **settings}
    net, arrays = detector(rng, **settings)
    expected = fork_reference.detections(*arrays.values(), **settings)
    found = net.forward(**arrays)["y"]
    np.testing.assert_array_equal(found[..., :3], expected[..., :3])
    assert_close(found[..., 3:], expected[..., 3:], 1e-5)


def test_the_count_of_detections_follows_each_pass(device, plan, rng):
    settings = {"num_classes": 3, "confidence_threshold": 0.5}
    (net, arrays), counts = detector(rng, **settings), set()
    for factors in ([1, 1, 1], [0, 0, 0], [0, 0.6, 0], [np.nan, 1, 1], [1, 1, 1]):
        own = arrays | {"scores": arrays["scores"] * np.reshape(factors, (3, 1))}
        found = net.forward(**own)["y"]
        assert_close(found, fork_reference.detections(*own.values(), **settings), 1e-5)
        net.reshape()
        assert net.blobs["y"].shape == found.shape
        counts.add(found.shape[2])
    assert len(counts) == 4


@pytest.mark.parametrize("settings", [
    {},
    {"drop_small": True, "scale": [1, 2], "ratio": [0.4, 1], "min_size": 12},
    {"scale": [1, 2], "min_size": 12, "nms_thresh": 0.3},
    {"scale": [2, 3], "base_size": 9, "feat_stride": 12, "pre_nms_topn": 70, "post_nms_topn": 40},
    {"drop_small": True, "min_size": 500},
])  # fmt: skip
def test_proposal(settings, device, rng):
    anchors = len(settings.get("scale", "123")) * len(settings.get("ratio", "123"))
    scores = rng.integers(1, 64, (1, 2 * anchors, 4, 6)) / 64
    deltas, image = rng.normal(0, 0.4, (1, 4 * anchors, 4, 6)), [60, 90, 1.5]
    spec = inputs(scores=scores.shape, deltas=deltas.shape, image=(1, 3))
    spec.rois, spec.best = L.Proposal(spec.scores, spec.deltas, spec.image, ntop=2, **settings)
    found = net_from(spec, caffe.TEST).forward(scores=scores, deltas=deltas, image=[image])
    rois, best = fork_reference.proposals(scores, deltas, image, **settings)
    assert_close(found["rois"], rois, 1e-5)
    assert_close(found["best"], best[:, None] if settings.get("drop_small") else best, 0)


POOLINGS = {
    "ROIPooling": {"pooled_h": 3, "pooled_w": 7},
    "PSROIPooling": {"output_dim": 2, "group_size": 3},
}


@pytest.mark.parametrize("scale", [0.25, 0.3])
@pytest.mark.parametrize("kind", POOLINGS)
def test_region_pooling(kind, scale, device, plan, rng):
    x = rng.integers(-9, 3, (2, 18, 9, 11)).astype(float)  # with ties, and maxima below zero
    corners = rng.integers(-20, 90, (30, 2)) / 2
    ends = corners + rng.integers(-6, 70, (30, 2)) / 2
    regions = np.hstack([rng.integers(2, size=(30, 1)), corners, ends])
    shapes = {"x": x.shape, "regions": regions.shape}
    net = surrounded(kind, shapes, spatial_scale=scale, **POOLINGS[kind])
    dy = rng.normal(size=net.blobs["y"].shape)
    y, dx = fork_reference.region_pooling(x, regions, dy, scale, kind == "PSROIPooling")
    assert_close(net.forward(x=x, regions=regions)["y"], y, 1e-6)
    assert_close(net.backward(y=dy)["x"], dx, 1e-6)

    net.blobs["regions"].reshape(0, 5)
    assert net.forward()["y"].shape == (0, *y.shape[1:])
    assert not net.backward()["x"].any()


@pytest.mark.parametrize("kind", POOLINGS)
def test_wild_regions_stay_inside_the_map(kind, device):
    shapes = {"x": (2, 18, 4, 4), "regions": (3, 5)}
    net, x = surrounded(kind, shapes, spatial_scale=1, **POOLINGS[kind]), np.ones(shapes["x"])
    regions = np.array([[0, -1e30, -1e30, 1e30, 1e30], [1, *[np.nan] * 4], [1, 0, 0, np.inf, 2]])
    assert set(net.forward(x=x, regions=regions)["y"].flat) == {0, 1}
    for index in (2, -1, 0.5):
        regions[1, 0] = index
        with pytest.raises(caffe.Error, match=f"a region is for image {index},"):
            net.forward(x=x, regions=regions)


SSD, RPN = [(1, 8), (1, 6), (1, 2, 8)], [(1, 18, 2, 2), (1, 36, 2, 2), (1, 3)]


@pytest.mark.parametrize(("kind", "bottoms", "settings", "message"), [
    ("PriorBox", [CELLS, PICTURE], {}, "min_size is missing"),
    ("PriorBox", [CELLS, PICTURE], {"min_size": 9, "max_size": 9}, "must be above min_size"),
    ("PriorBox", [CELLS, PICTURE], {"min_size": [4, 5], "max_size": 9}, "1 max_size values for 2"),
    ("PriorBox", [CELLS, PICTURE], {"min_size": 9, "aspect_ratio": 0}, "aspect_ratio must be positive"),
    ("PriorBox", [CELLS, PICTURE], {"min_size": 9, "variance": [1, 2]}, "one variance or four"),
    ("PriorBox", [CELLS, PICTURE], {"min_size": 9, "step_h": 2}, "give both step_h and step_w"),
    ("PriorBoxClustered", [CELLS, PICTURE], {"width": [1, 2], "height": 1}, "a width and a height"),
    ("DetectionOutput", SSD, {}, "num_classes is missing"),
    ("DetectionOutput", SSD, {"num_classes": 2}, "2 priors and num_classes 2 need scores"),
    ("DetectionOutput", SSD, {"num_classes": 3, "share_location": False}, "need 24 offsets"),
    ("DetectionOutput", SSD, {"num_classes": 3, "nms_param": {"eta": 0}}, "eta must be above 0"),
    ("DetectionOutput", [*SSD[:2], (1, 8)], {"num_classes": 3}, "the priors must have shape"),
    ("DetectionOutput", SSD + SSD[:2], {"num_classes": 3}, "RefineDet"),
    ("Proposal", RPN, {"scale": 8}, "make 3 anchors"),
    ("Proposal", [(2, 18, 2, 2), *RPN[1:]], {}, "one image at a time"),
    ("Proposal", [*RPN[:2], (1, 2)], {}, "height, width and scale"),
    ("ROIPooling", [CELLS, (3, 5)], {"pooled_h": 2}, "pooled_w is missing"),
    ("ROIPooling", [CELLS, (3, 4)], POOLINGS["ROIPooling"], r"shape \(count, 5\)"),
    ("PSROIPooling", [CELLS, (3, 5)], POOLINGS["PSROIPooling"], "spatial_scale is missing"),
    ("PSROIPooling", [CELLS, (3, 5)], {"spatial_scale": 1, **POOLINGS["PSROIPooling"]}, "has 5 channels"),
])  # fmt: skip
def test_bad_settings_are_named(kind, bottoms, settings, message):
    with pytest.raises(caffe.Error, match=message):
        surrounded(kind, dict(zip("abcde", bottoms, strict=False)), **settings)
