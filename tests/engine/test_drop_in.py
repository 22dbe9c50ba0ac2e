"""What a Caffe project relies on beyond its layers: old files, pycaffe and the other commands."""

import csv
import gc
import shutil
import sys
import types
import weakref
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from google.protobuf import text_format

import caffe
import cases
from caffe import coord_map
from caffe import layers as L
from caffe.cli import main
from caffe.data.readers import DatabaseReader
from caffe.engine.description import Description
from caffe.proto import caffe_pb2
from caffe.proto.files import read_binary, write_binary
from files import write_files
from support import (
    GAUSSIAN,
    ROOT,
    assert_close,
    inputs,
    net_from,
    run_python,
    single_layer,
    solver_from,
    write,
)

MODERN = """
layer { name: "input" type: "Input" top: "x" input_param { shape { dim: [1, 2, 5, 5] } } }
layer { name: "c" type: "Convolution" bottom: "x" top: "c" param { lr_mult: 1 decay_mult: 3 } param { lr_mult: 2 }
        convolution_param { num_output: 3 kernel_size: 3 pad: 1 bias_term: true } }
layer { name: "p" type: "Pooling" bottom: "c" top: "p" pooling_param { pool: AVE kernel_size: 2 } }
layer { name: "l" type: "SoftmaxWithLoss" bottom: "p" }
layer { name: "d" type: "Data" top: "d" data_param { batch_size: 2 } transform_param { scale: 0.5 } }"""
V1 = """input: "x" input_shape { dim: [1, 2, 5, 5] }
layers { name: "c" type: CONVOLUTION bottom: "x" top: "c" blobs_lr: [1, 2] weight_decay: 3
         convolution_param { num_output: 3 kernel_size: 3 pad: 1 bias_term: true } }
layers { name: "p" type: POOLING bottom: "c" top: "p" pooling_param { pool: AVE kernel_size: 2 } }
layers { name: "l" type: SOFTMAX_LOSS bottom: "p" }
layers { name: "d" type: DATA top: "d" data_param { batch_size: 2 scale: 0.5 } }"""
V0 = """input: "x" input_dim: [1, 2, 5, 5]
layers { layer { name: "pad" type: "padding" pad: 1 } bottom: "x" top: "padded" }
layers { layer { name: "c" type: "conv" num_output: 3 kernelsize: 3 biasterm: true blobs_lr: [1, 2] weight_decay: 3 } bottom: "padded" top: "c" }
layers { layer { name: "p" type: "pool" pool: AVE kernelsize: 2 } bottom: "c" top: "p" }
layers { layer { name: "l" type: "softmax_loss" } bottom: "p" }
layers { layer { name: "d" type: "data" batchsize: 2 scale: 0.5 } top: "d" }"""


@pytest.mark.parametrize("old", [V0, V1], ids=["V0", "V1"])
def test_old_nets_are_upgraded(old):
    modern = text_format.Parse(MODERN, caffe_pb2.NetParameter())
    assert main(["upgrade_net_proto_text", write("old", old), "new"]) == 0
    assert Description.read("old").param == Description.read("new").param == modern
    write_binary("old.bin", text_format.Parse(old, caffe_pb2.NetParameter()))
    assert main(["upgrade_net_proto_binary", "old.bin", "new.bin"]) == 0
    assert read_binary("new.bin", caffe_pb2.NetParameter()) == modern
    assert main(["upgrade_net_proto_binary", "old.bin", "new"]) == 1  # it would overwrite


@pytest.mark.parametrize(
    "layer", ['name: "layer" {}', 'layer {{ name: "layer" {} }}'], ids=["V1", "V0"]
)
def test_old_weights_load(layer):
    blob = "blobs { num: 1 channels: 1 height: 1 width: 2 data: [3, 4] }"
    write_binary(
        "old", text_format.Parse(f"layers {{ {layer.format(blob)} }}", caffe_pb2.NetParameter())
    )
    net = single_layer("InnerProduct", (1, 2), num_output=1, bias_term=False)
    net.copy_from("old")
    assert net.params["layer"][0].data.tolist() == [[3, 4]]


