"""Small nets that run the same way under BVLC Caffe and qcaffe.

tools/record_bvlc.py runs this file under Caffe's Python 3.6, so it keeps to that language.
"""

import sys
from collections import namedtuple

import numpy as np

# A bottom is the shape of a blob that gets a gradient, or a list of fixed values such as labels.
Case = namedtuple("Case", "type bottoms settings tops train")


def case(kind, bottoms, settings="", tops=1, train=False):
    return Case(kind, bottoms, settings, tops, train)


class Positive(tuple):
    """The shape of a blob whose values are above zero."""


IMAGE, WIDE, SEQUENCE = (2, 8, 4, 3), (2, 20, 3, 3), (3, 2, 4)
FIXED_IMAGE = np.sin(np.arange(120.0)).reshape(2, 5, 4, 3).tolist()
CONTINUES = [[0, 1], [1, 0], [1, 1]]
STATE = np.cos(np.arange(6.0)).reshape(1, 2, 3).tolist()
MATRIX = (np.eye(4) + 0.1 * np.arange(16).reshape(4, 4)).tolist()
WINDOW = "kernel_size: 2 stride: 2 pad: 1"

LAYERS = [
    case("AbsVal", [IMAGE]),
    case("Accuracy", [np.sin(np.arange(24.0)).reshape(6, 4).tolist(), [3, 1, 0, 2, 2, 1]], "accuracy_param { top_k: 2 ignore_label: 0 }", 2),
    case("ArgMax", [FIXED_IMAGE], "argmax_param { top_k: 3 out_max_val: true }"),
    case("ArgMax", [FIXED_IMAGE], "argmax_param { top_k: 2 axis: 1 }"),
    case("ArgMax", [FIXED_IMAGE], "argmax_param { axis: -1 out_max_val: true }"),
    case("ArgMax", [[[1, 5, 5, 0], [2, 2, 2, 2]]], "argmax_param { top_k: 2 }"),
    case("AxialAttention", [(2, 3, 3, 2)], "axial_attention_param { heads: 2 num_output: 4 eps: 0.1 }", train=True),
    case("AxialAttention", [(1, 3, 2, 5)], "axial_attention_param { axis: WIDTH heads: 1 num_output: 4 eps: 1 }"),
    case("BNLL", [IMAGE]),
    case("BatchNorm", [WIDE], "batch_norm_param { moving_average_fraction: 0.9 }", train=True),
    case("BatchNorm", [(5, 3)], "", train=True),
    case("BatchNorm", [IMAGE], "batch_norm_param { eps: 0.01 }"),
    case("BatchReindex", [(3, 2, 3), [2, 0, 2, 2]]),
    case("Bias", [WIDE]),
    case("Bias", [IMAGE, (4, 3)], "bias_param { axis: 2 }"),
    case("Clip", [IMAGE], "clip_param { min: -1.0005 max: 0.5005 }"),
    case("Concat", [IMAGE, (2, 3, 4, 3)]),
    case("Concat", [IMAGE, IMAGE], "concat_param { axis: 0 }"),
    case("Concat", [IMAGE, IMAGE], "concat_param { concat_dim: 2 }"),
    case("ContrastiveLoss", [(4, 3), (4, 3), [0, 1, 0, 0]], "contrastive_loss_param { margin: 3 }"),
    case("ContrastiveLoss", [(4, 3), (4, 3), [0, 1, 0, 0]], "contrastive_loss_param { margin: 9 legacy_version: true }"),
    case("Convolution", [IMAGE], "convolution_param { num_output: 2 " + WINDOW + " }"),
    case("Convolution", [IMAGE], "convolution_param { num_output: 6 group: 2 kernel_h: 2 kernel_w: 1 dilation: 2 bias_term: false }"),
    case("Convolution", [(2, 18, 5, 4)], "convolution_param { num_output: 18 group: 18 kernel_size: 3 pad: 1 stride: 2 }"),
    case("Convolution", [(2, 2, 3, 3, 4)], "convolution_param { num_output: 3 kernel_size: [2, 1, 3] pad: 1 }"),
    case("Convolution", [(2, 2, 3, 3, 2)], "convolution_param { num_output: 2 group: 2 kernel_size: 2 pad: 1 }"),
    case("Crop", [IMAGE, np.zeros((1, 3, 2, 2)).tolist()], "crop_param { axis: 1 offset: [4, 1, 0] }"),
    case("Deconvolution", [IMAGE], "convolution_param { num_output: 6 group: 2 kernel_size: 3 stride: 2 pad: 1 }"),
    case("Deconvolution", [(1, 5, 2, 3)], "convolution_param { num_output: 5 group: 5 kernel_size: 4 stride: 2 pad: 1 }"),
    case("Deconvolution", [(2, 2, 5)], "convolution_param { num_output: 3 kernel_size: 2 dilation: 2 stride: 3 }"),
    case("Dropout", [IMAGE]),
    case("ELU", [IMAGE], "elu_param { alpha: 0.7 }"),
    case("Eltwise", [IMAGE] * 3, "eltwise_param { coeff: [1, -2, 0.5] }"),
    case("Eltwise", [IMAGE] * 3, "eltwise_param { operation: PROD }"),
    case("Eltwise", [IMAGE] * 3, "eltwise_param { operation: MAX }"),
    case("Embed", [[[4, 0, 4], [1, 4, 2]]], "embed_param { input_dim: 6 num_output: 19 }"),
    case("EuclideanLoss", [IMAGE, IMAGE]),
    case("Exp", [IMAGE], "exp_param { base: 2 scale: 0.5 shift: 1 }"),
    case("FQReLU", [IMAGE]),
    case("Filter", [(3, 2, 2), [1, 0, 2]]),
    case("Flatten", [IMAGE]),
    case("HingeLoss", [(3, 4), [3, 1, 0]]),
    case("HingeLoss", [(3, 4), [3, 1, 0]], "hinge_loss_param { norm: L2 }"),
    case("Im2col", [IMAGE], "convolution_param { " + WINDOW + " }"),
    case("InfogainLoss", [(3, 4, 2), [[3, 1], [0, 0], [2, 1]], MATRIX], "loss_param { ignore_label: 1 }"),
    case("InfogainLoss", [(3, 4), [3, 1, 0]], 'infogain_loss_param { source: "matrix.binaryproto" }'),
    case("InnerProduct", [IMAGE], "inner_product_param { num_output: 2 }"),
    case("InnerProduct", [IMAGE], "inner_product_param { num_output: 5 axis: 2 transpose: true }"),
    case("LRN", [IMAGE], "lrn_param { alpha: 0.8 k: 2 }"),
    case("LRN", [IMAGE], "lrn_param { local_size: 3 k: 2 beta: 0.6 norm_region: WITHIN_CHANNEL }"),
    case("LSTM", [SEQUENCE, CONTINUES], "recurrent_param { num_output: 3 }"),
    case("LSTM", [SEQUENCE, CONTINUES, (2, 5), STATE, STATE], "recurrent_param { num_output: 3 expose_hidden: true }", 3),
    case("LSTMUnit", [(1, 2, 3), (1, 2, 12), [[0, 1]]], "", 2),
    case("Log", [Positive(IMAGE)], "log_param { base: 10 scale: 2 shift: 1 }"),
    case("MVN", [IMAGE]),
    case("MVN", [(3, 5)], "mvn_param { across_channels: true normalize_variance: false }"),
    case("ModReLU", [WIDE]),
    case("MultinomialLogisticLoss", [Positive((3, 4)), [3, 1, 0]]),
    case("PReLU", [WIDE]),
    case("PReLU", [IMAGE], "prelu_param { channel_shared: true }"),
    case("Parameter", [], "parameter_param { shape { dim: [2, 3] } }"),
    case("Pooling", [IMAGE], "pooling_param { " + WINDOW + " }"),
    case("Pooling", [(1, 2, 6, 7)], "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
    case("Power", [Positive(IMAGE)], "power_param { power: 1.5 scale: 2 shift: 1 }"),
    case("Power", [IMAGE], "power_param { power: 2 }"),
    case("PHM", [IMAGE], "phm_param { num_output: 6 n: 2 }"),
    case("PHMConvolution", [IMAGE], "phm_param { n: 2 } convolution_param { num_output: 4 group: 2 " + WINDOW + " }"),
    case("Python", [IMAGE], 'python_param { module: "python_layers" layer: "Amplify" param_str: "3" }'),
    case("QFC", [IMAGE], "inner_product_param { num_output: 2 }"),
    case("QIP", [IMAGE], "inner_product_param { num_output: 2 }"),
    case("QuaternionBatchNorm", [IMAGE], train=True),
    case("QuaternionBatchNorm", [IMAGE], "quaternion_batch_norm_param { eps: 1 }"),
    case("QuaternionBatchNorm", [WIDE], "quaternion_batch_norm_param { mode: SHARED_VARIANCE }", train=True),
    case("QuaternionBatchNorm", [(3, 4)], "quaternion_batch_norm_param { mode: SHARED_VARIANCE }"),
    case("QuaternionDeconvolution", [(2, 8, 2, 3)], "convolution_param { num_output: 2 " + WINDOW + " }"),
    case("QuaternionDropout", [IMAGE]),
    case("QuaternionNorm", [WIDE]),
    case("QuaternionConvolution", [IMAGE], "convolution_param { num_output: 2 " + WINDOW + " }"),
    case("QuaternionPooling", [IMAGE], "pooling_param { " + WINDOW + " }"),
    case("QuaternionPooling", [(2, 4, 5)], "pooling_param { " + WINDOW + " }"),
    case("QuaternionPooling", [(1, 4, 3, 2, 3)], "pooling_param { pool: AVE " + WINDOW + " }"),
    case("QuaternionConvolution", [(2, 8, 3)], "convolution_param { num_output: 2 product: ROTATION " + WINDOW + " }"),
    case("QuaternionDeconvolution", [(1, 4, 2, 3)], "convolution_param { num_output: 2 product: UNIT_ROTATION output_padding: [1, 0] dilation: 2 " + WINDOW + " }"),
    case("QFC", [(2, 8, 2)], "inner_product_param { num_output: 2 product: UNIT_ROTATION transpose: true }"),
    case("PHM", [SEQUENCE], "phm_param { num_output: 6 n: 2 axis: 2 }"),
    case("FromQuaternion", [(2, 4, 2, 3)], "from_quaternion_param { channel_order: BGR }"),
    case("FromQuaternion", [(2, 4)], "from_quaternion_param { grey: true }"),
    case("QuaternionGRU", [SEQUENCE, (2, 3, 4), [2, 0, 1]], "quaternion_recurrent_param { num_output: 1 bidirectional: true }", 2),
    case("QuaternionLSTM", [SEQUENCE, [3, 2]], "quaternion_recurrent_param { num_output: 2 time_first: true }", 3),
    case("QuaternionNormalize", [IMAGE]),
    case("QuaternionRNN", [SEQUENCE], "quaternion_recurrent_param { num_output: 2 bidirectional: true output: LAST_STEP }"),
    case("RNN", [SEQUENCE, CONTINUES, (2, 5)], "recurrent_param { num_output: 3 }"),
    case("RNN", [SEQUENCE, CONTINUES, STATE], "recurrent_param { num_output: 3 expose_hidden: true }", 2),
    case("ReLU", [IMAGE], "relu_param { negative_slope: 0.1 }"),
    case("Reduction", [IMAGE], "reduction_param { axis: 2 operation: MEAN coeff: 2 }"),
    case("Reduction", [IMAGE], "reduction_param { axis: 1 operation: ASUM coeff: 0.1 }"),
    case("Reduction", [(2, 3)], "reduction_param { operation: SUMSQ }"),
    case("Reshape", [IMAGE], "reshape_param { shape { dim: [0, -1, 6] } }"),
    case("SPP", [(2, 2, 9, 7)], "spp_param { pyramid_height: 3 }"),
    case("SPP", [IMAGE], "spp_param { pyramid_height: 1 pool: AVE }"),
    case("SQReLU", [IMAGE]),
    case("Scale", [WIDE], "scale_param { bias_term: true }"),
    case("Scale", [IMAGE, (2, 8)], "scale_param { axis: 0 bias_term: true }"),
    case("Scale", [IMAGE], "scale_param { num_axes: 0 }"),
    case("Scale", [IMAGE], "scale_param { axis: 2 num_axes: -1 }"),
    case("Sigmoid", [IMAGE]),
    case("SigmoidCrossEntropyLoss", [(2, 3), [[0, 0.3, 1], [1, 1, 0]]]),
    case("SigmoidCrossEntropyLoss", [(2, 3), [[0, 7, 1], [1, 1, 7]]], "loss_param { ignore_label: 7 normalization: VALID }"),
    case("Slice", [IMAGE], "slice_param { slice_point: 3 }", 2),
    case("Softmax", [IMAGE]),
    case("SoftmaxWithLoss", [(3, 4), [3, 1, 0]], "loss_param { ignore_label: 1 }"),
    case("Split", [IMAGE], "", 3),
    case("Swish", [IMAGE], "swish_param { beta: 1.5 }"),
    case("TanH", [IMAGE]),
    case("Threshold", [FIXED_IMAGE], "threshold_param { threshold: 0.2 }"),
    case("Tile", [IMAGE], "tile_param { axis: 2 tiles: 3 }"),
    case("ToQuaternion", [(2, 3, 2, 2)]),
    case("ToQuaternion", [(2, 3, 2, 2)], "to_quaternion_param { real_part: LUMINANCE channel_order: BGR }"),
]  # fmt: skip

REGIONS = [[0, 0, 0, 5, 7], [1, 1.5, 2, 3, 9], [1, -4, -4, 2, 1], [0, 20, 20, 30, 30]]
PRIORS = [[[0, 0, 0.5, 0.5, 0.1, 0, 0.5, 0.6, 0.5, 0.4, 0.9, 1], [0.1, 0.1, 0.2, 0.2] * 3]]


def waves(*shape):
    return (np.sin(np.arange(float(np.prod(shape)))).reshape(shape) / 2 + 0.5).tolist()


# The real-valued layers of Caffe's forks, this one among them. BVLC Caffe has no results for them.
FORK_LAYERS = [
    case("Axpy", [(2, 8, 1, 1), IMAGE, IMAGE]),
    case("BN", [IMAGE], "bn_param { bn_mode: LEARN }"),
    case("BN", [IMAGE], "bn_param { bn_mode: INFERENCE }"),
    case("BN", [IMAGE], "bn_param { eps: 0.01 }"),
    case("BN", [IMAGE], "bn_param { momentum: 0.8 }", train=True),
    case("CenterLoss", [(4, 3), [0, 2, 0, 0]], "center_loss_param { num_output: 3 }"),
    case("ConvolutionDepthwise", [IMAGE], "convolution_param { " + WINDOW + " }"),
    case("DepthwiseConvolution", [IMAGE], "convolution_param { num_output: 16 " + WINDOW + " }"),
    case("DetectionOutput", [waves(2, 12), waves(2, 9), PRIORS], "detection_output_param { num_classes: 3 code_type: CENTER_SIZE keep_top_k: 3 confidence_threshold: 0.1 }"),
    case("GELU", [IMAGE]),
    case("GELU", [SEQUENCE], "gelu_param { approximate: true }"),
    case("GeodesicLoss", [(3, 8), (3, 8)]),
    case("GroupNorm", [(2, 6, 3)], "group_norm_param { group: 2 }"),
    case("IoU", [waves(2, 3, 4), [[0, 1, 2, 2], [1, 9, 0, 0]]], "iou_param { ignore_label: 9 }", 2),
    case("L1Loss", [(3, 4), (3, 4)]),
    case("LayerNorm", [SEQUENCE]),
    case("MatMul", [(2, 4, 3), (2, 4, 5)], "mat_mul_param { transpose_a: true }"),
    case("MultiHeadAttention", [(2, 3, 8), [3, 2]], "multi_head_attention_param { heads: 2 causal: true }"),
    case("MultiHeadAttention", [(2, 3, 4), (2, 2, 6), [[1, 1], [0, 1]]], "multi_head_attention_param { projection: PHM } phm_param { n: 2 }"),
    case("PSNR", [waves(2, 3, 4), np.ones((2, 3, 4)).tolist()]),
    case("SequenceMean", [SEQUENCE, [2, 0, 1]]),
    case("Interp", [IMAGE], "interp_param { zoom_factor: 2 }"),
    case("Interp", [(1, 3, 6, 7)], "interp_param { height: 3 width: 8 pad_beg: -1 }"),
    case("Mish", [IMAGE]),
    case("Normalize", [IMAGE]),
    case("Normalize", [IMAGE], "norm_param { across_spatial: false channel_shared: false }"),
    case("PSROIPooling", [IMAGE, REGIONS], "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.5 }"),
    case("Permute", [IMAGE], "permute_param { order: [0, 2, 3, 1] }"),
    case("PriorBox", [FIXED_IMAGE, waves(2, 1, 12, 9)], "prior_box_param { min_size: 3 max_size: 5 aspect_ratio: 2 }"),
    case("PriorBoxClustered", [FIXED_IMAGE, waves(2, 1, 12, 9)], "prior_box_param { width: [2.5, 4] height: [3, 1.5] clip: true }"),
    case("Proposal", [waves(1, 6, 2, 3), waves(1, 12, 2, 3), [[32, 48, 1]]], "proposal_param { scale: 1 min_size: 4 post_nms_topn: 9 }", 2),
    case("ROIPooling", [IMAGE, REGIONS], "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.5 }"),
    case("ReLU6", [IMAGE], "relu6_param { negative_slope: 0.1 }"),
    case("Reorg", [(2, 8, 4, 2)], "reorg_param { stride: 2 }"),
    case("Reorg", [IMAGE], "reorg_param { stride: 2 reverse: true }"),
    case("ShuffleChannel", [IMAGE], "shuffle_channel_param { group: 2 }"),
    case("SmoothL1Loss", [(3, 4), (3, 4), waves(3, 4), waves(3, 4)], "smooth_l1_loss_param { sigma: 1.2 }"),
    case("Upsample", [IMAGE], "upsample_param { scale: 2 }"),
    case("Upsample", [(1, 2, 2, 2), [[[[0, 3], [9, 14]], [[5, 2], [12, 11]]]]]),
]  # fmt: skip
LAYERS += FORK_LAYERS

TRANSFORM = "transform_param { scale: 0.5 crop_size: 3 mean_value: [1, 2, 3] }"
TOPS = 'top: "data" top: "label" '

# Layers without bottoms or tops. Each net runs three times, on the files that files.py writes.
SOURCES = {
    "Data": TOPS + 'data_param { source: "raw" backend: LMDB batch_size: 2 } transform_param { mean_file: "mean.binaryproto" crop_size: 4 }',
    "Data encoded": TOPS + 'data_param { source: "encoded" backend: LMDB batch_size: 2 } ' + TRANSFORM,
    "Data grey": TOPS + 'data_param { source: "encoded" backend: LMDB batch_size: 1 } transform_param { force_gray: true }',
    "DummyData": 'top: "a" top: "b" dummy_data_param { num: 2 channels: [1, 3] height: 1 width: 2 data_filler { value: 4 } }',
    "HDF5Data": TOPS + 'hdf5_data_param { source: "tables.txt" batch_size: 3 }',
    "ImageData": TOPS + 'image_data_param { source: "images.txt" batch_size: 2 } ' + TRANSFORM,
    "ImageData resized": TOPS + 'image_data_param { source: "images.txt" batch_size: 4 new_height: 12 new_width: 14 }',
    "Input": 'top: "a" top: "b" input_param { shape { dim: [2, 3] } } } layer { name: "end" type: "Silence" bottom: "a"',
    "MemoryData": TOPS + "memory_data_param { batch_size: 2 channels: 1 height: 2 width: 3 }",
}  # fmt: skip

SOLVERS = {
    "SGD": 'momentum: 0.9 lr_policy: "multistep" gamma: 0.5 stepvalue: [10, 30] iter_size: 2 clip_gradients: 1.5',
    "Nesterov": 'momentum: 0.9 lr_policy: "inv" gamma: 0.1 power: 0.75 regularization_type: "L1"',
    "AdaGrad": 'lr_policy: "step" gamma: 0.5 stepsize: 20',
    "RMSProp": 'rms_decay: 0.9 lr_policy: "poly" power: 2 max_iter: 60',
    "AdaDelta": 'momentum: 0.9 delta: 1e-3 lr_policy: "sigmoid" gamma: -0.1 stepsize: 25',
    "Adam": 'momentum: 0.9 momentum2: 0.99 lr_policy: "exp" gamma: 0.98',
}


def names():
    """Each layer case by a name such as Scale2."""
    return {
        c.type + str([x.type for x in LAYERS[:i]].count(c.type) + 1): c
        for i, c in enumerate(LAYERS)
    }


def _open(caffe, text, train=False):
    with open("case.prototxt", "w") as file:  # noqa: PTH123
        file.write(text)
    return caffe.Net("case.prototxt", caffe.TRAIN if train else caffe.TEST)


def has_gradient(c):
    finds_boxes = c.type in ("DetectionOutput", "PriorBox", "PriorBoxClustered", "Proposal")
    return not finds_boxes and c.type not in ("Accuracy", "ArgMax", "IoU", "PSNR", "Threshold")


def is_learned(c, layer, index):
    """False for the blobs that hold running statistics, or whose diff is no gradient."""
    return layer != "layer" or index < {
        "BN": 2,
        "BatchNorm": 0,
        "CenterLoss": 0,
        "QuaternionBatchNorm": 2,
        "AxialAttention": 8,
    }.get(c.type, index + 1)


def build(caffe, c):
    """The case's net, with its inputs and parameters set, and weights for its outputs y0, y1...

    Layers that change nothing stand around the one under test, so that it meets the plan's layouts.
    """
    same = 'type: "ReLU" relu_param { negative_slope: 1 }'
    lines = []
    for i, bottom in enumerate(c.bottoms):
        if isinstance(bottom, list):
            shape = f"input_param {{ shape {{ dim: {list(np.shape(bottom))} }} }}"
            lines += [f'name: "b{i}" type: "Input" top: "b{i}" {shape}']
        else:
            shape = f"parameter_param {{ shape {{ dim: {list(bottom)} }} }}"
            lines += [f'name: "x{i}" type: "Parameter" top: "x{i}" {shape}']
            lines += [f'name: "b{i}" {same} bottom: "x{i}" top: "b{i}"']
    ends = [f'bottom: "b{i}"' for i in range(len(c.bottoms))] + [
        f'top: "t{i}" loss_weight: 0' for i in range(c.tops)
    ]
    lines += [f'name: "layer" type: "{c.type}" {" ".join(ends)} {c.settings}']
    # No gradient passes through the states that a recurrent layer exposes.
    weighted = range(0 if not has_gradient(c) else 1 if c.type in ("LSTM", "RNN") else c.tops)
    for i in range(c.tops):
        lines += [
            f'name: "y{i}" {same} bottom: "t{i}" top: "y{i}" loss_weight: {int(i in weighted)}'
        ]
    net = _open(caffe, "".join(f"layer {{ {line} }}\n" for line in lines), c.train)

    random = np.random.RandomState(0)
    for i, bottom in enumerate(c.bottoms):
        if isinstance(bottom, list):
            net.blobs[f"b{i}"].data[...] = bottom
            continue
        # Evenly spaced values stay clear of kinks and ties.
        blob = net.params[f"x{i}"][0]
        spaced = (random.permutation(blob.count) + 0.2 + 0.3 * i) * 4 / blob.count
        blob.data.flat = spaced + 0.5 if isinstance(bottom, Positive) else spaced - 2
    for i, blob in enumerate(net.params.get("layer", [])):
        blob.data.flat = random.uniform(-1 if is_learned(c, "layer", i) else 0.5, 1, blob.count)
    net.forward()
    return net, {f"y{i}": random.normal(size=net.blobs[f"y{i}"].data.shape) for i in weighted}


def backward(net, weights):
    for name, values in weights.items():
        net.blobs[name].diff[...] = values
    net.backward()


def run_layer(caffe, c):
    net, weights = build(caffe, c)
    results = {name: values.copy() for name, values in net.forward().items()}
    backward(net, weights)
    for name, blobs in net.params.items():
        for i, blob in enumerate(blobs):
            side = "diff" if is_learned(c, name, i) else "data"
            results[f"{name}.{i}.{side}"] = getattr(blob, side).copy()
    return results


def run_source(caffe, name):
    net = _open(caffe, f'layer {{ name: "source" type: "{name.split()[0]}" {SOURCES[name]} }}')
    if name == "MemoryData":
        net.set_input_arrays(
            np.arange(24, dtype="f").reshape(4, 1, 2, 3),
            np.arange(4, dtype="f").reshape(4, 1, 1, 1),
        )
    return {f"{top}.{i}": values.copy() for i in range(3) for top, values in net.forward().items()}


def run_hdf5_output(caffe):
    import h5py

    net = _open(
        caffe,
        'layer { name: "in" type: "DummyData" ' + TOPS + "dummy_data_param { shape { dim: [2, 3] } shape { dim: 2 } data_filler { value: 4 } } }"
        'layer { name: "out" type: "HDF5Output" bottom: "data" bottom: "label" hdf5_output_param { file_name: "out.h5" } }',
    )  # fmt: skip
    net.forward()
    del net
    with h5py.File("out.h5", "r") as file:
        return {name: file[name][...] for name in file}


def open_solver(caffe, kind, extra=""):
    text = f"""type: "{kind}" base_lr: 0.02 weight_decay: 0.01 {SOLVERS[kind]} {extra} net_param {{
      layer {{ name: "in" type: "HDF5Data" {TOPS} hdf5_data_param {{ source: "tables.txt" batch_size: 4 }} }}
      layer {{ name: "a" type: "InnerProduct" bottom: "data" top: "a" inner_product_param {{ num_output: 5 }}
               param {{ decay_mult: 2 }} param {{ lr_mult: 2 decay_mult: 0 }} }}
      layer {{ name: "squash" type: "TanH" bottom: "a" top: "a" }}
      layer {{ name: "b" type: "InnerProduct" bottom: "a" top: "b" inner_product_param {{ num_output: 8 }} }}
      layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "b" bottom: "label" top: "loss" }} }}"""
    with open("solver.prototxt", "w") as file:  # noqa: PTH123
        file.write(text)
    solver, random = caffe.get_solver("solver.prototxt"), np.random.RandomState(0)
    for blob in (blob for blobs in solver.net.params.values() for blob in blobs):
        blob.data.flat = random.uniform(-1, 1, blob.count)
    return solver


def weights_of(net):
    return np.concatenate([blob.data.ravel() for blobs in net.params.values() for blob in blobs])


def run_solver(caffe, kind):
    solver, steps = open_solver(caffe, kind), []
    for _ in range(50):
        solver.step(1)
        steps.append(weights_of(solver.net))
    return {"weights": np.array(steps)}


def jobs(caffe):
    """Everything that is recorded, as functions by name."""
    result = {name: lambda c=c: run_layer(caffe, c) for name, c in names().items()}
    result.update({name: lambda name=name: run_source(caffe, name) for name in SOURCES})
    result.update({kind: lambda kind=kind: run_solver(caffe, kind) for kind in SOLVERS})
    result["HDF5Output"] = lambda: run_hdf5_output(caffe)
    return result


if __name__ == "__main__":
    import caffe

    unknown = {name for name, c in names().items() if c.type not in caffe.layer_type_list()}
    runs = {name: job() for name, job in jobs(caffe).items() if name not in unknown}
    np.savez_compressed(
        sys.argv[1], **{f"{n}/{key}": v for n, run in runs.items() for key, v in run.items()}
    )
