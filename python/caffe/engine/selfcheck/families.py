"""The families of kernels, and the cases that reach them. Sizes are awkward on purpose."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from caffe import _core
from caffe.engine.selfcheck.borrowing import run_borrowing
from caffe.engine.selfcheck.cases import Case, Labels, Run, run_augmentation, run_cases, run_solvers
from caffe.net_spec import Top
from caffe.net_spec import layers as L


@dataclass(frozen=True)
class Family:
    name: str
    pattern: str  # found in the name or the files of each of its kernels
    run: Callable[[_core.Backend, bool], Run]  # on a backend, with or without the plan
    tf32: bool = False
    wide_indices: bool = False
    any_size: bool = False

    def has(self, kernel: _core.Kernel) -> bool:
        return bool(re.search(self.pattern, " ".join([kernel.name, *kernel.files])))


def _of(*cases: Case) -> Callable[[_core.Backend, bool], Run]:
    return partial(run_cases, cases)


def _layer(kind: str, /, *bottoms: Any, positive: bool = False, **settings: Any) -> Case:
    shapes = (getattr(bottom, "shape", bottom) for bottom in bottoms)
    words = [kind, *("x".join(map(str, shape)) for shape in shapes)]
    words += (value for value in settings.values() if isinstance(value, str))
    return Case(" ".join(words), partial(getattr(L, kind), **settings), bottoms, positive=positive)


def _gated(x: Top) -> Any:
    x = L.FQReLU(L.QuaternionConvolution(x, num_output=5, kernel_size=3))
    return L.QFC(L.Pooling(x, pool="AVE", kernel_size=2, stride=2, pad=1), num_output=2)


def _shortcut(x: Top) -> Any:
    return L.ReLU(L.Eltwise(x, L.Convolution(x, num_output=32, kernel_size=1)))


def _normalised(x: Top) -> Any:
    return L.ReLU(L.Scale(L.BatchNorm(x), bias_term=True))


def _folded(x: Top) -> Any:
    return L.BatchNorm(L.Convolution(x, num_output=6, kernel_size=1), use_global_stats=True)


def _noise(*fillers: str) -> Any:
    shape = {"dim": [5, 8, 3, 3]}
    return L.DummyData(shape=shape, data_filler=[{"type": f} for f in fillers], ntop=len(fillers))


def _detections(offsets: Top, scores: Top, cells: Top) -> Any:
    priors = L.PriorBox(cells, cells, min_size=2, aspect_ratio=2)
    return L.DetectionOutput(
        offsets,
        scores,
        priors,
        num_classes=35,
        code_type="CENTER_SIZE",
        confidence_threshold=0.1,
        nms_param={"nms_threshold": 0.45, "top_k": 40},
        keep_top_k=50,
    )


def _proposals(scores: Top, deltas: Top) -> Any:
    image = L.DummyData(shape={"dim": [1, 3]}, data_filler={"value": 90})
    return L.Proposal(
        scores, deltas, image, scale=[1, 2], min_size=0, pre_nms_topn=150, post_nms_topn=70, ntop=2
    )


def _unpooled(x: Top) -> Any:
    pooled, mask = L.Pooling(x, kernel_size=3, stride=2, ntop=2)
    return L.Upsample(pooled, mask, upsample_h=5, upsample_w=7)


def _flat_zoom(x: Top) -> Any:
    return L.Flatten(L.Interp(x, zoom_factor=2))


def _finding(name: str, build: Callable[..., Any], *bottoms: tuple[int, ...]) -> Case:
    return Case(name, build, bottoms, backward=False, sizes_vary=True)


def _rotating(product: str) -> Case:
    return _layer("QuaternionConvolution", (2, 8, 5), num_output=3, kernel_size=2, product=product)


_IMAGE, _ROWS, _CLASSES = (3, 12, 5, 7), (5, 37), Labels((5,), 37)
_STEPS, _CONTINUES = (2, 3, 5), Labels((2, 3), 2)
_SEQUENCES, _LENGTHS, _VOLUME = (5, 3, 12), Labels((5,), 4), (2, 12, 3, 4, 5)
_MAPS, _REGIONS = (6, 18, 7, 8), Labels((9, 5), 6)

_PRODUCTS = (
    _layer("QuaternionConvolution", (16, 12, 3, 7), num_output=9, kernel_size=[3, 5], pad=[2, 1]),
    _layer("Convolution", (3, 6, 9, 8), num_output=38, kernel_size=3, stride=2, pad=1, group=2),
    _layer("QuaternionConvolution", (2, 8, 17, 15), num_output=6, kernel_size=1),
    Case("FQReLU between products", _gated, [(2, 4, 6, 5)], whole=True),
)
_LARGE_PRODUCTS = (
    _layer("Convolution", (1, 36, 24, 22), num_output=100, kernel_size=[1, 3], pad=[0, 1]),
    Case("ReLU of a shortcut", _shortcut, [(2, 32, 17, 16)], whole=True),
)
_ATTENTION = _layer("AxialAttention", (1, 5, 6, 7), heads=8, num_output=16, eps=0.1, ntop=2)
# Its weights are too many for any GPU's shared memory.
_LONG_ATTENTION = _layer(
    "AxialAttention", (1, 3, 1, 125), axis="WIDTH", heads=1, num_output=2, eps=0.1
)

FAMILIES: Sequence[Family] = (
    Family("products in TF32", r"TensorCoreJob.*TF32", _of(*_PRODUCTS), tf32=True),
    Family("products", r"(TensorCore|Plain)Job.*float32", _of(*_PRODUCTS)),
    Family("large products in TF32", r"PipelinedJob.*TF32", _of(*_LARGE_PRODUCTS), tf32=True),
    Family("large products", r"PipelinedJob.*float32", _of(*_LARGE_PRODUCTS)),
    Family("large weights", r"FoldRows", _of(_layer("InnerProduct", (2, 1001), num_output=530))),
    Family(
        "depthwise products",
        r"ops/depthwise",
        _of(
            _layer(
                "Convolution",
                (2, 18, 7, 6),
                num_output=18,
                group=18,
                kernel_size=3,
                stride=2,
                pad=1,
            )
        ),
    ),
    Family("attention", r"layers/attention", _of(_ATTENTION)),
    Family("attention on long rows", r"off chip", _of(_LONG_ATTENTION)),
    Family(
        "pooling",
        r"ops/pool",
        _of(
            _layer("Pooling", _IMAGE, pool="MAX", kernel_size=3, stride=2, pad=1),
            _layer("Pooling", _IMAGE, pool="AVE", kernel_size=3, stride=2, pad=1),
            _layer("Pooling", _IMAGE, pool="STOCHASTIC", kernel_size=2, positive=True),
            _layer("Pooling", (2, 5, 17, 19), pool="AVE", global_pooling=True),
            _layer("QuaternionPooling", _IMAGE, pool="MAX", kernel_size=2, stride=2),
            *(_layer("Pooling", _VOLUME, pool=how, kernel_size=2, pad=1) for how in ("MAX", "AVE")),
        ),
    ),
    Family(
        "normalisation",
        r"ops/normalise|layers/normalisation/(?!layer_|group_)",
        _of(
            Case("BatchNorm, Scale and ReLU", _normalised, [(3, 22, 9, 7)]),
            _layer("BatchNorm", _IMAGE, use_global_stats=True, positive=True),
            _layer("LRN", _IMAGE, alpha=0.8, norm_region="ACROSS_CHANNELS"),
            _layer("LRN", _IMAGE, alpha=0.8, norm_region="WITHIN_CHANNEL"),
            _layer("MVN", _IMAGE),
            _layer("Normalize", _IMAGE),
            _layer("Normalize", (2, 37, 3, 5), across_spatial=False, channel_shared=False),
            _layer("BN", _IMAGE, bn_mode="LEARN", ntop=3),
            _layer("Scale", _IMAGE, bias_term=True),
        ),
    ),
    Family(
        "layer and group norms",
        r"layers/normalisation/(layer|group)_",
        _of(_layer("LayerNorm", _ROWS), _layer("GroupNorm", (3, 18, 5, 7), group=3)),
    ),
    Family(
        "folded normalisation",
        r"NormaliseBias",
        _of(Case("BatchNorm after a product", _folded, [_IMAGE], positive=True, backward=False)),
    ),
    Family(
        "quaternion layers",
        r"layers/quaternion",
        _of(
            _layer("QuaternionBatchNorm", _IMAGE, mode="WHITEN"),
            _layer("QuaternionBatchNorm", _IMAGE, mode="SHARED_VARIANCE"),
            _layer("ModReLU", _IMAGE),
            _layer("QuaternionNorm", _IMAGE),
            _layer("QuaternionNormalize", _IMAGE),
            _layer("PHM", (3, 12), num_output=6, n=3),
        ),
    ),
    Family("rotations", r"ops/rotate", _of(_rotating("ROTATION"), _rotating("UNIT_ROTATION"))),
    Family(
        "activations",
        r"layers/activation|neuron",
        _of(
            *(_layer(kind, _ROWS) for kind in ("AbsVal", "BNLL", "Dropout", "ELU", "Exp")),
            *(_layer(kind, _ROWS) for kind in ("Sigmoid", "Softmax", "Swish", "TanH", "Threshold")),
            *(_layer(kind, _ROWS) for kind in ("GELU", "Mish")),
            _layer("ReLU6", _ROWS, negative_slope=0.1),
            _layer("Dropout", _ROWS, scale_train=False, phase="TEST"),
            _layer("Clip", _ROWS, min=-0.5, max=0.25),
            _layer("Log", _ROWS, positive=True),
            _layer("Power", _ROWS, power=1.5, positive=True),
            _layer("PReLU", _IMAGE),
            _layer("PReLU", _ROWS, channel_shared=True),
        ),
    ),
    Family(
        "shapes and arithmetic",
        r"layers/(arithmetic|shape|vision)|CopyRows|ops/scale_items",
        _of(
            *(_layer("Eltwise", _ROWS, _ROWS, operation=kind) for kind in ("PROD", "MAX")),
            _layer("Eltwise", _ROWS, _ROWS, coeff=[2, -1]),
            _layer("ArgMax", _ROWS, top_k=3, out_max_val=True),
            _layer("Reduction", _IMAGE, axis=1, operation="ASUM"),
            _layer("Concat", _IMAGE, (3, 5, 5, 7)),
            _layer("Crop", _IMAGE, Labels((3, 12, 2, 3), 1), crop_param={"offset": 2}),
            _layer("BatchReindex", _ROWS, Labels((7,), 5)),
            _layer("Tile", _IMAGE, axis=2, tiles=3),
            _layer("Im2col", _IMAGE, kernel_size=2, stride=2, pad=1),
            _layer("Concat", _IMAGE, _IMAGE, axis=3),
            _layer("Axpy", (3, 12), _IMAGE, _IMAGE),
            _layer("Permute", _IMAGE, order=[2, 0, 3, 1]),
            _layer("ShuffleChannel", _IMAGE, group=3),
            _layer("Upsample", _IMAGE, scale=2),
            Case("unpooling", _unpooled, [_IMAGE]),
            _layer("Interp", _IMAGE, height=9, width=4),
            Case("Interp into Caffe's layout", _flat_zoom, [_IMAGE]),
        ),
    ),
    Family(
        "detections",
        r"detection/detection_output",
        _of(_finding("DetectionOutput", _detections, (2, 420), (2, 105 * 35), (2, 1, 5, 7))),
    ),
    Family(
        "proposals",
        r"detection/proposal",
        _of(_finding("Proposal", _proposals, (1, 12, 5, 7), (1, 24, 5, 7))),
    ),
    Family(
        "regions",
        r"detection/\w*roi_pooling",
        _of(
            _layer("ROIPooling", _MAPS, _REGIONS, pooled_h=2, pooled_w=3, spatial_scale=1.3),
            _layer("PSROIPooling", _MAPS, _REGIONS, output_dim=2, group_size=3, spatial_scale=1.3),
        ),
    ),
    Family(
        "losses",
        r"layers/loss/(?!geodesic|iou|l1_|psnr)",
        _of(
            _layer("SoftmaxWithLoss", _ROWS, _CLASSES),
            _layer("Accuracy", (41, 3), Labels((41,), 3), ntop=2),
            _layer(
                "SoftmaxWithLoss",
                _ROWS,
                _CLASSES,
                Labels((5, 2), 2),
                loss_param={"label_smoothing": 0.2},
            ),
            _layer("EuclideanLoss", _IMAGE, _IMAGE),
            _layer("HingeLoss", _ROWS, _CLASSES),
            _layer("InfogainLoss", _ROWS, _CLASSES, Labels((37, 37), 3)),
            _layer("MultinomialLogisticLoss", _ROWS, _CLASSES, positive=True),
            _layer("SigmoidCrossEntropyLoss", _ROWS, Labels(_ROWS, 2)),
            _layer("ContrastiveLoss", _ROWS, _ROWS, Labels((5,), 2), margin=9),
            _layer("SmoothL1Loss", _ROWS, _ROWS, Labels(_ROWS, 3), Labels(_ROWS, 3), sigma=1.5),
            _layer("CenterLoss", _ROWS, Labels((5,), 3), num_output=4),
        ),
    ),
    Family(
        "image and rotation scores",
        r"layers/loss/(geodesic|iou|l1_|psnr)",
        _of(
            *(_layer(kind, _IMAGE, _IMAGE) for kind in ("GeodesicLoss", "L1Loss", "PSNR")),
            _layer("IoU", (3, 6, 5, 7), Labels((3, 5, 7), 6), ntop=2),
        ),
    ),
    Family(
        "quaternion recurrent layers",
        r"sequence/quaternion_recurrent",
        _of(
            *(
                _layer(f"Quaternion{cell}", _SEQUENCES, _LENGTHS, num_output=3, bidirectional=True)
                for cell in ("GRU", "LSTM", "RNN")
            ),
            _layer("QuaternionRNN", (9, 1, 140), num_output=33),
        ),
    ),
    Family(
        "multi-head attention",
        r"sequence/(multi_head|sequence_mean)|ops/multiply",
        _of(
            _layer(
                "MultiHeadAttention", _SEQUENCES, _LENGTHS, Labels((5, 3), 3), heads=2, causal=True
            ),
            _layer("SequenceMean", _SEQUENCES, _LENGTHS),
            _layer("MatMul", (2, 7, 19), (2, 35, 19), transpose_b=True),
        ),
    ),
    Family(
        "recurrent layers",
        r"layers/recurrent",
        _of(
            _layer("LSTM", _STEPS, _CONTINUES, num_output=3),
            _layer("RNN", _STEPS, _CONTINUES, num_output=3),
        ),
    ),
    Family(
        "inputs",
        r"core/filler|ops/embed_channels",
        _of(
            _layer("ToQuaternion", (2, 3, 5, 7), real_part="LUMINANCE"),
            _layer("FromQuaternion", (2, 4, 5, 7)),
            Case(
                "fillers",
                partial(_noise, "gaussian", "qhe", "unitary", "positive_unitball", "bilinear"),
            ),
        ),
    ),
    Family("batches and solvers", r"layers/data/(?!augm)|net/(solver|exchange)", run_solvers),
    Family("channels in blocks", r"ops/blocks|MovePixels|MoveSquares", run_borrowing),
    Family("augmentation", r"layers/data/augm", run_augmentation),
    Family(
        "64-bit indices",
        r"64-bit indices",
        _of(_PRODUCTS[-1], Case("BatchNorm, Scale and ReLU", _normalised, [_IMAGE])),
        wide_indices=True,
    ),
    Family(
        "kernels for any size",
        r"any size",
        _of(
            _PRODUCTS[-1],
            _LARGE_PRODUCTS[-1],
            Case("BatchNorm, Scale and ReLU", _normalised, [_IMAGE]),
        ),
        any_size=True,
    ),
)
