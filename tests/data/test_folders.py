"""Training straight from class folders."""

import multiprocessing
import random
import warnings
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import caffe
from caffe import layers as L
from caffe.cli import main
from caffe.data.cropping import random_box
from support import ROOT, assert_close, net_from, run_python

COLOURS = {"blue": (20, 40, 200), "green": (10, 220, 60), "red": (210, 30, 50)}


def save(path, image):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def photos(root="my phötos", count=4):
    for split in ("train", "val"):
        for name, colour in COLOURS.items():
            for i in range(count):
                save(
                    f"{root}/{split}/{name}/{i:03}.JPEG",
                    Image.new("RGB", (20 + i % 9, 30 - i % 9), colour),
                )
    return root


def data_net(source, batch, phase=caffe.TEST, **transform):
    spec = caffe.NetSpec()
    spec.data, spec.label = L.Data(
        source=source, batch_size=batch, transform_param=transform, ntop=2
    )
    return net_from(spec, phase)


def test_every_kind_of_file_becomes_rgb():
    red = Image.new("RGB", (12, 9), COLOURS["red"])
    kinds = {
        "a.jpg": red,
        "b.jpg": red.convert("CMYK"),
        "c.png": red.convert("RGBA"),
        "d.png": red.quantize(),
        "deep/e.webp": red,
        "f.jpg": Image.new("L", (9, 30), 90),
    }
    for name, image in kinds.items():
        save(f"set/one/{name}", image)
    cv2.imwrite("set/one/g.png", np.full((9, 9), 90 * 257, np.uint16))
    for clutter in ("set/one/notes.txt", "set/one/._a.jpg", "set/.DS_Store"):
        Path(clutter).write_text("not an image")
    images = data_net("set", 7, crop_size=8, resize_shorter_side=8).forward()["data"]
    np.testing.assert_allclose(
        images.mean((2, 3)), [COLOURS["red"]] * 5 + [(90, 90, 90)] * 2, atol=3
    )


def test_the_test_transform(rng):
    pixels = rng.integers(0, 256, (12, 20, 3), np.uint8)
    save("set/one/a.png", Image.fromarray(pixels))
    mean, deviation = np.array([[1, 2, 3], [4, 5, 6]])[..., None, None]
    net = data_net(
        "set",
        1,
        crop_size=4,
        resize_shorter_side=6,
        random_resized_crop=True,
        mean_value=[1, 2, 3],
        std_value=[4, 5, 6],
    )
    halved = pixels.reshape(6, 2, 10, 2, 3).mean((1, 3)).transpose(2, 0, 1)
    np.testing.assert_allclose(
        net.forward()["data"][0], (halved[:, 1:5, 3:7] - mean) / deviation, atol=0.51 / 4
    )


def test_random_boxes_cover_the_stated_ranges():
    boxes = [random_box(300, 300, random.Random(seed)) for seed in range(2000)]
    rows, columns = np.array([[side.stop - side.start for side in box] for box in boxes]).T
    assert max(side.stop for box in boxes for side in box) == 300
    assert [(rows * columns).min() / 300**2, (rows * columns).max() / 300**2] == pytest.approx(
        [0.08, 1], abs=0.02
    )
    assert [(rows / columns).min(), (rows / columns).max()] == pytest.approx(
        [3 / 4, 4 / 3], abs=0.02
    )
    assert random_box(10, 1000, random.Random(0)) == (slice(0, 10), slice(493, 506))


def test_random_crops_differ_and_follow_the_seed(rng):
    save("set/one/a.png", Image.fromarray(rng.integers(0, 256, (40, 50, 3), np.uint8)))
    batches = []
    for threads in (1, 3):
        caffe.set_random_seed(1)
        caffe.set_num_threads(threads)
        batches.append(
            data_net("set", 6, caffe.TRAIN, crop_size=8, random_resized_crop=True).forward()["data"]
        )
    assert_close(*batches, 0)
    assert len(np.unique(batches[0], axis=0)) == 6


