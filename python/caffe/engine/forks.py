"""Which of Caffe's forks has what qcaffe lacks, so that a refusal can say where a net is from."""

from collections.abc import Iterable

_LACKED = {
    "SSD (weiliu89/caffe)": (
        "AnnotatedData",
        "DetectionEvaluate",
        "MultiBoxLoss",
        "VideoData",
    ),
    "RefineDet (sfzhang15/RefineDet)": ("objectness_score",),
    "SegNet (alexgkendall/caffe-segnet)": ("DenseImageData", "sample_weights_test"),
    "DeepLab and PSPNet (hszhao/PSPNet)": (
        "DenseCRF",
        "ImageSegData",
        "MatRead",
        "MatWrite",
        "SegAccuracy",
    ),
    "R-FCN (daijifeng001/caffe-rfcn)": (
        "BoxAnnotatorOHEM",
        "SmoothL1LossOHEM",
        "SoftmaxWithLossOHEM",
    ),
    "zhaoweicai/cascade-rcnn and jasjeetIM/Mask-RCNN, which disagree on its meaning": ("ROIAlign",),
    "YOLOv2 (gklz1982/caffe-yolov2)": ("BoxData", "DetectionLoss", "EvalDetection", "RegionLoss"),
    "eric612/MobileNet-YOLO": ("YoloDetectionOutput", "Yolov3", "Yolov3DetectionOutput"),
    "NVCaffe (NVIDIA/caffe)": ("DetectNetTransformation",),
    "SphereFace (wy1iu/sphereface)": ("MarginInnerProduct",),
    "FlowNet (lmb-freiburg/flownet2)": ("Correlation", "DataAugmentation", "FlowWarp", "Resample"),
}


def origins(names: Iterable[str]) -> str:
    """A sentence for each fork that has some of these layer types or fields, each after a stop."""
    wanted, sentences = set(names), ""
    for fork, lacked in _LACKED.items():
        if own := [name for name in lacked if name in wanted]:
            sentences += f". {', '.join(own)} {'are' if own[1:] else 'is'} from {fork}"
    return sentences
