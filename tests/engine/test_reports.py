"""Faults that Caffe's users have reported, by their number in BVLC/caffe's tracker if they have one.

The others are tested beside the feature that they belong to.
"""

import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

import caffe
from caffe import layers as L
from caffe.cli import main
from support import GAUSSIAN, assert_close, inputs, net_from, single_layer, solver_from, write


def product(outputs=2, **settings):
    spec = inputs(x=(1, 2))
    spec.fc = L.InnerProduct(spec.x, num_output=outputs, **settings)
    return spec


def test_2976_a_wrong_shape_can_be_caught():
    net_from(product(2)).save("w")
    with pytest.raises(
        caffe.Error, match=r'layer "fc": blob 0 is \(2, 2\) in the file but \(3, 2\) in the net'
    ):
        net_from(product(3)).copy_from("w")


def test_2413_a_negative_slope_in_place(device):
    net = single_layer("ReLU", (1, 1), negative_slope=-1, in_place=True)
    net.forward(x=[[-1]])
    assert net.backward(y=[[1]])["x"] == -1


@pytest.mark.parametrize("method", ["MAX", "AVE"])
def test_4252_the_extra_window_is_zero_or_can_be_left_out(method, device):
    ones = np.ones((1, 1, 4, 4))
    assert single_layer("Pooling", ones.shape, pool=method, kernel_size=1, stride=2).forward(
        x=ones
    )["y"][0, 0, 0].tolist() == [1, 1, 0]
    assert single_layer(
        "Pooling", ones.shape, pool=method, kernel_size=1, stride=2, round_mode="FLOOR"
    ).blobs["y"].shape == (1, 1, 2, 2)


def test_6199_clipping_comes_before_iter_size(device):
    spec = caffe.NetSpec()
    spec.w = L.Parameter(shape={"dim": [1]}, loss_weight=2)
    solver = solver_from(spec, 'base_lr: 1 lr_policy: "fixed" clip_gradients: 1 iter_size: 4')
    solver.step(1)
    assert_close(solver.net.params["w"][0].data, [-0.25])


def test_test_nets_start_with_the_training_weights():
    solver = solver_from(
        product(weight_filler=GAUSSIAN),
        'base_lr: 1 lr_policy: "fixed" test_iter: 1 test_interval: 9',
    )
    assert_close(solver.test_nets[0].params["fc"][0].data, solver.net.params["fc"][0].data, 0)


@pytest.mark.parametrize("kind", ["BatchNorm", "QuaternionBatchNorm"])
def test_empty_statistics_get_one_warning_and_stop_training(kind, capsys):
    spec = inputs(x=(2, 4))
    spec.norm = getattr(L, kind)(spec.x)
    solver_from(spec, 'base_lr: 1 lr_policy: "fixed" test_iter: 1 test_interval: 9').step(1)
    assert "statistics" not in capsys.readouterr().err
    net = net_from(spec, caffe.TEST)
    net.forward(), net.forward()
    spec.norm = getattr(L, kind)(spec.x, use_global_stats=True)
    assert capsys.readouterr().err.count("but have none, so their outputs mean nothing: norm") == 1
    solver = solver_from(spec, 'base_lr: 1 lr_policy: "fixed"')
    with pytest.raises(caffe.Error, match='layer "norm": it normalises by stored statistics'):
        solver.step(1)
    solver.net.params["norm"][-1].data[...] = 1
    solver.step(1)


def test_a_missing_filler_gets_a_warning_unless_weights_are_loaded(capsys):
    net_from(product(weight_filler=GAUSSIAN)).save("w")
    net_from(product()).forward()
    assert "their weights are all zero: fc" in capsys.readouterr().err
    caffe.Net("net.prototxt", "w", caffe.TEST).forward()
    assert not capsys.readouterr().err


def test_backward_without_a_loss_warns_once(capsys):
    net = net_from(product(weight_filler=GAUSSIAN), force_backward=False)
    for _ in range(2):
        net.forward()
        assert not net.backward(fc=[[1, 1]])["x"].any()
    assert capsys.readouterr().err.count("needs force_backward: true") == 1


