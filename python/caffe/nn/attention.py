"""Axial attention, with the arguments and the state dict of the axial-deeplab library."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from caffe.nn import checks
from caffe.nn.calling import call
from caffe.nn.normalisation import blank_sums, stored_sums, update_statistics
from caffe.nn.recipe import STATISTIC, Recipe, one_layer
from caffe.nn.tracing import constant
from caffe.support.errors import ArgumentError


class AxialAttention(nn.Module):  # type: ignore[misc]
    """Position-sensitive attention with `groups` heads, along up to `kernel_size` pixels of the
    height or the width. Its submodules only hold weights: the kernels do all in one."""

    def __init__(
        self,
        in_planes: int,
        out_planes: int,
        groups: int = 8,
        kernel_size: int = 56,
        stride: int = 1,
        bias: bool = False,
        width: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if bias:
            raise ArgumentError("AxialAttention has no bias, which its batch norm would cancel")
        self.in_planes = checks.multiple("in_planes", in_planes, 1)
        self.out_planes = checks.multiple("out_planes", out_planes, 2, groups)
        (self.kernel_size,) = checks.sizes("kernel_size", kernel_size, 1, 1)
        self.groups, self.stride, self.width = groups, stride, width
        factory = checks.factory(device, dtype)
        self.qkv_transform = nn.Conv1d(in_planes, 2 * out_planes, 1, bias=False, **factory)
        self.bn_qkv = nn.BatchNorm1d(2 * out_planes, **factory)
        self.bn_similarity = nn.BatchNorm2d(3 * groups, **factory)
        self.bn_output = nn.BatchNorm1d(2 * out_planes, **factory)
        self.relative = nn.Parameter(
            torch.empty(2 * out_planes // groups, 2 * kernel_size - 1, **factory)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.qkv_transform.weight, std=self.in_planes**-0.5)
        nn.init.normal_(self.relative, std=(self.out_planes // self.groups) ** -0.5)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        state.pop(f"{prefix}flatten_index", None)  # a table that the kernels do not need
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, input: Tensor) -> Tensor:
        x = checks.batched(self, input, 2, self.in_planes)
        norms = [self.bn_qkv, self.bn_similarity, self.bn_output]
        measures, eps = norms[0].training, constant(norms[0].eps)
        if any(norm.training != measures or constant(norm.eps) != eps for norm in norms):
            raise ArgumentError("AxialAttention's three batch norms must have one mode and one eps")
        sums = [
            blank_sums(x, norm.num_features, norm.num_features)
            if measures
            else stored_sums(norm.running_mean, norm.running_var)
            for norm in norms
        ]
        weights = [self.qkv_transform.weight, self.relative]
        weights += [tensor for norm in norms for tensor in (norm.weight, norm.bias)]
        forms = (1,) * len(weights) + (STATISTIC if measures else 1,) * 9
        settings = (
            f"axial_attention_param {{ axis: {'WIDTH' if self.width else 'HEIGHT'} eps: {eps} "
            f"num_output: {self.out_planes} heads: {self.groups} "
            f"use_global_stats: {not measures} }}"
        )
        shape = [1, self.in_planes, self.kernel_size, self.kernel_size]
        net = one_layer("AxialAttention", "AxialAttention", shape, settings)
        (y,) = call(Recipe(net, (1,), forms, (1,)), [x], [*weights, *sums[0], *sums[1], *sums[2]])
        for norm, (mean, variance, _) in zip(norms, sums, strict=True):
            if measures and x.numel() > 0:
                update_statistics(norm, mean, variance)
        y = y if self.stride == 1 else F.avg_pool2d(y, self.stride)
        return y if y.dim() == input.dim() else y.squeeze(0)
