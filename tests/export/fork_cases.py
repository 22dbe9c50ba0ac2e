"""The forks' layers in each of their forms, with bottoms of a second size."""

import numpy as np

from cases import case

IMAGE, OTHER = (2, 8, 7, 6), (3, 8, 10, 13)
# With halves to round, a region beyond the map, and one that is inside out.
REGIONS = [[0, 1, 0, 9, 11], [1, 2.5, 3, 5, 6.5], [1, -7, -3, 40, 8], [0, 30, 30, 50, 50], [0, 8, 8, 3, 2]]  # fmt: skip
MORE_REGIONS = [[2, 4, 1, 22, 17], [0, 0, 0, 0, 0]]


def image(kind, settings="", tops=1):
    return case(kind, [IMAGE], settings, tops), [OTHER]


def unpooling(settings):
    """Some indices repeat."""
    first, other = (
        np.arange(np.prod(shape)).reshape(shape) * 5 % 7 for shape in ((2, 2, 3, 3), (1, 2, 2, 5))
    )
    return case("Upsample", [first.shape, first.tolist()], f"upsample_param {{ {settings} }}"), [
        other.shape,
        other.tolist(),
    ]


def priors(kind, settings):
    return case(kind, [(2, 1, 3, 4), (2, 3, 30, 41)], f"prior_box_param {{ {settings} }}"), [
        (1, 1, 5, 2),
        (1, 3, 47, 25),
    ]


def regions(kind, settings):
    return case(kind, [IMAGE, REGIONS], settings), [OTHER, MORE_REGIONS]


# BVLC Caffe's layers can stand in for these.
WITH_EQUALS = [
    (case("Axpy", [(2, 8), IMAGE, IMAGE]), [(3, 8), OTHER, OTHER]),
    (case("Axpy", [(2, 8, 1, 1), IMAGE, IMAGE]), [(3, 8, 1, 1), OTHER, OTHER]),
    image("BatchNorm", "batch_norm_param { scale_bias: true eps: 0 use_global_stats: false }"),
    image("BN", "bn_param { bn_mode: INFERENCE }"),
    image("BN", "bn_param { bn_mode: LEARN }"),
    image("BN", "bn_param { eps: 0.1 }"),
    image("Convolution", "convolution_param { num_output: 8 group: 8 kernel_size: 3 engine: DEPTHWISE }"),
    image("ConvolutionDepthwise", "convolution_param { num_output: 3 kernel_size: 3 stride: 2 }"),
    image("DepthwiseConvolution", "convolution_param { num_output: 16 kernel_size: 3 pad: 1 }"),
    image("Dropout", "dropout_param { dropout_ratio: 0.3 scale_train: false }"),
    image("Mish"),
    (case("ReLU6", [[[-3, 2, 6, 9]]]), [[[7, 1, -1, 0], [5, 60, 1, 2]]]),
    (case("ReLU6", [[[-3, 2, 6, 9]]], "relu6_param { negative_slope: 0.2 }"), [[[7, 1, -1, 0], [5, 60, 1, 2]]]),
]  # fmt: skip

FORKS = [
    *WITH_EQUALS,
    image("BN", "bn_param { bn_mode: LEARN }", 3),
    image("Interp", "interp_param { zoom_factor: 3 }"),
    image("Interp", "interp_param { shrink_factor: 2 height: 9 width: 9 pad_beg: -1 pad_end: -2 }"),
    image("Interp", "interp_param { shrink_factor: 3 zoom_factor: 2 }"),
    image("Interp", "interp_param { height: 1 width: 11 }"),
    image("Normalize"),
    image("Normalize", "norm_param { across_spatial: false channel_shared: false eps: 0.1 }"),
    image("Permute", "permute_param { order: [3, 0] }"),
    priors("PriorBox", "min_size: [5.7, 12] max_size: [9.9, 20] aspect_ratio: [2, 0.5, 3] clip: true variance: [0.1, 0.2, 0.3, 0.4]"),
    priors("PriorBox", "min_size: 8 aspect_ratio: 2 flip: false img_h: 50 img_w: 60 step_h: 8 step_w: 9.5 offset: 0.25"),
    priors("PriorBoxClustered", "width: [4.5, 9] height: [7, 3.2] step: 8 variance: 0.3"),
    regions("PSROIPooling", "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 0.5 }"),
    (case("Reorg", [(2, 8, 4, 6)], "reorg_param { stride: 2 }"), [(3, 8, 10, 2)]),
    image("Reorg", "reorg_param { stride: 2 reverse: true }"),
    regions("ROIPooling", "roi_pooling_param { pooled_h: 3 pooled_w: 2 spatial_scale: 0.5 }"),
    image("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
    image("Upsample", "upsample_param { scale: 3 }"),
    unpooling("pad_out_w: true"),
    unpooling("scale_h: 3 scale_w: 1"),
    unpooling("upsample_h: 4 upsample_w: 5"),
]  # fmt: skip
