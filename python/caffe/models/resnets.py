"""The six families that Shahadat and Maida compare (arXiv 2110.01185), from image to scores."""

from dataclasses import dataclass, replace
from typing import Any

from caffe.models.parts import keep_first_scores
from caffe.net_spec import NetSpec, Top, layers

# Images up to this size keep their resolution in the stem.
SMALL_IMAGE = 64
BLOCKS = {26: (1, 2, 4, 1), 35: (2, 3, 4, 2), 50: (3, 4, 6, 3)}


@dataclass(frozen=True)
class Family:
    stem: int  # channels
    inner: int  # channels inside the first stage's blocks
    expansion: int
    stem_kernel: int = 7
    attention: bool = False
    quaternion: bool = False  # every convolution
    quaternion_front: bool = False  # one more before the attention
    phm: bool = False
    basic: bool = False  # a block is two 3x3 convolutions, with no bottleneck


FAMILIES = {
    "resnet": Family(64, 64, 4),
    "qresnet": Family(128, 128, 4, stem_kernel=3, quaternion=True),
    "axial": Family(32, 64, 2, attention=True),
    "quate": Family(64, 64, 2, attention=True, quaternion_front=True),
    "quate-qphm": Family(64, 64, 2, attention=True, quaternion_front=True, phm=True),
    "repaa": Family(64, 64, 2, attention=True, quaternion=True, phm=True),
}

RESNETS = {
    f"imagenet/{name}-{depth}": (family, blocks)
    for name, family in FAMILIES.items()
    for depth, blocks in BLOCKS.items()
} | {
    f"imagenet/{name}-18": (replace(FAMILIES[name], expansion=1, basic=True), (2, 2, 2, 2))
    for name in ("resnet", "qresnet")
}


class _Builder:
    def __init__(self, net: NetSpec, family: Family) -> None:
        self.net, self.family = net, family

    def add(self, name: str, kind: str, *bottoms: Top, **settings: Any) -> Top:
        top: Top = getattr(layers, kind)(*bottoms, **settings)
        self.net[name] = top
        return top

    def relu(self, name: str, top: Top) -> Top:
        return self.add(f"{name}_relu", "ReLU", top, in_place=True)

    def convolve(
        self,
        name: str,
        top: Top,
        channels: int,
        kernel: int = 1,
        stride: int = 1,
        quaternion: bool = False,
        **scale: Any,
    ) -> Top:
        """A convolution and its batch norm."""
        window = (
            {"kernel_size": kernel}
            | ({"pad": kernel // 2} if kernel > 1 else {})
            | ({"stride": stride} if stride > 1 else {})
        )
        filler: dict[str, Any] = {"type": "msra", "variance_norm": "FAN_OUT"}
        kind = "Convolution"
        if quaternion or self.family.quaternion:
            kind = "QuaternionConvolution"
            channels //= 4
            filler = {"type": "qxavier", "signed_axis": True}
        top = self.add(
            name, kind, top, num_output=channels, bias_term=False, weight_filler=filler, **window
        )
        top = self.add(f"{name}_bn", "BatchNorm", top, moving_average_fraction=0.9, in_place=True)
        return self.add(f"{name}_scale", "Scale", top, bias_term=True, in_place=True, **scale)

    def attend(self, name: str, top: Top, inner: int, stride: int) -> Top:
        if self.family.quaternion_front:
            top = self.convolve(f"{name}_front", top, inner, quaternion=True)
        order = {"quaternion_output": True} if self.family.quaternion else {}
        for axis in ("HEIGHT", "WIDTH"):
            top = self.add(f"{name}_{axis.lower()}", "AxialAttention", top, axis=axis, **order)
        if stride > 1:
            top = self.add(f"{name}_pool", "Pooling", top, pool="AVE", kernel_size=2, stride=2)
        return top

    def bottleneck(self, name: str, bottom: Top, inner: int, stride: int) -> Top:
        family, outer = self.family, inner * self.family.expansion
        top = self.relu(f"{name}_down", self.convolve(f"{name}_down", bottom, inner))
        if family.attention:
            top = self.attend(name, top, inner, stride)
        else:
            top = self.convolve(f"{name}_middle", top, inner, 3, stride)
        # An attention block starts as its shortcut alone.
        scale: dict[str, Any] = {"filler": {"value": 0}} if family.attention else {}
        return self.convolve(f"{name}_up", self.relu(f"{name}_middle", top), outer, **scale)

    def block(self, name: str, bottom: Top, inner: int, stride: int, is_first: bool) -> Top:
        family, outer = self.family, inner * self.family.expansion
        if family.basic:
            top = self.relu(f"{name}_1", self.convolve(f"{name}_1", bottom, inner, 3, stride))
            top = self.convolve(f"{name}_2", top, inner, 3)
        else:
            top = self.bottleneck(name, bottom, inner, stride)
        if stride > 1 or (is_first and not family.basic):
            bottom = self.convolve(f"{name}_shortcut", bottom, outer, stride=stride)
        return self.relu(name, self.add(name, "Eltwise", top, bottom))

    def stem(self, top: Top, image_size: int) -> Top:
        family = self.family
        if family.quaternion:
            top = self.add("quaternions", "ToQuaternion", top)
        if image_size <= SMALL_IMAGE:
            return self.relu("stem", self.convolve("stem", top, family.stem, 3))
        top = self.relu("stem", self.convolve("stem", top, family.stem, family.stem_kernel, 2))
        return self.add(
            "stem_pool",
            "Pooling",
            top,
            pool="MAX",
            kernel_size=3,
            stride=2,
            pad=1,
            round_mode="FLOOR",
        )

    def head(self, top: Top, channels: int, classes: int) -> Top:
        top = self.add("pool", "Pooling", top, pool="AVE", global_pooling=True)
        if not self.family.phm:
            bound = channels**-0.5
            filler = {"type": "uniform", "min": -bound, "max": bound}
            return self.add(
                "fc",
                "InnerProduct",
                top,
                num_output=classes,
                weight_filler=filler,
                bias_filler=filler,
            )
        top = self.add("fc", "PHM", top, num_output=classes + -classes % 4)
        return keep_first_scores(self.net, top, classes) if classes % 4 else top


def add_classifier(net: NetSpec, name: str, image_size: int, classes: int) -> Top:
    """Add the layers from `net.data` to the class scores."""
    family, blocks = RESNETS[name]
    builder = _Builder(net, family)
    top = builder.stem(net.data, image_size)
    for stage, count in enumerate(blocks):
        for index in range(count):
            stride = 2 if stage and not index else 1
            top = builder.block(
                f"block{stage + 1}{'abcdef'[index]}", top, family.inner << stage, stride, index == 0
            )
    return builder.head(top, 8 * family.inner * family.expansion, classes)