def test_validation_labels_follow_the_training_classes():
    root = Path(photos(count=1))
    (root / "val/blue").rename(root / "val/.blue")
    assert data_net(str(root / "val"), 2, crop_size=8).forward()["label"].tolist() == [1, 2]
    (root / "val/.blue").rename(root / "val/bleu")
    with pytest.raises(caffe.Error, match="training set lacks: bleu"):
        data_net(str(root / "val"), 2, crop_size=8)


def test_training_mixes_the_classes_and_a_whole_set_is_no_source():
    labels = data_net(f"{photos()}/train", 12, caffe.TRAIN, crop_size=8).forward()["label"].tolist()
    assert labels != sorted(labels) == [0] * 4 + [1] * 4 + [2] * 4
    with pytest.raises(caffe.Error, match="parts of a data set, not classes"):
        data_net(photos(), 1, crop_size=8)


@pytest.mark.parametrize("keep", [0, 20, -300])
def test_an_unreadable_file_is_named(keep, rng):
    broken = Path(photos(), "train/green/001.JPEG")
    save(broken, Image.fromarray(rng.integers(0, 256, (40, 50, 3), np.uint8)))
    broken.write_bytes(broken.read_bytes()[:keep])
    with pytest.raises(caffe.Error, match=r"green/001\.JPEG"):
        data_net(
            str(broken.parents[1]), 12, caffe.TRAIN, crop_size=8, random_resized_crop=True
        ).forward()


def test_reading_goes_on_after_fork():
    net = data_net(f"{photos()}/train", 12, caffe.TRAIN, crop_size=300, random_resized_crop=True)
    net.forward()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(
        target=lambda: results.put([net.forward()["data"].sum() for _ in range(3)])
    )
    with warnings.catch_warnings(
        action="ignore", category=DeprecationWarning
    ):  # a thread is reading ahead
        child.start()
    assert results.get(timeout=60) == [net.forward()["data"].sum() for _ in range(3)]
    child.join()


def test_imagenet300k_selects_without_copying(capsys):
    with pytest.raises(caffe.Error, match="caffe data imagenet300k --from"):
        data_net("dataset:imagenet300k/train", 1)
    assert main(["data", "imagenet300k", "--from", photos(count=302)]) == 0
    assert "900 images of 3 classes" in capsys.readouterr().out
    assert sorted(p.name for p in Path("data-sets").rglob("*.*")) == ["test.json", "train.json"]
    assert "green/299.JPEG" in (listed := Path("data-sets/imagenet300k/train.json").read_text())
    assert "300.JPEG" not in listed
    labels = data_net("dataset:imagenet300k/test", 906, crop_size=8).forward()["label"]
    assert np.bincount(labels.astype(int)).tolist() == [302] * 3


def test_a_new_model_learns_from_folders(device):
    assert (
        main(
            [
                "new",
                "imagenet/repaa-26",
                "model",
                "--data",
                photos(),
                "--image-size",
                "8",
                "--batch-size",
                "12",
            ]
        )
        == 0
    )
    solver = caffe.get_solver("model/solver.prototxt")
    solver.param.base_lr = 0.01
    solver.step(20)
    assert solver.test()["accuracy"] == 1


def test_the_scripts_compare_families_and_draw_attention():
    settings = [
        "--data",
        root := photos(),
        "--families",
        "repaa",
        "--image-size",
        8,
        "--epochs",
        2,
        "--cpu",
        "--out",
        "runs",
    ]
    tables = [run_python(ROOT / "scripts/compare_families.py", *settings) for _ in range(2)]
    assert [table.returncode for table in tables] == [0, 0], tables[0].stderr
    first, resumed = (table.stdout.splitlines()[2].split("|") for table in tables)
    assert first[:3] + first[4:] == resumed[:3] + resumed[4:]
    assert Path("runs/comparison.csv").read_text().splitlines()[1].startswith("repaa-26,")
    files = [
        "runs/repaa-26/deploy.prototxt",
        "runs/repaa-26/snapshots/model_iter_4.caffemodel",
        f"{root}/val/red/000.JPEG",
    ]
    drawn = run_python(ROOT / "scripts/attention_maps.py", *files)
    assert drawn.returncode == 0, drawn.stderr
    assert cv2.imread("attention.png").shape[1] > 1000