def test_solver_types():
    net = 'layer { name: "p" type: "Parameter" top: "p" loss_weight: 1 }'
    assert (
        type(solver_from(net, 'base_lr: 1 lr_policy: "fixed" solver_type: ADAM'))
        is caffe.AdamSolver
    )
    assert main(["upgrade_solver_proto_text", "solver.prototxt", "new"]) == 0
    assert 'type: "Adam"' in Path("new").read_text()
    with pytest.raises(caffe.Error, match="its type is Adam, not SGD"):
        caffe.SGDSolver("new")
    solver_from(net, 'base_lr: 1 lr_policy: "fixed"')
    assert caffe.NesterovSolver("solver.prototxt").param.type == "Nesterov"


def test_ceil_mode():
    assert (
        single_layer("Pooling", (1, 1, 5, 5), kernel_size=2, stride=2, ceil_mode=False)
        .blobs["y"]
        .width
        == 2
    )


def test_missing_layers_are_all_named():
    with pytest.raises(caffe.Error, match=r'no field "warp_param".*does not have: Twist, Warp'):
        net_from('layer { type: "Warp" } layer { type: "Twist" warp_param { order: 1 } }')
    with pytest.raises(caffe.Error, match="WindowData is not supported"):
        net_from('layer { type: "WindowData" }')


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize("form", ["BINARYPROTO", "HDF5"])
def test_snapshots_resume_exactly(form, kind, device):
    write_files()
    whole = cases.open_solver(caffe, kind, f"snapshot: 3 snapshot_format: {form}")
    whole.step(5)
    resumed = cases.open_solver(caffe, kind)
    resumed.restore("solver_iter_3.solverstate" + ".h5" * (form == "HDF5"))
    resumed.step(2)
    np.testing.assert_array_equal(cases.weights_of(resumed.net), cases.weights_of(whole.net))


def test_hdf5_weights_store_shared_blobs_once():
    spec = inputs(x=(1, 3))
    for name in ("a/1", "b"):
        spec[name] = L.InnerProduct(
            spec.x, num_output=2, weight_filler=GAUSSIAN, param={"name": "w"}
        )
    net = net_from(spec)
    net.save_hdf5("w.h5")
    with h5py.File("w.h5") as file:
        assert (list(file["data/a/1"]), list(file["data/b"])) == (["0", "1"], ["1"])
    np.testing.assert_array_equal(
        cases.weights_of(caffe.Net("net.prototxt", "w.h5", caffe.TEST)), cases.weights_of(net)
    )


def test_stages_and_several_test_nets_and_weight_files():
    def layers(stage, value):
        return f'layer {{ name: "{stage}" type: "DummyData" top: "x" include {{ stage: "{stage}" }} dummy_data_param {{ shape {{ dim: [1, 1] }} data_filler {{ value: {value} }} }} }}'

    text = layers("fit", 1) + layers("two", 2) + layers("three", 3)
    for name, value in (("a", 5), ("b", 7)):
        text += f'layer {{ name: "{name}" type: "Scale" bottom: "x" top: "x" }}'
        write_binary(
            name,
            caffe_pb2.NetParameter(
                layer=[{"name": name, "blobs": [caffe.io.array_to_blobproto([value])]}]
            ),
        )
    states = (
        'train_state { stage: "fit" } test_state { stage: "two" } test_state { stage: "three" }'
    )
    solver = solver_from(
        text,
        f'base_lr: 1 lr_policy: "fixed" {states} test_iter: [1, 1] test_interval: 1 weights: "a, b"',
    )
    assert [solver.test(i)["x"].item() for i in range(2)] == [70, 105]


