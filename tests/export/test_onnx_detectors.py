"""The exports of the layers that find boxes, whose rows must come in the net's number and order."""

import numpy as np
import pytest
from exporting import assert_agrees, exported, input_layers, layer

import caffe
from caffe.export.onnx.layers import EXPORTS
from support import net_from

CLASSES, BOXES_IN_A_CELL = 3, 4
NMS = "nms_param { nms_threshold: 0.45 top_k: 30 }"
USUAL = f"code_type: CENTER_SIZE confidence_threshold: 0.3 keep_top_k: 20 {NMS}"


def detector(settings):
    locations = CLASSES if "share_location: false" in settings else 1
    channels = {"offsets": 4 * locations * BOXES_IN_A_CELL, "scores": CLASSES * BOXES_IN_A_CELL}
    priors = (
        "prior_box_param { min_size: 2 max_size: 3 aspect_ratio: 2 variance: [0.1, 0.1, 0.2, 0.2] }"
    )
    text = input_layers(**{name: (1, count, 4, 5) for name, count in channels.items()})
    for name in channels:
        text += layer("Permute", name, f"{name}_last", "permute_param { order: [0, 2, 3, 1] }")
        text += layer("Flatten", f"{name}_last", f"{name}_flat")
    text += layer("PriorBox", "scores scores", "priors", priors)
    own = f"detection_output_param {{ num_classes: {CLASSES} {settings} }}"
    net = net_from(
        text + layer("DetectionOutput", "offsets_flat scores_flat priors", "rows", own), caffe.TEST
    )
    return net, channels


@pytest.mark.parametrize(
    "settings",
    [
        USUAL,
        USUAL + " share_location: false clip: true background_label_id: 1",
        "code_type: CORNER variance_encoded_in_target: true background_label_id: -1",
        "code_type: CORNER_SIZE keep_top_k: 1000 nms_param { nms_threshold: 0.1 }",
        "code_type: CENTER_SIZE nms_param { nms_threshold: 0.9 eta: 0.9 top_k: 50 }",
        "keep_top_k: 0",
    ],
)
def test_detections(settings, rng):
    net, channels = detector(settings)
    session = exported(net)
    for images, *size in [(1, 4, 5), (3, 6, 3), (2, 1, 2)]:
        arrays = {name: rng.normal(size=(images, count, *size)) for name, count in channels.items()}
        assert_agrees(session, net, arrays)
        assert_agrees(session, net, arrays | {"scores": arrays["scores"].round()})  # ties


def test_images_without_detections(rng):
    net, channels = detector(USUAL)
    session = exported(net)
    arrays = {name: np.zeros((3, count, 4, 5)) for name, count in channels.items()}
    assert_agrees(session, net, arrays)
    assert net.blobs["rows"].data[0, 0, :, :2].tolist() == [[0, -1], [1, -1], [2, -1]]
    arrays["scores"][1, 2, 3, 4] = 0.9
    assert_agrees(session, net, arrays)
    assert net.blobs["rows"].shape == (1, 1, 1, 7)


def test_the_comparison_looks_past_an_empty_list(monkeypatch):
    net, _ = detector("confidence_threshold: 100")
    monkeypatch.setitem(EXPORTS, "Flatten", lambda op, layer, x: op("Flatten", x) * 0.5)
    with pytest.raises(caffe.Error, match='layer "offsets_flat": in ONNX Runtime'):
        exported(net)


POOLS = {
    "ROIPooling": "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.0625 }",
    "PSROIPooling": "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.0625 }",
}


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ("pre_nms_topn: 60 post_nms_topn: 25 drop_small: true", "ROIPooling"),
        ("pre_nms_topn: 0 post_nms_topn: 0 nms_thresh: 0.4", "PSROIPooling"),
        ("min_size: 500 drop_small: true", "ROIPooling"),
        ("min_size: 500 drop_small: true", "PSROIPooling"),
    ],
)
def test_proposals_and_what_follows_them(settings, pool, rng):
    text = (
        input_layers(scores=(1, 8, 5, 6), deltas=(1, 16, 5, 6), size=(1, 3))
        + layer("Proposal", "scores deltas size", "rois best", f"proposal_param {{ ratio: [0.5, 2] scale: [1, 3] {settings} }}")
        + layer(pool, "scores rois", "pooled", POOLS[pool])
        + layer("Pooling", "pooled", "means", "pooling_param { pool: AVE kernel_size: 2 }")
        + layer("Reshape", "means", "y", "reshape_param { shape { dim: [-1, 2] } }")
    )  # fmt: skip
    net = net_from(text, caffe.TEST)
    session = exported(net)
    assert session.get_inputs()[0].shape == [1, 8, "height", "width"]
    for height, width in [(5, 6), (7, 3)]:
        arrays = {
            "scores": rng.random((1, 8, height, width)).round(1),
            "deltas": rng.normal(0, 0.4, (1, 16, height, width)),
            "size": np.array([[16 * height, 16 * width, 1.2]]),
        }
        assert_agrees(session, net, arrays)
