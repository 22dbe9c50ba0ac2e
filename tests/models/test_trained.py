"""From a user's data to predictions: caffe new, fit, load, predict and export."""

import csv
import io
import json
import pickle
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import caffe
from caffe import layers as L
from caffe import models
from caffe.cli import main
from caffe.proto.files import write_binary
from support import GAUSSIAN, ROOT, assert_close, give_statistics, inputs, run_python, write

CLASSES = ["=red", "grün", "sky blue"]
XAVIER = {"type": "xavier"}


def photos(root, rng, count=8, size=None, classes=CLASSES):
    for name in classes:
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            image = rng.integers(0, 150, (*(size or rng.integers(30, 50, 2)), 3))
            image[..., CLASSES.index(name)] += 100
            Image.fromarray(image.astype("u1")).save(Path(root, name, f"{index}.png"))


def train(model="cifar10/SQReLU-QFC-1-4", *flags, data="photos", folder="m", start=()):
    assert main(["new", model, folder, "--data", data, "--epochs", "6", "--batch-size", "5", *flags]) == 0  # fmt: skip
    assert main(["train", "--solver", f"{folder}/solver.prototxt", *start]) == 0
    return f"{folder}/snapshots/model_best.caffemodel"


def recorded(folder, name):
    rows = csv.DictReader(Path(folder, "snapshots/model_metrics.csv").read_text().splitlines())
    return [float(row["value"]) for row in rows if (row["net"], row["name"]) == ("test", name)]


def test_four_commands_go_from_photos_to_predictions_and_onnx(device, rng, capsysbinary):
    photos("photos/train", rng), photos("photos/val", rng, 3)
    shutil.move(train("cifar10/SQReLU-QFC-1-4", "--recipe", "modern", "--augment"), "w.caffemodel")
    best = int(np.argmax(recorded("m", "accuracy")))
    loss, accuracy = recorded("m", "loss")[best], recorded("m", "accuracy")[best]
    shutil.rmtree("m"), shutil.rmtree("photos/train"), capsysbinary.readouterr()

    model = caffe.load("w.caffemodel")
    assert model.classes == CLASSES and "grün" in repr(model) and accuracy == 1
    assert model.evaluate("photos/val") == pytest.approx({"accuracy": 1, "loss": loss}, 1e-6)
    chances = model.predict("photos/val")
    assert main(["predict", "photos/val/grün", "--weights", "w.caffemodel", "--top", "2", "photos/val/=red/0.png"]) == 0  # fmt: skip
    rows = list(csv.reader(io.StringIO(capsysbinary.readouterr().out.decode())))
    assert rows[0] == ["file", "class", "probability"] and len(rows) == 9
    assert rows[1][:2] == ["photos/val/grün/0.png", "grün"] and rows[7][1] == "'=red"
    assert float(rows[1][2]) == pytest.approx(chances[3, 1], 1e-5)

    assert main(["export", "--weights", "w.caffemodel", "--out", "m"]) == 0
    assert b"RGB images of 3 x 32 x 32, with values from 0 to 255" in capsysbinary.readouterr().out
    session = onnxruntime.InferenceSession("m.onnx")
    x = rng.integers(256, size=(2, 3, 32, 32))
    assert_close(session.run(None, {"data": x.astype("f4")})[0], model.predict(x))
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    model.export("bvlc", "caffe")
    real = caffe.Net("bvlc.prototxt", weights="bvlc.caffemodel")
    assert_close(*real.forward(data=x[:1]).values(), model.predict(x[:1]))


