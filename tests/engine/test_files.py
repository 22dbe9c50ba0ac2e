"""What is saved opens again, damage is noticed, and no other file is harmed."""

import gc
import io
import os
import resource
import signal
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest

import caffe
from caffe import layers as L
from caffe.cli import main
from caffe.proto import caffe_pb2, wire
from caffe.support.cores import usable_cores
from caffe.support.logs import log
from support import GAUSSIAN, ROOT, inputs, net_from, run_python, solver_from, write


def chain(*names):
    spec = inputs(x=(2, 3))
    for index, name in enumerate(names):
        bottom = list(spec.tops.values())[-1]
        spec[f"y{index}"] = L.InnerProduct(bottom, name=name, num_output=3, weight_filler=GAUSSIAN)
    return spec


def values(net):
    return [blob.data.tolist() for blobs in net.params.values() for blob in blobs]


@contextmanager
def disk_of(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_any_layer_name_comes_back(save):
    net = net_from(chain("/fc/Gemm", "a", "a/0", "a/b", "a//b", "b/", ".", "./c", "..", "7", "é 层", "%", "a\0b"))  # fmt: skip
    getattr(net, save)("w")
    assert values(caffe.Net("net.prototxt", "w", caffe.TEST)) == values(net)


def test_a_layer_that_format_1_put_at_the_root_is_found():
    net = net_from(chain("/fc/Gemm"))
    with h5py.File("w", "w") as file:
        file.create_group("data")
        file["/fc/Gemm/0"], file["/fc/Gemm/1"] = np.eye(3), np.ones(3)
    net.copy_from("w")
    assert values(net) == [np.eye(3).tolist(), [1, 1, 1]]


def test_what_protobuf_could_not_read_is_refused_before_training(monkeypatch):
    spec = inputs(x=(1, 100))
    spec.loss = L.Reduction(L.InnerProduct(spec.x, num_output=200), loss_weight=1)
    settings = 'base_lr: 1 lr_policy: "fixed" max_iter: 1 '
    monkeypatch.setattr(wire, "MOST_BYTES", 200_000)
    solver_from(spec, settings).solve()
    solver = solver_from(spec, settings + 'type: "Adam"')  # whose history is twice the weights
    with pytest.raises(caffe.Error, match="snapshot_format: HDF5"):
        solver.solve()
    assert solver.iter == 0
    monkeypatch.setattr(wire, "MOST_BYTES", 80_000)
    solver_from(spec, settings + "snapshot_format: HDF5").solve()
    with pytest.raises(caffe.Error, match="save_hdf5"):
        solver.net.save("w")


def test_no_cut_and_no_flipped_bit_in_the_layers_gets_through():
    net_from(chain("a", "b")).save("whole")
    content, net = Path("whole").read_bytes(), caffe.Net("net.prototxt", caffe.TEST)
    cuts = [content[:size] for size in range(len(content))]
    flips = [content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :] for i in range(15, len(content))]  # fmt: skip
    for damaged in cuts + flips:
        Path("w").write_bytes(damaged)
        with pytest.raises(caffe.Error, match=r"damaged|cut short|empty"):
            net.copy_from("w")


def test_a_flipped_bit_in_hdf5_is_noticed():
    (net := net_from(chain("a"))).save_hdf5("w")
    content, stored = Path("w").read_bytes(), net.params["a"][0].data.tobytes()
    Path("w").write_bytes(content.replace(stored, bytes([stored[0] ^ 1]) + stored[1:]))
    with pytest.raises(caffe.Error, match="damaged"):
        net.copy_from("w")


def test_edited_and_partial_weights_can_be_fine_tuned_but_not_scored(capsys):
    net_from(chain("a", "b")).save("whole")
    model = caffe_pb2.NetParameter.FromString(Path("whole").read_bytes())
    del model.layer[2:]
    Path("cut").write_bytes(Path("whole").read_bytes()[: model.ByteSize()])
    caffe.Net("net.prototxt", "cut", caffe.TRAIN)
    model.layer[1].blobs[0].data[0] = 7
    Path("part").write_bytes(model.SerializeToString())
    assert caffe.Net("net.prototxt", "part", caffe.TEST).params["a"][0].data[0, 0] == 7
    assert main(["test", "--model", "net.prototxt", "--weights", "part"]) == 1
    assert "there are no weights for: b" in capsys.readouterr().err
    assert main(["test", "--model", "net.prototxt", "--weights", "whole,part"]) == 0
    with pytest.raises(caffe.Error, match="no weights for: b"):
        caffe.Classifier("net.prototxt", "part")
    pytest.importorskip("lmdb")
    for blob, status in (("y0", 0), ("y1", 1)):
        assert main(["extract_features", "part", "net.prototxt", blob, blob, "1", "lmdb"]) == status


