"""The layers' ONNX exports in their less usual forms, and at other sizes than the file was made at."""

import numpy as np
import pytest
from exporting import assert_agrees, draw, exported, input_layers, layer, net_of
from fork_cases import FORKS, IMAGE, OTHER, image

import caffe
import cases
from caffe.export.onnx.layers import EXPORTS
from caffe.export.onnx.registry import REASONS
from caffe.export.rewrites import REWRITES
from cases import case
from support import net_from

BY_BATCH = "use_global_stats: false"
ATTENTION = "axial_attention_param { heads: 4 num_output: 16 eps: 0.1 "
BOTH_WAYS = "quaternion_recurrent_param { num_output: 2 bidirectional: true "
FLAGS = [[0, 0], [1, 1], [1, 0]]
MORE_FLAGS = [[0, 0, 0], [1, 0, 1], [1, 1, 1], [0, 1, 1], [1, 1, 0]]


# A case, and other bottoms that its file must take.
RESIZED = [
    image("ArgMax", "argmax_param { axis: 1 }"),
    image("ArgMax", "argmax_param { axis: 3 top_k: 2 }"),
    image("ArgMax", "argmax_param { top_k: 2 out_max_val: true }"),
    (case("ArgMax", [np.ones((2, 3, 2)).tolist()], "argmax_param { axis: 2 }"), [np.ones((1, 3, 5)).tolist()]),
    (case("AxialAttention", [IMAGE], ATTENTION + "quaternion_output: true }", 2), [(3, 8, 7, 2)]),
    (case("AxialAttention", [IMAGE], ATTENTION + BY_BATCH + " axis: WIDTH }", 2), [(3, 8, 2, 6)]),
    image("BatchNorm", "batch_norm_param { " + BY_BATCH + " }"),
    (case("BatchNorm", [(4,)]), [(7,)]),
    (case("BatchReindex", [(3, 2), [2, 0]]), [(5, 2), [4, 4, 1]]),
    (case("Concat", [IMAGE, (1, 8, 7, 6)], "concat_param { axis: 0 }"), [OTHER, (5, 8, 10, 13)]),
    (case("Convolution", [IMAGE, IMAGE], "convolution_param { num_output: 2 kernel_size: 3 stride: 2 }", 2), [OTHER, OTHER]),
    (case("Convolution", [(2, 3, 4, 5)], "convolution_param { num_output: 2 kernel_size: 2 axis: 2 }"), [(3, 3, 4, 9)]),
    (case("Convolution", [(4, 5)], "convolution_param { num_output: 2 kernel_size: 2 axis: 0 }"), [(4, 5)]),
    (case("Convolution", [(3, 4)], "convolution_param { num_output: 6 group: 2 kernel_size: 1 }"), [(2, 4)]),
    (case("Deconvolution", [(3, 4)], "convolution_param { num_output: 6 group: 2 kernel_size: 1 }"), [(2, 4)]),
    (case("Crop", [IMAGE, (2, 1, 4, 3)], "crop_param { offset: 2 }"), [OTHER, (3, 1, 8, 5)]),
    (case("Embed", [[[1, 0]]], "embed_param { input_dim: 3 num_output: 2 bias_term: false }"), [[[2, 2, 0], [1, 0, 1]]]),
    (case("Filter", [(3, 2), (3, 1, 2), [1, 0, 2]], "", 2), [(4, 2), (4, 1, 2), [0, 0, 1, 0]]),
    image("Flatten", "flatten_param { axis: 0 end_axis: 2 }"),
    image("Flatten", "flatten_param { axis: 1 end_axis: 2 }"),
    image("FQReLU"),
    image("Im2col", "convolution_param { kernel_h: 3 kernel_w: 2 dilation: 2 stride: 2 pad: 1 }"),
    (case("InnerProduct", [(2, 3)], "inner_product_param { num_output: 4 axis: 0 }"), [(2, 3)]),
    (case("InnerProduct", [IMAGE], "inner_product_param { num_output: 4 axis: 3 }"), [(3, 8, 2, 6)]),
    image("LRN", "lrn_param { alpha: -0.1 k: 2 }"),
    (case("LSTM", [(3, 2, 2, 2), FLAGS, (2, 5)], "recurrent_param { num_output: 3 }"), [(5, 3, 2, 2), MORE_FLAGS, (3, 5)]),
    (case("LSTM", [(3, 2, 4), FLAGS, (1, 2, 3), (1, 2, 3)], "recurrent_param { num_output: 3 expose_hidden: true }", 3), [(5, 3, 4), MORE_FLAGS, (1, 3, 3), (1, 3, 3)]),
    image("ModReLU"),
    image("MVN", "mvn_param { across_channels: true eps: 0.1 }"),
    (case("Parameter", [], "parameter_param { shape { dim: [2, 3] } }"), []),
    image("Pooling", "pooling_param { global_pooling: true }", 2),
    image("Pooling", "pooling_param { global_pooling: true pool: AVE }"),
    (case("Pooling", [cases.Positive(IMAGE)], "pooling_param { pool: STOCHASTIC kernel_size: 3 stride: 2 pad: 1 }"), [cases.Positive(OTHER)]),
    image("QuaternionBatchNorm", "quaternion_batch_norm_param { " + BY_BATCH + " }"),
    image("QuaternionBatchNorm", "quaternion_batch_norm_param { mode: SHARED_VARIANCE " + BY_BATCH + " }"),
    image("QuaternionNorm"),
    image("QuaternionPooling", "pooling_param { kernel_size: 3 stride: 2 pad: 1 }", 2),
    image("QuaternionPooling", "pooling_param { kernel_size: 1 stride: 3 }", 2),
    image("QuaternionPooling", "pooling_param { global_pooling: true }"),
    image("Reduction", "reduction_param { axis: -1 }"),
    image("Reshape", "reshape_param { shape { dim: [0, 2, -1, 0] } }"),
    image("Reshape", "reshape_param { shape { dim: [1, -1, 2] } }"),
    image("Reshape", "reshape_param { axis: 1 num_axes: 1 shape { dim: [2, 4] } }"),
    (case("RNN", [(3, 2, 4), FLAGS], "recurrent_param { num_output: 3 }"), [(5, 3, 4), MORE_FLAGS]),
    (case("Scale", [IMAGE, (2, 8)], "scale_param { axis: 0 }"), [OTHER, (3, 8)]),
    image("Slice", "slice_param { axis: 3 slice_point: [1, 3] }", 3),
    (case("Slice", [IMAGE], "slice_param { axis: 0 }", 2), [(4, 8, 3, 3)]),
    image("SPP", "spp_param { pyramid_height: 3 }"),
    image("SPP", "spp_param { pyramid_height: 3 pool: AVE }"),
    image("Tile", "tile_param { axis: 0 tiles: 2 }"),
    (case("Deconvolution", [IMAGE], "convolution_param { num_output: 2 kernel_size: 3 stride: 2 pad: 1 output_padding: 1 }"), [OTHER]),
    (case("Pooling", [(2, 3, 7)], "pooling_param { kernel_size: 1 stride: 3 }", 2), [(3, 3, 9)]),
    (case("Pooling", [(2, 3, 7)], "pooling_param { global_pooling: true }", 2), [(3, 3, 9)]),
    (case("Pooling", [(1, 2, 3, 4, 5)], "pooling_param { pool: AVE kernel_size: 3 kernel_d: 2 stride: 2 pad: 1 }"), [(2, 2, 4, 5, 4)]),
    (case("QuaternionPooling", [(1, 4, 3, 4, 5)], "pooling_param { kernel_size: 2 stride: 2 stride_d: 1 }", 2), [(2, 4, 4, 5, 4)]),
    image("GroupNorm", "group_norm_param { group: 2 }"),
    image("LayerNorm", "layer_norm_param { axis: 2 affine: false }"),
    (case("QuaternionNormalize", [(2, 3, 8)], "quaternion_normalize_param { axis: -1 }"), [(3, 3, 4)]),
    (case("QuaternionLSTM", [(2, 3, 4), (2, 2, 8), (2, 16), [3, 1]], BOTH_WAYS + "}", 3), [(3, 5, 4), (2, 3, 8), (3, 16), [0, 5, 2]]),
    (case("QuaternionGRU", [(3, 2, 4), [3, 1]], BOTH_WAYS + "time_first: true output: LAST_STEP }"), [(5, 3, 4), [0, 5, 2]]),
    (case("QuaternionRNN", [(2, 3, 4), [3, 1]], BOTH_WAYS + "activation: RELU bias_term: false }", 2), [(3, 5, 4), [0, 5, 2]]),
    (case("MultiHeadAttention", [(2, 3, 8), [3, 1]], "multi_head_attention_param { heads: 2 causal: true }", 2), [(3, 5, 8), [0, 5, 2]]),
    (case("MultiHeadAttention", [(3, 2, 6), (4, 2, 5), [[np.eye(3, 4).tolist()]]], "multi_head_attention_param { heads: 3 projection: REAL time_first: true bias_term: false }"), [(5, 3, 6), (2, 3, 5), [[np.tri(5, 2, -1).tolist()]]]),
    (case("SequenceMean", [(3, 2, 5), [3, 1]], "sequence_mean_param { time_first: true }"), [(5, 3, 5), [0, 5, 2]]),
    *FORKS,
]  # fmt: skip


