"""How a description becomes a net, and pycaffe's view of it."""

import gc
import importlib.util
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe import layers as L
from caffe.proto import caffe_pb2
from caffe.proto.files import read_binary, write_binary
from support import GAUSSIAN, assert_close, inputs, net_from, run_python, single_layer, write


def two_layers(first=(), second=(), **loss):
    spec = inputs(x=(2, 3), target=(2, 3))
    spec.a = L.InnerProduct(spec.x, num_output=3, weight_filler=GAUSSIAN, param=list(first))
    spec.b = L.InnerProduct(spec.a, num_output=3, weight_filler=GAUSSIAN, param=list(second))
    spec.loss = L.EuclideanLoss(spec.b, spec.target, **loss)
    net = net_from(spec, force_backward=False)
    net.forward(x=np.arange(6).reshape(2, 3), target=np.ones((2, 3)))
    net.backward()
    return net


def test_splits_have_caffes_names():
    spec = inputs(x=(2, 4))
    spec.relu = L.ReLU(spec.x, in_place=True)
    spec.z, spec.y = L.Softmax(spec.relu), L.Softmax(spec.relu)
    net = net_from(spec)
    assert list(net.blobs) == ["x", "x_relu_0_split_0", "x_relu_0_split_1", "z", "y"]
    assert list(net.layer_dict) == ["x", "relu", "x_relu_0_split", "z", "y"]
    assert (net.inputs, net.outputs) == (["x"], ["y", "z"])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"phase": caffe.TRAIN}, "train plain"),
        ({"phase": caffe.TEST, "level": 2}, "high plain"),
        ({"phase": caffe.TEST, "stages": ["a"]}, ""),
        ({"phase": caffe.TRAIN, "stages": ["b", "a"]}, "train both"),
    ],
)
def test_rules(arguments, expected):
    rules = {
        "always": "",
        "train": "include { phase: TRAIN }",
        "high": "include { min_level: 2 max_level: 2 } include { stage: 'never' }",
        "both": "include { stage: ['a', 'b'] not_stage: 'c' }",
        "plain": "exclude { stage: 'a' }",
    }
    text = "".join(
        f"layer {{ name: '{n}' type: 'Input' top: '{n}' {r} }}" for n, r in rules.items()
    )
    assert list(caffe.Net(write("n.prototxt", text), **arguments).blobs) == [
        "always",
        *expected.split(),
    ]


def test_backward_stops_where_nothing_learns(device, plan):
    net = two_layers(first=[{"lr_mult": 0}] * 2)
    assert net.params["b"][0].diff.any()
    assert not any(blob.diff.any() for blob in (net.blobs["a"], net.blobs["x"], net.params["a"][0]))
    assert not two_layers(propagate_down=[False, False]).params["b"][0].diff.any()


def test_gradients_accumulate_until_cleared(device, plan):
    net = two_layers()
    once, of_blob = net.params["a"][0].diff.copy(), net.blobs["a"].diff.copy()
    net.backward()
    assert_close(net.params["a"][0].diff, 2 * once)
    assert_close(net.blobs["a"].diff, of_blob)
    net.clear_param_diffs()
    assert not net.params["a"][0].diff.any()


def test_shared_weights_get_both_gradients(device, plan):
    net = two_layers([{"name": "w"}], [{"name": "w"}])
    w, x = net.params["a"][0].data.astype(float), net.blobs["x"].data
    error = (x @ w.T @ w.T - 1) / 2
    assert_close(net.params["b"][0].diff, error.T @ x @ w.T + (error @ w).T @ x)


def test_any_top_can_carry_a_loss(device, plan):
    spec = inputs(x=(1, 2))
    spec.a = L.ReLU(spec.x, loss_weight=3)
    spec.b = L.ReLU(spec.a, negative_slope=1)
    spec.c = L.ReLU(spec.b, in_place=True, loss_weight=2)
    net = net_from(spec)
    for _ in range(2):
        net.forward(x=[[1, -1]])
        assert net.backward()["x"].tolist() == [[5, 0]]


