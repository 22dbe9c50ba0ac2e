"""Prototxt and weights files as Caffe's forks write them."""

import sys
from pathlib import Path

import numpy as np
import pytest

import caffe
from caffe import layers as L
from caffe.coord_map import UndefinedMapException, coord_map, coord_map_from_to
from caffe.proto import caffe_pb2, wire
from support import assert_close, inputs, net_from, single_layer, write


def write_weights(*blobs, after=b"", name="layer"):
    """`after` are more bytes of the layer's message."""
    blobs = [caffe.io.array_to_blobproto(b) if isinstance(b, np.ndarray) else b for b in blobs]
    layer = caffe_pb2.LayerParameter(name=name, blobs=blobs).SerializeToString() + after
    Path("w.caffemodel").write_bytes(b"".join(wire.field(caffe_pb2.NetParameter, "layer", [layer])))
    return "w.caffemodel"


def raw_blob(raw, kind):
    return caffe_pb2.BlobProto(shape={"dim": [3]}, raw_data=raw, raw_data_type=kind)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("FLOAT16", "<f2"), ("FLOAT", "<f4"), ("DOUBLE", "<f8")]
)
def test_raw_blobs(kind, dtype):
    values, net = np.array([0.1, -2, 6e-8], dtype), single_layer("PReLU", (1, 3))
    net.copy_from(write_weights(blob := raw_blob(values.tobytes(), kind)))
    np.testing.assert_array_equal(net.params["layer"][0].data, values.astype("f"))
    blob.raw_diff, blob.raw_diff_type = np.array([1, 2, 3], "<f2").tobytes(), blob.FLOAT16
    assert caffe.io.blobproto_to_array(blob, return_diff=True).tolist() == [1, 2, 3]
    blob.data.extend([4, 5, 6])
    assert caffe.io.blobproto_to_array(blob).tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("size", "kind", "message"),
    [(7, "FLOAT16", "has 7 bytes"), (8, "FLOAT", "holds 2 values"), (12, "INT", "is INT")],
)
def test_bad_raw_blobs_are_named(size, kind, message):
    with pytest.raises(caffe.Error, match=f'w.caffemodel: layer "layer": .*{message}'):
        single_layer("PReLU", (1, 3)).copy_from(write_weights(raw_blob(bytes(size), kind)))


def test_fields_whose_numbers_clash_are_skipped():
    # PSPNet's mat_write_param, whose string would be the shape of BVLC's parameter_param.
    clash = b"\x8a\x09\x06\x0a\x04out/"
    net = single_layer("PReLU", (1, 3))
    net.copy_from(file := write_weights(np.arange(3.0), after=clash))
    assert net.params["layer"][0].data.tolist() == [0, 1, 2]
    with pytest.raises(Exception, match="parsing"):
        caffe_pb2.NetParameter.FromString(Path(file).read_bytes())


def test_the_weights_schema_agrees_with_the_whole_one():
    model = caffe_pb2.NetParameter(name="net", trained={"class_name": ["cat"]})
    own = {"name": "a", "blobs": [{"data": [1]}]}
    model.layer.add(**own)
    model.layers.add(**own, layer=own)
    weights = caffe_pb2.NetWeights.FromString(model.SerializeToString())
    assert str(weights) == str(model)


STATISTICS = {"mean": [1, 2], "variance": [4, 9], "scale": [3, -1], "bias": [5, 7]}


@pytest.mark.parametrize("shape", [(2,), (1, 2, 1, 1)])
@pytest.mark.parametrize("order", ["mean variance - scale bias", "scale bias mean variance -"])
def test_both_orders_of_nvcaffe_batch_norm(order, shape):
    blobs = [
        np.reshape(STATISTICS[name], shape) if name in STATISTICS else np.full([1] * len(shape), 77)
        for name in order.split()
    ]
    net = single_layer("BatchNorm", (1, 2), scale_bias=True, phase="TEST")
    net.fill_from([write_weights(*blobs)])
    assert_close(net.forward(x=[[3, 8]])["y"], [[8, 5]])


def test_three_blobs_mean_what_they_do_in_bvlc():
    net = single_layer("BatchNorm", (1, 2), scale_bias=True, phase="TEST")
    net.fill_from([write_weights(np.array([4, 8]), np.array([16, 36]), np.array([4]))])
    assert_close(net.forward(x=[[3, 8]])["y"], [[1, 2]])