@pytest.mark.parametrize(
    ("name", "size", "shape"),
    [
        ("mnist/FQReLU-QIP-1-4", (20, 26), (3, 20, 26)), ("cifar10/SQReLU-QFC-1-4", (9, 9), (3, 9, 9)),
        ("cifar10/CONV-ReLU-IP", (30, 30), (3, 30, 30)), ("mnist/CONV-ReLU-IP", None, (3, 28, 28)),
        ("imagenet/resnet-18", (16, 24), (3, 16, 24)), ("imagenet/qresnet-18", (16, 16), (3, 16, 16)),
    ],
)  # fmt: skip
def test_any_model_fits_a_folder(rng, name, size, shape):
    photos("photos", rng, 4, size)
    solver = caffe.get_solver(models.build(name, data="photos", batch_size=2).write("m"))
    solver.step(1)
    assert solver.net.blobs["data"].shape == (2, *shape)
    assert (
        solver.net.runner.record_counts[0] == 11
        and solver.test_nets[0].runner.record_counts[0] == 1
    )
    assert caffe.Net("m/deploy.prototxt").blobs["prob"].shape == (1, 3)


def test_resnet_18_has_its_published_size():
    assert caffe.Net(models.build("imagenet/resnet-18").deploy).learned_parameters() == 11_689_512


def test_every_form_of_a_picture_gives_the_same_result(rng):
    photos("photos", rng)
    model, file = caffe.load(train()), "photos/grün/1.png"
    expected, pixels = model.predict(file), np.asarray(Image.open(file))
    forms = [[file], Path(file), iter([Path(file)]), np.array([file]), Image.open(file), [pixels], pixels, pixels[None], pixels.transpose(2, 0, 1), np.dstack([pixels, pixels[..., 0] * 0 + 255])]  # fmt: skip
    for form in forms:
        assert (model.predict(form) == expected).all()
    assert_close(model.predict(caffe.io.load_image(file)), expected, 1e-2)  # resized unrounded
    grey = Image.open(file).convert("L")
    grey.save("grey.png")
    assert (model.predict([grey, np.asarray(grey)]) == model.predict("grey.png")).all()
    assert (pickle.loads(pickle.dumps(model)).predict(file) == expected).all()
    assert (
        main(["predict", "--weights=m/snapshots/model_best.caffemodel", file, "--out=a.npz"]) == 0
    )
    with np.load("a.npz") as stored:
        assert stored["files"] == [file] and (stored[model.outputs[0]] == expected).all()
    assert model.predict([]).shape == (0, 3)
    photos("some", rng, 2, classes=CLASSES[1:])
    assert model.evaluate("some")["accuracy"] == 1


def test_a_bad_file_costs_only_its_own_row(rng, capfd):
    photos("photos", rng, 4)
    weights = train()
    write("photos/grün/bad.jpg", "no picture")
    assert main(["predict", "--weights", weights, "photos", "--out", "p.csv"]) == 1
    assert len(Path("p.csv").read_text().splitlines()) == 13
    assert "bad.jpg" in capfd.readouterr().err
    with pytest.raises(caffe.Error, match=r"bad\.jpg"):
        caffe.load(weights).predict("photos")
    assert main(["predict", "--weights", weights, "photos", "--out", weights]) == 1
    assert caffe.load(weights).classes == CLASSES


@pytest.mark.parametrize("classes", [CLASSES[:2], CLASSES])
def test_fine_tuning_to_other_classes_starts_a_new_head(rng, capfd, classes):
    photos("photos", rng, 4), photos("others", rng, 6, classes=classes)
    if len(classes) == 3:
        Path("others/=red").rename("others/tomato")
    weights = train("cifar10/FQReLU-QIP-1-4")
    old = caffe.load(weights).net.params
    for data, is_new in (("photos", False), ("others", True)):
        capfd.readouterr()
        project = models.build("cifar10/FQReLU-QIP-1-4", data=data).write(f"from-{data}")
        params = caffe.get_solver(project, weights=Path(weights).resolve()).net.params
        assert (params["conv3"][0].data == old["conv3"][0].data).all()
        assert np.array_equal(params["fc1"][0].data, old["fc1"][0].data) != is_new
        assert ('Starting a new head, "fc1"' in capfd.readouterr().err) == is_new


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"FQReLU"', '"SQReLU"', "was a SQReLU there, and is a FQReLU here"),
        ("pool: AVE", "pool: MAX", "had another pooling_param"),
        ('layer {\n  name: "fc2"', 'layer { name: "t" type: "TanH" bottom: "fc1" top: "fc1" } layer { name: "fc2"', '"t" is only there'),
        ('layer {\n  name: "fc2"', 'layer { name: "t" type: "Dropout" bottom: "fc1" top: "fc1" } layer { name: "fc2"', None),
        ('"qhe"', '"qxavier"', None),
    ],
)  # fmt: skip
def test_a_deploy_net_that_is_not_the_trained_one_is_refused(old, new, cause):
    solver = models.build("mnist/FQReLU-QIP-1-4", data="mnist-sample").write("m")
    text = Path("m/train_test.prototxt").read_text()
    assert old in text
    write("m/train_test.prototxt", text.replace(old, new))
    caffe.get_solver(solver).net.save("w.caffemodel")
    if cause:
        with pytest.raises(caffe.Error, match=cause):
            caffe.Net("m/deploy.prototxt", weights="w.caffemodel")
    else:
        x = np.full((1, 1, 28, 28), 51)
        deployed = caffe.Net("m/deploy.prototxt", weights="w.caffemodel").forward(data=x / 255)
        assert_close(deployed["prob"], caffe.load("w.caffemodel").predict(x))