def test_callbacks_and_apply_update(device):
    spec = caffe.NetSpec()
    spec.x = L.Parameter(shape={"dim": [1]})
    spec.y = L.Power(spec.x, scale=3, loss_weight=1)
    solver, events = solver_from(spec, 'base_lr: 1 lr_policy: "fixed"'), []
    (blob,) = solver.net.params["x"]

    def double_gradient():
        blob.diff[...] *= 2

    solver.add_callback(lambda: events.append("start"), double_gradient)
    solver.net.after_forward(events.append)
    solver.net.before_backward(events.append)
    solver.step(1)
    assert (events, blob.data.item()) == (["start", 0, 1, 1, 0], -6)
    solver.param.base_lr, blob.diff[...] = 0.5, 2
    solver.apply_update()
    assert (solver.iter, blob.data.item()) == (2, -7)


@pytest.fixture
def growing(monkeypatch):
    """Python layers whose tops change shape in each pass, as a detector's do."""

    class Rows(caffe.Layer):
        count = 0

        def setup(self, bottom, top):
            top[0].reshape(1, 2)

        def forward(self, bottom, top):
            self.count += 1
            top[0].reshape(self.count + 1, 2)
            top[0].data[...] = self.count

    monkeypatch.setitem(sys.modules, "growing", types.SimpleNamespace(Rows=Rows))
    return lambda *bottoms: L.Python(*bottoms, module="growing", layer="Rows")


@pytest.mark.parametrize("in_the_middle", [False, True])
def test_python_layers_may_change_shapes(in_the_middle, growing, device):
    spec = inputs(seed=(1,))
    spec.rows = growing(*[spec.seed] * in_the_middle)
    spec.fc = L.InnerProduct(spec.rows, num_output=2, bias_term=False, weight_filler={"value": 0.5})
    spec.squared = L.Power(spec.fc, power=2, in_place=True)
    spec.target = growing(*[spec.seed] * in_the_middle)
    spec.loss = L.EuclideanLoss(spec.squared, spec.target)
    solver = solver_from(spec, 'base_lr: 0.01 lr_policy: "fixed"')
    solver.step(2)  # the first has no error; the second has fc = 2, its square 4 and target 2
    assert solver.net.blobs["fc"].shape == (3, 2)
    assert_close(solver.net.params["fc"][0].data, np.full((2, 2), 0.5 - 0.01 * 2 * 4 * 2))
    layer = weakref.ref(solver.net.layer_dict["rows"])
    del solver
    gc.collect()
    assert layer() is None


def test_python_layer_from_the_command():
    spec = caffe.NetSpec()
    spec.y = L.Python(
        L.DummyData(shape={"dim": [1]}, data_filler={"value": 2}),
        module="python_layers",
        layer="Amplify",
        param_str="4",
        loss_weight=1,
    )
    write("net.prototxt", spec.to_proto())
    solver = write(
        "solver.prototxt",
        'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" max_iter: 1 display: 1',
    )
    result = run_python(
        "-m", "caffe", "train", "-solver", solver, "-logtostderr", PYTHONPATH=":".join(sys.path)
    )
    assert "Iteration 1, loss = 1.6" in result.stderr
    assert (
        "Is its folder on PYTHONPATH"
        in run_python("-m", "caffe", "train", "-solver", solver).stderr
    )


def test_dropout_uses_one_mask_both_ways(device, plan):
    net = single_layer("Dropout", (20, 18, 5, 5), dropout_ratio=0.25, in_place=True)
    ones = np.ones((20, 18, 5, 5))
    first = net.forward(x=ones)["y"].copy()
    np.testing.assert_array_equal(net.backward(y=ones)["x"], first)
    assert_close(np.unique(first), [0, 4 / 3])
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert ((first == 0) & (net.forward()["y"] == 0)).mean() == pytest.approx(0.25**2, abs=0.01)