@pytest.mark.parametrize("kind", ["BatchNorm", "InnerProduct"])
def test_a_hole_in_loaded_weights_stops_a_prediction_until_it_is_filled(kind):
    net_from(chain("a", "b")).save("w")
    spec = chain("a")
    spec.hole = getattr(L, kind)(spec.y0, **{"num_output": 3} if kind == "InnerProduct" else {})
    spec.b = L.InnerProduct(spec.hole, num_output=3)
    (net := net_from(spec, caffe.TEST)).forward()
    net.copy_from("w")
    net.forward(end="a")
    with pytest.raises(caffe.Error, match=r'layer "hole".*loaded weights lack'):
        net.forward()
    for blob in net.params["hole"]:
        blob.data[...] = 1
    assert net.forward()["b"].any()


@pytest.mark.parametrize(("between", "learns"), [("ReLU", False), ("TanH", True)])
@pytest.mark.parametrize("second", [{}, {"weight_filler": GAUSSIAN}])
def test_zero_weights_train_only_where_they_can_learn(between, learns, second):
    spec = inputs(x=(2, 3))
    spec.a = L.InnerProduct(spec.x, num_output=3)
    spec.dropped = L.Dropout(spec.a, dropout_ratio=0)
    spec.b = L.InnerProduct(
        getattr(L, between)(spec.dropped, in_place=True), num_output=1, **second
    )
    spec.loss = L.Reduction(spec.b, loss_weight=1)
    solver = solver_from(spec, 'base_lr: 1 lr_policy: "fixed"')
    solver.net.forward(x=np.ones((2, 3)))
    if not (learns and second):
        with pytest.raises(caffe.Error, match='layer "a": it has no weight_filler'):
            solver.step(1)
        solver.net.params["a"][0].data[...] = 1
    solver.step(1)
    assert solver.net.params["a"][0].data.all()