def test_reshaping_the_input_is_enough(device, plan, rng):
    net = single_layer("QuaternionConvolution", (1, 4, 5, 5), num_output=2, kernel_size=3)
    x = rng.normal(size=(3, 4, 7, 6))
    small = net.forward(x=x[:1, :, :5, :5])["y"]
    net.blobs["x"].reshape(*x.shape)
    assert_close(net.forward(x=x)["y"][:1, :, :3, :3], small)


def test_views_outlive_reshapes_and_nets(device):
    net = single_layer("ReLU", (2, 3))
    view = net.blobs["x"].data
    view[...] = 7
    net.blobs["x"].reshape(1000, 1000)
    net.forward()
    del net
    gc.collect()
    assert (view == 7).all()


def test_blob_attributes():
    blob = single_layer("ReLU", (2, 3)).blobs["x"]
    assert (blob.shape, blob.count, blob.data.dtype) == ((2, 3), 6, np.float32)
    assert (blob.num, blob.channels, blob.height, blob.width) == (2, 3, 1, 1)
    view, blob.data, blob.diff = blob.data, [1, 2, 3], 4
    blob.data += 1
    assert view.tolist() == [[2, 3, 4]] * 2 and (blob.diff == 4).all()


def test_forward_all_pads_the_last_batch(device, rng):
    x = rng.normal(size=(7, 4))
    assert_close(single_layer("ReLU", (3, 4)).forward_all(x=x)["y"], np.maximum(x, 0))


def test_weights_round_trip(device):
    net = two_layers()
    net.save("w.caffemodel")
    for other in (
        caffe.Net("net.prototxt", "w.caffemodel", caffe.TEST),
        caffe.Net(Path("net.prototxt"), caffe.TEST, weights=Path("w.caffemodel")),
    ):
        np.testing.assert_array_equal(other.params["b"][0].data, net.params["b"][0].data)


def test_old_blob_shapes_and_doubles_load():
    net = two_layers()
    model = caffe_pb2.NetParameter()
    layer = model.layer.add(name="a")
    layer.blobs.add(num=1, channels=1, height=3, width=3, double_data=range(9))
    layer.blobs.add(num=1, channels=1, height=1, width=3, data=[1, 2, 3])
    write_binary("old.caffemodel", model)
    net.copy_from("old.caffemodel")
    assert net.params["a"][0].data.ravel().tolist() == list(range(9))


def test_a_failed_load_changes_nothing_and_a_partial_one_warns(capsys):
    two_layers().save("w.caffemodel")
    model = read_binary("w.caffemodel", caffe_pb2.NetParameter())
    net = two_layers()
    before = net.params["a"][0].data.copy()
    model.layer[3].blobs[0].shape.dim[:] = [1, 9]
    write_binary("bad.caffemodel", model)
    with pytest.raises(
        caffe.Error, match=r'bad.caffemodel: layer "b": blob 0 is \(1, 9\).*\(3, 3\)'
    ):
        net.copy_from("bad.caffemodel")
    np.testing.assert_array_equal(net.params["a"][0].data, before)
    model.layer[3].name = "renamed"
    write_binary("partial.caffemodel", model)
    net.copy_from("partial.caffemodel")
    warnings = capsys.readouterr().err
    assert "no layer takes: renamed" in warnings
    assert "no weights for: b" in warnings


def test_prototxt_as_people_save_it():
    text = "\ufeff# é\r\nlayer: [<name: 'a' \"b\" type: 'Input'; top: 'x', input_param { shape { dim: [0x2, 010] } }>]  \r\n"
    Path("my net é.prototxt").write_bytes(text.encode())
    net = caffe.Net("my net é.prototxt", caffe.TEST)
    assert (list(net.layer_dict), net.blobs["x"].shape) == (["ab"], (2, 8))