def test_stochastic_pooling(device):
    x = np.tile([1.0, 3.0], (3000, 1, 1, 1))
    net = single_layer("Pooling", x.shape, pool="STOCHASTIC", global_pooling=True)
    y = net.forward(x=x)["y"]
    assert (y == 3).mean() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_array_equal(net.backward(y=np.ones_like(y))["x"], x == y)
    assert_close(caffe.Net("net.prototxt", caffe.TEST).forward(x=x)["y"], np.full(y.shape, 2.5))


def test_clip_and_swish(device):
    x = np.linspace(-100, 100, 401)
    assert_close(single_layer("Clip", x.shape, min=-1, max=6).forward(x=x)["y"], x.clip(-1, 6))
    assert_close(single_layer("Swish", x.shape, beta=2).forward(x=x)["y"], x / (1 + np.exp(-2 * x)))


@pytest.mark.parametrize(
    "chain", ["Sigmoid Dropout", "TanH Scale ReLU", "BatchNorm Scale ReLU Power", "ReLU PReLU ELU"]
)
def test_in_place_chains_have_the_same_gradients(chain, device, plan, rng):
    x, dy = rng.normal(size=(2, 3, 5, 2, 2))
    settings = {
        "Scale": {"filler": GAUSSIAN},
        "Power": {"power": 2},
        "ReLU": {"negative_slope": 0.1},
    }
    results = []
    for in_place in (False, True):
        caffe.set_random_seed(1)
        spec = inputs(x=x.shape)
        top = L.Power(spec.x)
        for kind in chain.split():
            top = getattr(L, kind)(top, in_place=in_place, **settings.get(kind, {}))
        spec.y = L.Power(top)
        net = net_from(spec)
        results.append([net.forward(x=x)["y"], net.backward(y=dy)["x"]])
    assert_close(*results, 1e-6)


def test_hdf5_data_shuffles_and_streams():
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("data", (1 << 22, 1 << 10), "f4", chunks=(4, 1 << 10))[1] = 7
    spec = caffe.NetSpec()
    spec.data = L.HDF5Data(source=write("list", "\ufeffhuge.h5 \r\n\r\n"), batch_size=2)
    assert net_from(spec).forward()["data"][:, 5].tolist() == [0, 7]
    for i in range(2):
        with h5py.File(f"{i}.h5", "w") as file:
            file["data"] = np.arange(10) + 10 * i
    spec.data = L.HDF5Data(source=write("list", "0.h5\n1.h5"), batch_size=8, shuffle=True)
    net = net_from(spec)
    epochs = np.concatenate([net.forward()["data"].copy() for _ in range(10)]).reshape(4, 20)
    assert (np.sort(epochs) == np.arange(20)).all()
    assert len(np.unique(epochs, axis=0)) == 4


def test_image_list_mistakes_are_named(capsys):
    pytest.importorskip("lmdb")
    write_files()
    assert (
        main(
            ["convert_imageset", ".", write("l", "\ufeffimage 0.png  3 \r\n\r\nabsent.png 1"), "db"]
        )
        == 0
    )
    assert "absent.png" in capsys.readouterr().err
    assert (DatabaseReader("db").count, DatabaseReader("db").read(0)[1]) == (1, 3)
    for lines, message in (("absent.png 1", "none of the images"), ("a.png 1\nb.png", "l:2: ")):
        assert main(["convert_imageset", ".", write("l", lines), "other"]) == 1
        assert message in capsys.readouterr().err
        assert not Path("other").exists()
    spec = caffe.NetSpec()
    spec.data = L.ImageData(source=write("l", f"image 0.png 0\n{write('bad.png', 'text')} 1"))
    with pytest.raises(caffe.Error, match=r"bad\.png: it is damaged"):
        net_from(spec)