@pytest.mark.parametrize(
    ("kind", "settings", "count", "message"),
    [
        ("BatchNorm", {}, 5, "scale_bias: true"),
        ("BN", {}, 4, "as in PSPNet"),
        ("BN", {"frozen": True}, 2, "as in SegNet"),
        ("BN", {}, 3, "3 blobs where the net has 2"),
    ],
)
def test_another_fork_s_batch_norm_is_named(kind, settings, count, message):
    with pytest.raises(caffe.Error, match=message):
        single_layer(kind, (1, 2), **settings).copy_from(write_weights(*np.ones((count, 2))))


@pytest.mark.parametrize("settings", [{"scale_bias": True}, {"slope_filler": {"value": 1}}])
def test_missing_statistics_are_noticed(settings):
    kind = "BatchNorm" if "scale_bias" in settings else "BN"
    single_layer(kind, (1, 2), phase="TEST", **settings).save("w.caffemodel")
    with pytest.raises(caffe.Error, match="stored statistics, but has none"):
        single_layer(kind, (1, 2), phase="TEST", **settings).fill_from(["w.caffemodel"])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("save", ["save", "save_hdf5"])
def test_weights_are_saved_and_loaded_again(save, channels, rng):
    spec = inputs(x=(1, channels, 2, 2))
    spec.y = L.Normalize(L.BN(L.BN(L.BatchNorm(spec.x, scale_bias=True)), frozen=True))
    first, second = net_from(spec, caffe.TEST), net_from(spec, caffe.TEST)
    for blob in (blob for blobs in first.params.values() for blob in blobs):
        blob.data[...] = rng.uniform(1, 2, blob.shape)
    getattr(first, save)("w")
    second.fill_from(["w"])
    x = rng.normal(size=(1, channels, 2, 2))
    np.testing.assert_array_equal(first.forward(x=x)["y"], second.forward(x=x)["y"])


@pytest.mark.parametrize(("settings", "listed"), [({}, "other"), ({"eps": 1e-9}, "layer")])
def test_normalize_without_a_blob_keeps_scale_1(settings, listed, caplog):
    net = single_layer("Normalize", (1, 2), **settings)
    net.fill_from([write_weights(name=listed)])
    assert_close(net.forward(x=[[3, 4]])["y"], [[0.6, 0.8]])
    assert not caplog.records


def test_settings_without_effect_are_accepted():
    net = net_from("""
        default_forward_type: FLOAT16 default_backward_type: FLOAT16 default_forward_math: FLOAT
        default_backward_math: FLOAT global_grad_scale: 100 global_grad_scale_adaptive: true
        input: "x" input_shape { dim: [1, 1, 1, 1] }
        layer { name: "a" type: "Convolution" bottom: "x" top: "a" forward_type: FLOAT16
                backward_type: FLOAT forward_math: FLOAT backward_math: DOUBLE
                convolution_param { num_output: 4 kernel_size: 1 weight_filler { value: 0.1 }
                                    cudnn_convolution_algo_seeker: FINDEX } }
        layer { name: "b" type: "ReLU6" bottom: "a" top: "a" relu6_param { engine: CAFFE } }
        layer { name: "c" type: "PriorBox" bottom: "a" bottom: "x" top: "c" prior_box_param { min_size: 1 } }
        layer { name: "y" type: "DetectionOutput" bottom: "a" bottom: "a" bottom: "c" bottom: "x" top: "y"
                detection_output_param { num_classes: 4 keep_top_k: 1 clip: 1 visualize: true
                    visualize_threshold: 0.5 save_file: "a.avi"
                    save_output_param { output_directory: "out" label_map_file: "absent" num_test_image: 9
                        resize_param { prob: 1 resize_mode: WARP height: 3 interp_mode: LINEAR } } } }""")  # fmt: skip
    assert_close(net.forward(x=[[[[1]]]])["y"], [[[[0, 1, 0.1, 0.01, 0.01, 1, 1]]]], 1e-6)


def test_v1_layers_of_forks():
    net = net_from("""
        input: "x" input_dim: [1, 1, 1, 2]
        layers { name: "a" type: UPSAMPLE bottom: "x" top: "a" upsample_param { scale: 2 } }
        layers { name: "b" type: INTERP bottom: "a" top: "b" interp_param { height: 1 width: 3 } }
        layers { name: "y" type: BN bottom: "b" top: "y" blobs_lr: [1, 1]
                 bn_param { bn_mode: INFERENCE scale_filler { value: 2 } } }""")
    assert_close(net.forward(x=[[[[1, 2]]]])["y"], [[[[2, 3, 4]]]])