def test_4178_a_net_keeps_its_device_on_a_new_thread(device):
    made = []
    thread = threading.Thread(target=lambda: made.append(net_from(product())))
    thread.start()
    thread.join()
    assert made[0].runner.core.backend.is_gpu == (device != "cpu")


def test_6902_load_image_is_rgb_from_0_to_1():
    cv2.imwrite("a.png", np.full((2, 3, 3), (0, 51, 255), np.uint8))
    image = caffe.io.load_image("a.png")
    assert image.dtype == np.float32
    assert_close(image, np.full((2, 3, 3), (1, 0.2, 0)))


def test_a_constant_mean_of_another_size_is_resized():
    transformer = caffe.io.Transformer({"data": (1, 3, 227, 227)})
    transformer.set_mean("data", np.full((3, 256, 256), 7.0))
    assert_close(transformer.mean["data"], np.full((3, 227, 227), 7))


def test_4693_another_caffe_proto_does_not_clash():
    other = descriptor_pb2.FileDescriptorProto(
        name="caffe.proto", package="caffe", message_type=[{"name": "NetParameter"}]
    )
    descriptor_pool.Default().Add(other)
    assert net_from(product()).forward()["fc"].shape == (1, 2)


def test_a_forgotten_flag_fails_and_no_command_leaves_log_files(monkeypatch, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    solver_from(product(), 'base_lr: 1 lr_policy: "fixed" max_iter: 1')
    assert main(["train", "solver.prototxt"]) == 1
    assert main(["train", "--solver", "solver.prototxt", "--cpu"]) == 0
    assert not list(scratch.iterdir())


def test_step_finds_an_unwritable_folder_before_training():
    solver = solver_from(
        product(),
        f'base_lr: 1 lr_policy: "fixed" snapshot: 9 snapshot_prefix: "{write("file", "")}/in/it"',
    )
    with pytest.raises(caffe.Error, match="cannot write snapshots"):
        solver.step(9)
    assert solver.iter == 0


def test_stored_files_run_no_code(capsys):
    """Weights carry their layers' descriptions, and an .npz file can carry a pickle."""
    Path("planted.py").write_text("open('ran', 'w').close()")
    model = net_from(product()).to_proto()
    model.layer.add(
        name="python", type="Python", python_param={"module": "planted", "layer": "Any"}
    )
    Path("w").write_bytes(model.SerializeToString())
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(".")
        caffe.Net("net.prototxt", "w", caffe.TEST)
    assert not Path("ran").exists()
    np.savez("data.npz", x=np.array([{}]), y=[0])
    assert main(["study", "run", "mnist", "--data", "data.npz", "--out", "study", "--cpu"]) == 1
    assert "never unpickled" in capsys.readouterr().err


def test_a_damaged_lmdb_page_is_named():
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open("db") as database, database.begin(write=True) as transaction:
        for i in range(400):
            transaction.put(
                b"%05d" % i,
                caffe.io.array_to_datum(np.zeros((1, 5, 5), np.uint8)).SerializeToString(),
            )
    content = Path("db/data.mdb").read_bytes()
    Path("db/data.mdb").write_bytes(content[: 3 * 4096] + b"\xfe" * 4096 + content[4 * 4096 :])
    with pytest.raises(caffe.Error, match="the LMDB db is damaged"):
        net_from('layer { type: "Data" top: "x" data_param { source: "db" batch_size: 1 } }')


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_5255_lists_and_prototxts_as_people_save_them(ending):
    Path("mes données").mkdir()
    cv2.imwrite("mes données/é 1.png", np.ones((2, 2), np.uint8))
    lines = {
        "mes données/list.txt": ["é 1.png 3 ", "", "é 1.png\t4"],
        "mes données/net.prototxt": [
            'layer { type: "ImageData" top: "x" top: "y" # note',
            'image_data_param { source: "mes données/list.txt" root_folder: "mes données" batch_size: 2 } } ',
            "",
        ],
    }
    for path, content in lines.items():
        Path(path).write_bytes(ending.join(content).encode("utf-8-sig"))
    assert caffe.Net("mes données/net.prototxt", caffe.TEST).forward()["y"].tolist() == [3, 4]