def head(spec):
    spec.q = L.ToQuaternion(spec.data)
    spec.fc = L.QIP(spec.q, num_output=3)
    return spec


@pytest.mark.parametrize("source", ["list", "lmdb"])
def test_caffes_own_sources_keep_their_colour_order_size_and_mean(rng, source):
    photos("photos", rng, 2)
    files = sorted(map(str, Path("photos").rglob("*.png")))
    write("list.txt", "".join(f"{file} {i % 3}\n" for i, file in enumerate(files)))
    write_binary("mean.binaryproto", caffe.io.array_to_blobproto(rng.random((1, 3, 12, 10)) * 99))
    both = {"batch_size": 6, "ntop": 2, "transform_param": {"mean_file": "mean.binaryproto", "crop_size": 7, "scale": 0.01}}  # fmt: skip
    spec = caffe.NetSpec()
    if source == "lmdb":
        assert main(["convert_imageset", "--resize_height=12", "--resize_width=10", "", "list.txt", "db"]) == 0  # fmt: skip
        spec.data, spec.label = L.Data(source="db", **both)
    else:
        spec.data, spec.label = L.ImageData(source="list.txt", new_height=12, new_width=10, **both)
    spec.loss = L.SoftmaxWithLoss(head(spec).fc, spec.label, ntop=1)
    solver = caffe.get_solver(spec, base_lr=0.1, test_iter=1, test_interval=9, snapshot_prefix="m", snapshot_format="HDF5")  # fmt: skip
    loss = solver.test()["loss"]
    solver.snapshot()
    model = caffe.load("m_iter_0.caffemodel.h5")
    model.save("copy.caffemodel")
    older = caffe.load("copy.caffemodel", spec)
    Path("mean.binaryproto").unlink()
    for each in (model, older, caffe.load("copy.caffemodel")):
        for given in (files, [Image.open(file) for file in files]):
            assert -np.log(each.predict(given)[range(6), [0, 1, 2] * 2]).mean() == pytest.approx(loss, 1e-5)  # fmt: skip
    assert model.evaluate(*(["db"] if source == "lmdb" else [files, [0, 1, 2] * 2]))["loss"] == pytest.approx(loss)  # fmt: skip