def test_net_spec_names_layers_as_pycaffe_does():
    data = L.Input(shape={"dim": [1, 4]})
    net = caffe.to_proto(L.Pooling(L.ReLU(data, in_place=True), pool=caffe.params.Pooling.AVE))
    assert [(x.name, *x.bottom, *x.top) for x in net.layer] == [
        ("Input1", "Input1"),
        ("ReLU1", "Input1", "Input1"),
        ("Pooling1", "Input1", "Pooling1"),
    ]
    assert net.layer[2].pooling_param.pool == 1
    with pytest.raises(caffe.Error, match='Did you mean "num_output"'):
        L.QFC(data, num_outputs=1).to_proto()


def convolve(net):
    return net.forward(x=np.ones(net.blobs["x"].shape))["y"].copy()


def wide_net():
    caffe.set_random_seed(1)
    caffe.set_num_threads(3)
    return single_layer("QuaternionConvolution", (8, 16, 20, 20), num_output=8, kernel_size=3)


def test_nets_run_on_several_threads(device):
    nets = [wide_net() for _ in range(4)]
    caffe.set_mode_cpu()  # the nets stay where they were created
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(convolve, nets * 10))
    assert all((result == results[0]).all() for result in results)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_nets_run_after_fork():
    net = wide_net()
    expected = convolve(net)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(convolve(net)))
    child.start()
    np.testing.assert_array_equal(results.get(timeout=60), expected)
    child.join()


@pytest.mark.parametrize("order", ["{}, caffe", "caffe, {}"])
@pytest.mark.parametrize(
    ("library", "work"),
    [
        ("torch", "int((torch.ones(200, 200) @ torch.ones(200, 200))[0, 0])"),
        ("cv2", "len(cv2.resize(numpy.ones((900, 900)), (200, 200)))"),
        (
            "onnx",
            "onnx.ModelProto.FromString(onnx.ModelProto(ir_version=200).SerializeToString()).ir_version",
        ),
    ],
)
def test_runs_beside_other_libraries(library, work, order):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    wide_net()
    script = f"""import numpy, {order.format(library)}
net = caffe.Net("net.prototxt", caffe.TEST)
for _ in range(3):
    net.forward()
    print({work})"""
    assert run_python("-c", script).stdout.split() == ["200"] * 3


def test_cpu_mode_loads_no_cuda():
    wide_net()
    script = "import caffe; caffe.Net('net.prototxt', 1).forward(); print(open('/proc/self/maps').read())"
    maps = run_python("-c", script).stdout
    assert "qcaffe" in maps
    assert "libcuda" not in maps


def test_the_graph_describes_the_wiring():
    spec = inputs(x=(2, 4))
    spec.a = L.InnerProduct(spec.x, num_output=4, param=[{"name": "w"}, {"lr_mult": 0}])
    spec.b = L.InnerProduct(spec.x, num_output=4, param={"name": "w"})
    spec.loss = L.EuclideanLoss(L.TanH(spec.a), spec.b)
    graph = net_from(spec, force_backward=False).graph
    _, split, a, b, tanh, loss = graph.nodes
    assert [node.is_inserted for node in graph.nodes] == [node is split for node in graph.nodes]
    assert [graph.blob_names[i] for i in loss.bottom] == ["TanH1", "b"]
    assert (a.learns, b.borrowed, a.propagates) == ([True, False], [True, False], [False])
    assert (tanh.traits.keeps_channel_order, a.traits.keeps_channel_order) == (True, False)


@pytest.mark.parametrize("trained", ["a", "other"])
def test_sharing_reaches_every_user_of_a_named_parameter(trained):
    def net_of(*names):
        spec = inputs(x=(2, 4))
        for name in names:
            spec[name] = L.InnerProduct(spec.x, num_output=4, param={"name": "w"})
        return net_from(spec)

    owner, net = net_of(trained), net_of("extra", "a")
    net.share_with(owner)
    owner.params[trained][0].data[...] = 2
    outputs = net.forward(x=np.ones((2, 4)))
    assert (outputs["extra"] == 8).all()
    assert (outputs["a"] == 8).all()