@pytest.mark.parametrize("backend", ["lmdb", "leveldb"])
def test_convert_and_extract(backend):
    pytest.importorskip("plyvel" if backend == "leveldb" else "lmdb")
    write_files()
    flags = ["-gray", "--noshuffle", "-backend", backend, "-resize_height=2", "--resize_width", "3"]
    assert main(["convert_imageset", *flags, "./", "images.txt", "db"]) == 0
    spec = caffe.NetSpec()
    spec.data = L.Data(source="db", batch_size=2)
    spec.scaled = L.Scale(spec.data, filler={"value": 2})
    net_from(spec).save("w")
    assert main(["extract_features", "w", "net.prototxt", "scaled,data", "a,b", "2", backend]) == 0
    expected = cv2.resize(cv2.imread("image 0.png", cv2.IMREAD_GRAYSCALE), (3, 2))[None]
    np.testing.assert_array_equal(DatabaseReader("a").read(3)[0], 2.0 * expected)
    np.testing.assert_array_equal(DatabaseReader("b").read(0)[0], expected)
    for databases in ("c,c", "c,a"):
        arguments = ["w", "net.prototxt", "scaled,data", databases, "2", backend]
        assert main(["extract_features", *arguments]) == 1
        assert not Path("c").exists()


def test_transformer_and_classifier(rng):
    bgr = rng.integers(0, 256, (6, 6, 3), np.uint8)
    cv2.imwrite("a.png", bgr)
    image = caffe.io.load_image("a.png")
    assert_close(image, bgr[..., ::-1] / 255)
    assert caffe.io.load_image("a.png", color=False).shape == (6, 6, 1)
    spec = inputs(data=(4, 3, 4, 4))
    spec.y = L.Flatten(L.Scale(spec.data))
    net_from(spec).save("w")
    mean = np.ones((3, 9, 9)) * [[[1]], [[2]], [[3]]]
    net = caffe.Classifier(
        "net.prototxt", "w", (6, 6), mean, input_scale=0.5, raw_scale=255, channel_swap=(2, 1, 0)
    )
    planes = (bgr - [1.0, 2, 3]).transpose(2, 0, 1) / 2
    assert_close(net.predict([image], oversample=False), planes[:, 1:5, 1:5].reshape(1, -1))
    net.image_dims = np.array([6.0, 6.0])  # as scripts that compute them give them
    assert_close(net.predict([image], oversample=False), planes[:, 1:5, 1:5].reshape(1, -1))
    five = sum(planes[:, y : y + 4, x : x + 4] for y, x in ((0, 0), (0, 2), (2, 0), (2, 2), (1, 1)))
    assert_close(net.predict([image] * 2)[1], (five + five[..., ::-1]).ravel() / 10)
    assert_close(
        net.transformer.deprocess("data", net.transformer.preprocess("data", image[:4, :4])),
        image[:4, :4],
    )


def test_forward_backward_all(rng):
    x, dy = rng.normal(size=(2, 5, 3))
    outputs, gradients = single_layer("AbsVal", (2, 3)).forward_backward_all(x=x, y=dy)
    assert_close(outputs["y"], abs(x))
    assert_close(gradients["x"], dy * np.sign(x))


def test_coord_map_aligns_a_crop():
    spec = inputs(x=(1, 1, 12, 12))
    centre = {"num_output": 1, "bias_term": False}
    spec.down = L.Convolution(
        spec.x, kernel_size=1, stride=2, pad=4, weight_filler={"value": 1}, **centre
    )
    spec.up = L.Deconvolution(
        L.ReLU(spec.down), kernel_size=3, stride=2, weight_filler={"type": "bilinear"}, **centre
    )
    assert [np.ravel(v).tolist() for v in coord_map.coord_map_from_to(spec.up, spec.x)] == [
        [1],
        [1],
        [-5],
    ]
    spec.y = coord_map.crop(spec.up, spec.x)
    x = np.arange(144.0).reshape(1, 1, 12, 12)
    assert_close(net_from(spec).forward(x=x)["y"][..., :11, :11], x[..., :11, :11])