def test_other_peoples_weights_take_a_prototxt_and_preprocessing(rng, capfd):
    spec = inputs(data=(1, 3, 6, 8))
    spec.fc = L.InnerProduct(spec.data, num_output=3, weight_filler=GAUSSIAN)
    (net := caffe.Net(spec)).save("w.caffemodel")
    cv2.imwrite("a.png", image := rng.integers(256, size=(11, 13, 3)).astype("u1"))
    x = (cv2.resize(image, (8, 6)) - [1, 2, 3]).transpose(2, 0, 1)[None] / 255
    scores = net.forward(data=x)["fc"]
    with pytest.raises(caffe.Error, match="holds only weights"):
        caffe.load("w.caffemodel")
    with pytest.raises(caffe.Error, match="does not say how pictures were prepared"):
        caffe.load("w.caffemodel", spec).predict("a.png")
    assert_close(caffe.load("w.caffemodel", spec).predict(x), scores)
    Path("names.txt").write_text("\ufeffa\r\nb, c\r\nd\r\n\r\n")
    model = caffe.load("w.caffemodel", spec, mean=[1, 2, 3], scale=1 / 255, bgr=True, classes="names.txt")  # fmt: skip
    model.save("one.caffemodel")
    for each in (model, caffe.load("one.caffemodel")):
        assert each.classes == ["a", "b, c", "d"]
        assert_close(each.predict("a.png"), np.exp(scores) / np.exp(scores).sum())
        assert each.evaluate(["a.png"], [each.classes[scores.argmax()]]) == {"accuracy": 1}
    flags = [
        "--model",
        write("n.prototxt", spec.to_proto()),
        "--mean=1,2,3",
        "--scale=1/255",
        "--bgr",
    ]
    assert main(["predict", "--weights", "w.caffemodel", *flags, "a.png"]) == 0
    header, row = capfd.readouterr().out.split()
    assert header == "file,fc[0],fc[1],fc[2]"
    assert_close([list(map(float, row.split(",")[1:]))], scores)
    with pytest.raises(caffe.Error, match="2 class names"):
        model.classes = ["a", "b"]


def test_weights_of_the_first_release_predict_with_their_prototxt():
    folder = ROOT / "tests/stored/run_format_1"
    model = caffe.load(folder / "model_iter_3.caffemodel", folder / "net.prototxt")
    net = caffe.Net(folder / "net.prototxt", weights=folder / "model_iter_3.caffemodel")
    assert model.net.params.keys() == net.params.keys()
    assert model.predict(np.ones((5, *model.inputs[0].shape))).sum() == pytest.approx(5)


def test_weights_import_no_code():
    write("doubling.py", "import caffe\nclass L(caffe.Layer):\n def reshape(s, b, t): t[0].reshape(*b[0].shape)\n def forward(s, b, t): t[0].data[...] = 2 * b[0].data")  # fmt: skip
    write("n.prototxt", caffe.to_proto(L.Python(inputs(x=(1, 2)).x, module="doubling", layer="L")))
    assert run_python("-c", "import caffe; caffe.get_solver(net='n.prototxt', base_lr=0).net.save('w')").returncode == 0  # fmt: skip
    np.save("x.npy", [[1, 2]])
    command = ["-m", "caffe", "predict", "--weights", "w", "x.npy"]
    assert "import it first" in run_python(*command).stderr
    assert run_python(*command, "--python", "doubling").stdout.split()[1] == "x.npy[0],2.0,4.0"


def test_fit_learns_a_regression_of_two_inputs(device, rng):
    a, b = rng.normal(size=(300, 4)), rng.normal(size=(300, 2, 10))
    y = a[:, :2] - 3 * b.mean(2)
    spec = inputs(target=(32, 2), a=(32, 4), b=(32, 2, 10))
    spec.conv = L.Convolution(spec.b, num_output=2, kernel_size=3, weight_filler=XAVIER)
    spec.fc = L.InnerProduct(
        L.Concat(spec.a, L.Flatten(spec.conv)), num_output=2, weight_filler=XAVIER
    )
    spec.loss = L.EuclideanLoss(spec.target, spec.fc)
    model = caffe.fit(spec, {"b": b, "a": a}, y, epochs=30, validation=0.1, type="Adam", base_lr=0.03, keep_best=True)  # fmt: skip
    assert not list(Path().iterdir())
    assert_close(values := model.predict(a, b), y, 0.1)
    assert (model.predict({"a": a[:32], "b": b[:32]}) == values[:32]).all()
    assert model.evaluate(y, a, b)["loss"] == pytest.approx(
        ((values - y) ** 2).sum(1).mean() / 2, 1e-4
    )
    with pytest.raises(caffe.Error, match="an array for each of a, b"):
        model.predict(a)