@pytest.mark.parametrize(("layers", "message"), [
    ('type: "MultiBoxLoss"', r"MultiBoxLoss is from SSD \(weiliu89/caffe\)"),
    ('type: "ROIAlign" roi_pooling_param { pooled_h: 7 }', "ROIAlign is from .*cascade-rcnn"),
    ('type: "ROIAlign" roi_align_param { pooled_h: 7 }', "ROIAlign is from .*Mask-RCNN"),
    ('type: "MatRead" } layer { type: "Odd" } layer { type: "MatWrite"', "MatRead, MatWrite are from .*PSPNet"),
    ('type: "DetectionOutput" detection_output_param { objectness_score: 0.1 }', "from RefineDet"),
])  # fmt: skip
def test_a_refusal_names_the_fork(layers, message):
    with pytest.raises(caffe.Error, match=message):
        net_from(f"layer {{ {layers} }}")


def proposal_net(param_str, anchors=9, phase=caffe.TEST):
    spec = inputs(scores=(1, 2 * anchors, 30, 30), deltas=(1, 4 * anchors, 30, 30), image=(1, 3))
    own = {"module": "rpn.proposal_layer", "layer": "ProposalLayer", "param_str": param_str}
    spec.rois = L.Python(spec.scores, spec.deltas, spec.image, **own)
    return net_from(spec, phase)


@pytest.mark.parametrize(("param_str", "anchors", "expected"), [
    ("", 9, {}),
    ("'feat_stride': 8", 9, {"feat_stride": 8}),
    ("'feat_stride': 16 \n'scales': !!python/tuple [4, 8, 16, 32]", 12, {"feat_stride": 16, "scale": [4, 8, 16, 32]}),
    ('{"ratios": [0.5, 2], "scales": (2,)}', 2, {"ratio": [0.5, 2], "scale": [2]}),
    ("scales:\n- 1\n- 2", 6, {"scale": [1, 2]}),
])  # fmt: skip
def test_proposal_stands_in_for_the_python_layer(param_str, anchors, expected):
    net = proposal_net(param_str, anchors)
    own = net.layer_dict["rois"].layer_param.proposal_param
    assert own == caffe_pb2.ProposalParameter(drop_small=True, **expected)
    assert net.blobs["rois"].shape == (300, 5)
    assert proposal_net(param_str, anchors, caffe.TRAIN).blobs["rois"].shape[0] >= 1800


@pytest.mark.parametrize("param_str", ["16", "feat_stride: wide", "feat_stride: 1.5", "depth: 2"])
def test_an_unreadable_param_str_is_refused(param_str):
    with pytest.raises(caffe.Error, match=r'layer "rois": .*param_str'):
        proposal_net(param_str)


@pytest.mark.parametrize(("start", "kind"), [("", "Python"), ("print 'old'\n", "Proposal")])
def test_the_user_s_own_module_comes_first_if_it_imports(start, kind, monkeypatch):
    Path("rpn").mkdir()
    write("rpn/proposal_layer.py", f"{start}import caffe\nclass ProposalLayer(caffe.Layer): pass")
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        assert proposal_net("").layer_dict["rois"].type == kind
    finally:
        for module in ("rpn", "rpn.proposal_layer"):
            sys.modules.pop(module, None)


def test_coordinates_pass_through_the_forks_layers():
    x = L.Input()
    small = L.ReLU6(L.BN(L.ConvolutionDepthwise(x, kernel_size=3, stride=4, pad=1)))
    large = L.Interp(L.Upsample(L.ShuffleChannel(small), scale=2), zoom_factor=2, pad_beg=-1)
    _, scale, offset = coord_map_from_to(x, large)
    assert (scale, offset) == (1, -1)
    with pytest.raises(UndefinedMapException):
        coord_map(L.Interp(x, height=4, width=4).fn)


@pytest.mark.parametrize("form", ["packed", "in two runs", "one by one"])
def test_a_blobs_data_may_be_written_in_any_way_that_protobuf_allows(form):
    numbers = [np.float32(n).tobytes() for n in (1, 2, 3)]
    data = {
        "packed": wire.numbered(5, numbers),
        "in two runs": wire.numbered(5, numbers[:1]) + wire.numbered(5, numbers[1:]),
        "one by one": [b"\x2d" + number for number in numbers],
    }[form]
    shape = caffe_pb2.BlobProto(shape={"dim": [3]}).SerializeToString()
    layer = [*wire.numbered(7, [*data, shape]), *wire.numbered(1, [b"p"])]
    Path("w").write_bytes(b"".join(wire.numbered(100, layer)))
    net = caffe.Net(caffe.to_proto(L.Parameter(name="p", shape={"dim": [3]})), weights="w")
    assert net.params["p"][0].data.tolist() == [1, 2, 3]