@pytest.mark.parametrize(("content", "kind"), [
    (b'\x40\0\0\0\0\0\0\0{"a.weight":{"dtype":"F32"}}', "safetensors"),
    (b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "a PyTorch file"),
    (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    (b"<!DOCTYPE html>\n<html>", "a web page"),
    (b"\x08\x08\x12\x07pytorch\x1a\x032.1\x3a\x00", "an ONNX model"),
    (b"\x93NUMPY\x01\x00", "a NumPy array"),
])  # fmt: skip
def test_a_file_of_another_kind_is_called_what_it_is(content, kind):
    Path("file").write_bytes(content)
    with pytest.raises(caffe.Error, match=kind):
        net_from(chain("a")).copy_from("file")
    with pytest.raises(caffe.Error, match=kind):
        caffe.Net("file", caffe.TEST)


@pytest.mark.parametrize(("arguments", "message"), [
    ("test --model net.prototxt --weights s_iter_1.solverstate", "is a solver state, not a caffemodel"),
    ("train --solver solver.prototxt --snapshot s_iter_1.caffemodel", "is a caffemodel, not a solver state"),
    ("train --solver net.prototxt", '"layer" belongs in a net'),
    ("time --model solver.prototxt", '"net" belongs in a solver'),
    ("study run mnist --out o --data s_iter_1.caffemodel", "is a caffemodel, not a NumPy file"),
])  # fmt: skip
def test_caffes_own_files_in_the_wrong_place_are_named(arguments, message, capsys):
    solver_from(
        chain("a"), 'base_lr: 1 lr_policy: "fixed" max_iter: 1 snapshot_prefix: "s"'
    ).solve()
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("variable", ["CAFFE_NUM_THREADS", "CAFFE_PRECISION", "CAFFE_CHECK"])
def test_a_mistyped_variable_is_one_line(variable):
    result = run_python("-m", "caffe", "device_query", **{variable: "x"})
    assert result.returncode == 1 and result.stderr.startswith(f'caffe: {variable} is "x"')


@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_saving_keeps_modes_and_links(save):
    net = net_from(chain("a"))
    Path("private").touch(0o600)
    Path("soft").symlink_to("private")
    Path("first").write_bytes(bytes(99999))
    Path("hard").hardlink_to("first")
    for name in ("soft", "hard", "n" * 255, os.devnull):
        getattr(net, save)(name)
    assert Path("soft").is_symlink() and Path("private").stat().st_mode & 0o777 == 0o600
    assert Path(os.devnull).is_char_device()
    for name in ("private", "first"):
        assert values(caffe.Net("net.prototxt", name, caffe.TEST)) == values(net)


def test_hdf5_output_keeps_earlier_runs_and_survives_a_full_disk():
    spec = inputs(x=(4, 3000), label=(4,))
    spec.out = L.HDF5Output(spec.x, spec.label, file_name="out.h5", ntop=0)
    net_from(spec).forward()
    net, passes = net_from(spec), 0
    with disk_of(500_000), pytest.raises(caffe.Error, match=r"cannot write out\.h5"):
        for passes in range(99):
            net.forward(x=np.full((4, 3000), passes), label=np.zeros(4))
    with h5py.File("out.h5") as new, h5py.File(next(Path().glob("before-*/out.h5"))) as old:
        assert new["data"][::4, 0, 0, 0].tolist() == list(range(passes)) and passes > 7
        assert len(old["data"]) == 4


def test_plots_and_reports_replace_only_their_own_files(capsys):
    write("log", "I0101 00:00:00.0 1 solver.cpp:1] Iteration 0, loss = 2\n")
    assert [main(["plot", "log"]) for _ in range(2)] == [0, 0]
    write("runs.csv", "a,test_accuracy\n" + "x,0.1\nx,0.2\ny,0.3\ny,0.5\n")
    report = ["study", "report", "runs.csv", "--out", "."]
    for name, command in {"log.png": ["plot", "log"], "r.csv": ["plot", "log", "--out", "r.png"], "anova.csv": report}.items():  # fmt: skip
        write(name, "mine")
        assert main(command) == 1
        assert f"{name} exists" in capsys.readouterr().err and Path(name).read_text() == "mine"


def test_a_killed_command_leaves_no_litter():
    pytest.importorskip("lmdb")
    net_from(chain("a")).save("w")
    Path("out").mkdir()
    arguments = ["extract_features", "w", "net.prototxt", "y0", "out/db", "999999999", "lmdb"]
    with subprocess.Popen([sys.executable, "-m", "caffe", *arguments]) as process:
        while not any(Path("out").glob("*/*/data.mdb")) and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == -signal.SIGTERM and not any(Path("out").iterdir())


def test_comments_and_file_names_may_hold_any_bytes():
    log.setLevel("ERROR")  # pytest's workers cannot pass such names on
    folder = "数据".encode("gbk")
    Path(name := os.fsdecode(folder)).mkdir()
    with h5py.File(f"{name}/d.h5", "w") as file:
        file["x"] = np.ones((2, 1))
    Path(name, "list").write_bytes(folder + b"/d.h5")
    Path(name, "net").write_bytes(b"""# %b
        layer { name: "x" type: "HDF5Data" top: "x" hdf5_data_param { source: "%b/list" batch_size: 2 } }
        layer { name: "s" type: "Scale" bottom: "x" top: "s" loss_weight: 1 }""" % (folder, folder))  # fmt: skip
    Path(name, "solver").write_bytes(b'net: "%b/net" base_lr: 1 lr_policy: "fixed" max_iter: 2' % folder)  # fmt: skip
    caffe.get_solver(f"{name}/solver").solve()
    (solver := caffe.get_solver(f"{name}/solver")).resume()
    assert solver.net.params["s"][0].data.tolist() == [-3]


def test_a_dropped_solver_frees_its_nets_at_once():
    with h5py.File("d.h5", "w") as file:
        file["x"] = np.ones((4, 3))
    spec = caffe.NetSpec()
    spec.x = L.HDF5Data(source=write("list", "d.h5"), batch_size=2)
    spec.y = L.Python(spec.x, module="python_layers", layer="Squash", loss_weight=1)
    gc.disable()
    try:
        solver = solver_from(spec, 'base_lr: 1 lr_policy: "fixed" test_iter: 1 test_interval: 1')
        solver.step(2)
        parts = list(map(weakref.ref, [solver.net, solver.net.runner, *solver.net.layers]))
        del solver
        assert [part() for part in parts] == [None] * len(parts)
    finally:
        gc.enable()


@pytest.mark.parametrize(("groups", "files", "cores"), [
    ("0::/pod/job", {"pod/cpu.max": "350000 100000", "pod/job/cpu.max": "max 100000"}, 3),
    ("0::/", {"cpu.max": "50000 100000"}, 1),
    ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
])  # fmt: skip
def test_threads_respect_a_containers_quota(groups, files, cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        (path := Path("sys/fs/cgroup", name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert usable_cores(Path()) == cores


def test_io_takes_and_raises_what_pycaffe_does():
    datum = caffe.io.array_to_datum(np.ones((1, 2, 2), np.uint8), np.float32(3))
    caffe.io.datum_to_array(datum)[...] = 0
    assert datum.label == 3
    with pytest.raises(ValueError, match="holds 2 values"):
        caffe.io.blobproto_to_array(caffe_pb2.BlobProto(data=[1, 2]))
    with pytest.raises(ValueError, match="no layer"):
        net_from(chain("a")).forward(start="b")
    for source, kind in (("absent.png", FileNotFoundError), (io.BytesIO(b"no image"), OSError)):
        with pytest.raises(kind):
            caffe.io.load_image(source)
    (transformer := caffe.io.Transformer({"x": (1, 3, 2, 2)})).set_mean("x", np.ones((1, 3, 2, 2)))
    assert transformer.mean["x"].shape == (3, 2, 2)


@pytest.mark.parametrize("shape", [[], [1], [1, 1, 1, 1]])
def test_one_value_loads_in_any_shape(shape):
    spec = inputs(x=(1, 4))
    spec.p = L.PReLU(spec.x, channel_shared=True)
    model = caffe_pb2.NetParameter(layer=[{"name": "p", "blobs": [{"data": [2], "shape": {"dim": shape}}]}])  # fmt: skip
    Path("w").write_bytes(model.SerializeToString())
    (net := net_from(spec)).copy_from("w")
    assert net.params["p"][0].data.item() == 2


def test_net_spec_takes_names_and_arrays_and_blames_the_right_layer():
    spec = caffe.NetSpec()
    spec.x, spec.y = L.Input(shape={"dim": np.array([2, 3])}, ntop=2, top=["a", "b"])
    spec.other = L.Input(shape={"dim": range(2, 4)}, ntop=0, top=["c"])
    spec.sum = L.Eltwise(spec.x, bottom="c")
    wiring = [(list(layer.bottom), list(layer.top)) for layer in spec.to_proto().layer]
    assert wiring == [([], ["a", "b"]), ([], ["c"]), (["a", "c"], ["sum"])]
    assert caffe.net_spec.param_name_dict()["LRN"] == "lrn" and not hasattr(spec, "bad")
    with pytest.raises(KeyError):
        L.ReLU(spec.bad)
    for mistake in ({"num_output": 1.5}, {"num_outputs": 1}, {"weight_filler": "xavier"}):
        spec.bad = L.InnerProduct(spec.sum, **mistake)
        with pytest.raises(caffe.Error, match=f'layer "bad": .*{next(iter(mistake))}'):
            spec.to_proto()


@pytest.mark.parametrize(("kind", "setting"), [
    ("MemoryData", "transform_param { scale: 0.5 }"), ("Input", "transform_param { mean_value: 1 }"),
    ("HingeLoss", "loss_param { ignore_label: 0 }"), ("Accuracy", "loss_param { ignore_label: 0 }"),
])  # fmt: skip
def test_a_setting_that_a_layer_cannot_apply_is_refused(kind, setting):
    with pytest.raises(caffe.Error, match=f"{kind} cannot apply"):
        net_from(f'layer {{ name: "x" type: "{kind}" top: "x" {setting} }}')


@pytest.mark.parametrize("suffix", ["caffemodel", "h5"])
def test_checksummed_weights_of_format_1_still_load(suffix):
    net = net_from(chain("/fc/Gemm"))
    net.copy_from(ROOT / f"tests/stored/format_1_sealed.{suffix}")
    assert values(net) == [np.arange(9).reshape(3, 3).tolist(), [0, 0, 0]]