def test_a_dense_model_keeps_the_size_of_its_pictures(rng):
    spec = inputs(x=(8, 3, 6, 6), y=(8, 3, 6, 6))
    spec.conv = L.Convolution(spec.x, num_output=3, kernel_size=1, weight_filler=XAVIER)
    spec.loss = L.Reduction(L.AbsVal(L.Eltwise(spec.conv, spec.y, coeff=[1, -1])), operation="MEAN", loss_weight=1)  # fmt: skip
    x = rng.random((40, 6, 6, 3))
    model = caffe.fit(spec, x, 1 - x, epochs=60, type="Adam", base_lr=0.05)
    pictures = [rng.integers(256, size=(*size, 3), dtype="u1") for size in ((9, 7), (4, 12))]
    for result, picture in zip(model.predict(pictures), pictures, strict=True):
        assert_close(result, 1 - picture.transpose(2, 0, 1) / 255, 0.02)


@pytest.mark.parametrize("scaled", [lambda x: x, lambda x: x / 255, lambda x: x * 9.0 - 500])
def test_fit_takes_a_models_name_and_images_in_any_range(scaled):
    x, y = caffe.data.named.load("mnist-sample", "test")
    x, names = scaled(x[:, 0]), np.array(list("abcdefghij"))[y]
    model = caffe.fit("mnist/SQReLU-QIP-1-4", x[:1500], names[:1500], epochs=3, validation=(x[1500:], names[1500:]), snapshot_prefix="run/m")  # fmt: skip
    accuracy = (np.take(model.classes, model.predict(x[1500:]).argmax(1)) == names[1500:]).mean()
    assert accuracy > 0.6 and f"test,accuracy,{accuracy}" in Path("run/m_metrics.csv").read_text()


def test_side_heads_and_twin_layers_do_not_reach_the_prediction(rng):
    spec = inputs(x=(4, 5), y=(4,))
    for phase in (caffe.TRAIN, caffe.TEST):
        spec[f"fc{phase}"] = L.InnerProduct(spec.x, num_output=3, weight_filler=GAUSSIAN, param=[{"name": "w"}, {"name": "b"}], include={"phase": phase})  # fmt: skip
    spec.norm = L.BatchNorm(spec.fc0)
    spec.side = L.InnerProduct(spec.x, num_output=3)
    spec.side_loss = L.SoftmaxWithLoss(spec.side, spec.y, loss_weight=0.3)
    spec.loss = L.SoftmaxWithLoss(spec.norm, spec.y)
    (param := spec.to_proto()).layer[3].top[0] = "fc0"
    solver = caffe.get_solver(param, base_lr=0.1, test_iter=1, test_interval=1)
    give_statistics(solver.net)
    solver.net.save("w.caffemodel")
    x, y = rng.normal(size=(4, 5)), [0, 1, 2, 0]
    expected = solver.test_nets[0].forward(x=x, y=y)["loss"]
    assert caffe.load("w.caffemodel").evaluate(x, y) == pytest.approx({"loss": float(expected)})


@pytest.mark.parametrize(
    ("data", "settings", "cause"),
    [
        ([np.ones((9, 5))], {}, "an array for each of x, y"),
        ([np.ones((9, 6)), np.ones(9)], {}, r"x: its items have shape \(6,\), but the net takes \(5,\)"),
        ([np.ones((9, 5)), np.full(9, 3)], {}, "label 3 is out of range"),
        ([np.ones((9, 5)), np.ones(9)], {"epochs": 0}, "epochs must be"),
        ([np.ones((9, 5)), np.ones(9)], {"lr": 1}, 'no field "lr"'),
        ([[[1], [1, 2]], [0, 0]], {}, "differ in shape"),
    ],
)  # fmt: skip
def test_fit_names_a_mistake(data, settings, cause):
    spec = inputs(x=(4, 5), y=(4,))
    spec.loss = L.SoftmaxWithLoss(L.InnerProduct(spec.x, num_output=3), spec.y)
    with pytest.raises(caffe.Error, match=cause):
        caffe.fit(spec, *data, **settings)
