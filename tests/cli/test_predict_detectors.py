"""caffe predict's boxes and masks, in the pixels of the picture itself."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import caffe
from caffe import layers as L
from caffe.cli import main
from support import inputs, write


def constant(x, values, side):
    """A layer that gives these values, once `predict` has put them in its bias."""
    layer = L.Convolution(x, num_output=len(values), kernel_size=side)
    layer.fn.values = values
    return layer


def predict(spec, *flags, size=(200, 100)):
    net = caffe.Net(write("net.prototxt", spec.to_proto()))
    for name, top in spec.tops.items():
        if values := getattr(getattr(top, "fn", None), "values", None):
            net.params[name][1].data[...] = values
    net.save("w.caffemodel")
    for name in ("a/x.png", "b/x.png"):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        (picture := Image.new("RGB", size)).paste("red", (0, 0, size[0] // 4, size[1]))
        picture.save(Path("in", name))
    given = ["--model", "net.prototxt", "--weights", "w.caffemodel", "--scale", "1", *flags]
    assert main(["predict", *given, "in", "--out", "p.csv", "--draw", "out"]) == 0
    drawn = [np.asarray(Image.open(f"out/{folder}/x.png.drawn.jpg")) for folder in "ab"]
    assert drawn[0].shape == (*size[::-1], 3)
    return list(csv.reader(Path("p.csv").read_text().splitlines())), drawn[0].astype(int)


def ssd():
    spec = inputs(x=(1, 3, 20, 20))
    spec.offsets, spec.scores = (
        constant(spec.x, [0, 0, 0, 0], 20),
        constant(spec.x, [0.1, 0.3, 0.6], 20),
    )
    priors = L.PriorBox(spec.offsets, spec.x, min_size=10)
    spec.y = L.DetectionOutput(
        L.Flatten(spec.offsets), L.Flatten(spec.scores), priors, num_classes=3
    )
    return spec


@pytest.mark.parametrize(
    ("flags", "box"), [([], ["50.0", "25.0", "150.0", "75.0"]), (["--resize=20"], ["75.0", "25.0", "125.0", "75.0"])]
)  # fmt: skip
def test_an_ssds_boxes(flags, box):
    rows, drawn = predict(ssd(), "--classes", write("names", "none\ncat\ndog"), *flags)
    assert rows == [
        ["file", "class", "probability", "left", "top", "right", "bottom"],
        *([f"in/{folder}/x.png", "dog", "0.6", *box] for folder in "ab"),
    ]
    assert drawn[75, 100].sum() > 150 and drawn[60, 100].sum() < 30
    assert [row[1] for row in predict(ssd(), "--threshold=0.2")[0][1:]] == ["2", "1"] * 2
    assert len(predict(ssd(), "--threshold=0.9")[0]) == 1
    boxes = caffe.load("w.caffemodel", ssd(), scale=1).predict("in")
    assert len(boxes) == 2 and boxes[1][1] == pytest.approx([2, 0.6, 0.25, 0.25, 0.75, 0.75])


def test_a_faster_rcnns_boxes():
    spec = inputs(x=(1, 3, 224, 224), about=(1, 3))
    spec.cell = L.Pooling(spec.x, pool="AVE", global_pooling=True)
    spec.objects, spec.shifts = (
        constant(spec.cell, [0, 1], 1),
        constant(spec.cell, [20, 20, 0, 0], 1),
    )
    spec.regions = L.Proposal(spec.objects, spec.shifts, spec.about, ratio=1, scale=1, min_size=1)
    spec.pooled = L.ROIPooling(spec.cell, spec.regions, pooled_h=1, pooled_w=1)
    spec.scores = constant(spec.pooled, [0, 9], 1)
    spec.chances = L.Softmax(spec.scores)
    spec.deltas = constant(spec.pooled, [9, 9, 9, 9, 1, 0, 0, np.log(2)], 1)
    rows, _ = predict(spec, size=(300, 300))
    # At twice the size, the region is 320 to 336 on both axes, and so 17 pixels wide.
    assert rows[1][:2] == ["in/a/x.png", "1"] and len(rows) == 3
    assert list(map(float, rows[1][3:])) == pytest.approx([168.5, 155.75, 177, 172.75], abs=0.06)


def test_a_segmentations_mask():
    spec = inputs(x=(1, 3, 8, 16))
    red = L.Slice(spec.x, slice_point=1, ntop=2)
    spec.unused = L.Silence(red[1], ntop=0)
    spec.half = constant(red[0], [100], 1)
    spec.y = L.Softmax(L.Concat(spec.half, red[0]))
    rows, drawn = predict(spec)
    assert rows[:3] == [
        ["file", "class", "share"],
        ["in/a/x.png", "0", "0.75"],
        ["in/a/x.png", "1", "0.25"],
    ]
    assert drawn[50, 20, 1] > 100 and drawn[50, 100].sum() < 10