def test_dlpack_shares_memory(real_device):
    torch = pytest.importorskip("torch") if real_device != "cpu" else np
    net = single_layer("AbsVal", (3,))
    x, y = (torch.from_dlpack(net.blobs[name]) for name in "xy")
    assert net.blobs["x"].__dlpack_device__() == (1 if real_device == "cpu" else 2, 0)
    for value in (-2, -3):
        assert net.blobs["x"].data[0] != value  # a look from the host must not undo what follows
        x[...] = value
        assert net.forward()["y"].tolist() == y.tolist() == [-value] * 3
    net.blobs["x"].data[...] = -4
    net.forward()
    assert y.tolist() == [4] * 3
    torch.from_dlpack(net.blobs["y"].device_diff)[...] = 5
    assert net.backward()["x"].tolist() == [-5] * 3


def test_plugin_builds_and_runs(real_device):
    spec = caffe.NetSpec()
    spec.x = L.Parameter(shape={"dim": [1]})
    spec.y = L.Softsign(L.Power(spec.x, shift=1), plugin_param={"real": 8}, loss_weight=1)
    write("net.prototxt", spec.to_proto())
    write(
        "solver.prototxt",
        'net: "net.prototxt" base_lr: 1 lr_policy: "fixed" max_iter: 1 display: 1',
    )
    plugin = shutil.copy(ROOT / "examples" / "softsign.cpp", "my layer.cpp")
    where = "--cpu" if real_device == "cpu" else "--gpu=0"
    log = run_python(
        "-m",
        "caffe",
        "train",
        "--solver=solver.prototxt",
        "--plugin",
        plugin,
        where,
        CAFFE_KERNEL_DIR="cache",
    ).stderr
    assert "loss = 4\n" in log  # the slope there is 2, which takes the input from 1 to -1
    assert "Iteration 1, loss = -4\n" in log


def test_a_broken_plugin_is_named(monkeypatch):
    monkeypatch.setenv("CAFFE_KERNEL_DIR", "cache")
    with pytest.raises(caffe.Error, match=r"mine\.cpp:1:\d+: error"):
        caffe.load_plugin(write("mine.cpp", "not C++"))


def test_summary(capsys):
    assert (
        main(["summary", "--model", str(ROOT / "models/cifar10/FQReLU-QFC-1-4/deploy.prototxt")])
        == 0
    )
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    assert rows["conv2"] == [
        "QuaternionConvolution",
        "1x16x10x10",
        "1,616",
        f"{100 * 4 * 4 * 25 * 16:,}",
    ]
    assert rows["Total"][0] == f"{5296 + 16 + 16 + 32 + 12:,}"


def test_draw_marks_quaternion_layers():
    pytest.importorskip("pydot")
    assert (
        main(
            [
                "draw",
                str(ROOT / "models/mnist/FQReLU-QIP-1/train_test.prototxt"),
                "net.dot",
                "--phase=TRAIN",
            ]
        )
        == 0
    )
    nodes = [line for line in Path("net.dot").read_text().splitlines() if "shape=box" in line]
    assert [("peripheries" in node) for node in nodes] == [False, *[True] * 8, False]


def test_plot():
    prefix = "I0102 06:36:15.013573 12365 solver.cpp:330] "
    lines = [
        "Iteration 0, Testing net (#1)",
        "    Test net output #0: =top = 0.25",
        "Iteration 20 (2 iter/s, 0s/2 iters), loss = 1.5e-05",
        "    Train net output #0: loss = -nan (* 1 = -nan loss)",
        "Iteration 20, lr = 0.01",
    ]
    assert main(["plot", write("log", "".join(f"{prefix}{line}\r\n" for line in lines))]) == 0
    assert Path("log.png").read_bytes().startswith(b"\x89PNG")
    assert [row[1:] for row in csv.reader(Path("log.csv").read_text().splitlines())][1:] == [
        ["test 1", "'=top", "0", "0.25"],
        ["solver", "loss", "20", "1.5e-05"],
        ["train", "loss", "20", "nan"],
        ["solver", "lr", "20", "0.01"],
    ]