def test_each_type_has_an_export_or_a_reason():
    types = set(caffe.layer_type_list())
    exportable = EXPORTS.keys() | REWRITES.keys()
    assert types - exportable == REASONS.keys()
    # test_export.py exports every case, and has the others in whole nets.
    assert exportable - {c.type for c in cases.LAYERS} == {"DummyData", "Input", "Silence"}


@pytest.mark.parametrize(("case", "others"), RESIZED, ids=[c.type for c, _ in RESIZED])
def test_layer_at_two_sizes(case, others, rng):
    net, arrays = net_of(case, rng)
    session = exported(net)
    assert_agrees(session, net, arrays)
    assert_agrees(session, net, draw(others, rng))


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("rounding", ["CEIL", "FLOOR"])
def test_pooling_rounds_and_divides_as_caffe_at_each_size(rounding, fixed, rng):
    windows = [
        f"kernel_size: {k} stride: {s} pad_h: {p} pad_w: {p // 2} round_mode: {rounding}"
        for k in (1, 2, 3, 4)
        for s in (1, 2, 3)
        for p in range(min(k, 3))
    ]
    pools = "".join(
        layer("Pooling", "x", f"max{i} mask{i}", f"pooling_param {{ {window} }}")
        + layer("Pooling", "x", f"mean{i}", f"pooling_param {{ pool: AVE {window} }}")
        for i, window in enumerate(windows)
    )
    net = net_from(input_layers(x=(1, 2, 6, 5)) + pools, caffe.TEST)
    session = exported(net, fixed_size=fixed, check=False)
    for size in [(6, 5)] if fixed else [(4, 9), (5, 8), (6, 7), (7, 6), (8, 5), (9, 4)]:
        assert_agrees(session, net, {"x": rng.normal(size=(2, 2, *size)) - 1})
