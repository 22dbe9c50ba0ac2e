"""Quaternion batch norm, and the running statistics of PyTorch's batch norms."""

from typing import Any

import torch
from torch import Tensor, nn

from caffe.nn import checks
from caffe.nn.calling import call
from caffe.nn.recipe import STATISTIC, Recipe, one_layer
from caffe.nn.tracing import constant
from caffe.support.errors import ArgumentError


def blank_sums(like: Tensor, *shapes: Any) -> list[Tensor]:
    """Caffe's running sums of a mean, a variance and their weight. After one pass from zeros, they
    are the batch's statistics."""
    return [like.new_zeros(shape, dtype=torch.float32) for shape in (*shapes, 1)]


def stored_sums(mean: Tensor, variance: Tensor) -> list[Tensor]:
    return [mean, variance, mean.new_ones(1)]


def update_statistics(norm: Any, mean: Tensor, variance: Tensor) -> None:
    """As torch.nn.BatchNorm2d does. Without a momentum, all batches count alike."""
    norm.num_batches_tracked.add_(1)
    weight = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), weight)
    norm.running_var.lerp_(variance.to(norm.running_var.dtype), weight)


class QuaternionBatchNorm2d(nn.Module):  # type: ignore[misc]
    """gamma (q - mean) / sqrt(variance + eps) + beta, with one variance for the four components.

    With `whiten`, it decorrelates them too, and each row of gamma and running_var is the upper
    triangle of a symmetric 4 x 4 matrix.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        whiten: bool = False,
        gamma_init: float = 1.0,
        beta_param: bool = True,
    ) -> None:
        super().__init__()
        if eps <= 0:
            raise ArgumentError(f"eps must be positive, not {eps}")
        self.num_features = checks.multiple("num_features", num_features, 4)
        self.eps, self.momentum, self.affine, self.whiten = eps, momentum, affine, whiten
        self.track_running_stats, self.gamma_init = track_running_stats, gamma_init
        factory, count = checks.factory(device, dtype), num_features // 4
        self._matrices = (count, 10) if whiten else (count,)
        gamma = torch.empty(self._matrices if whiten else (1, count, 1, 1), **factory)
        beta = torch.empty(1, num_features, 1, 1, **factory)
        if affine:
            self.gamma, self.beta = nn.Parameter(gamma), nn.Parameter(beta, beta_param)
        else:
            self.register_buffer("gamma", gamma, persistent=False)
            self.register_buffer("beta", beta, persistent=False)
        statistics = {
            "running_mean": torch.empty(num_features, **factory),
            "running_var": torch.empty(self._matrices, **factory),
            "num_batches_tracked": torch.empty((), dtype=torch.int64, device=device),
        }
        for name, values in statistics.items():
            self.register_buffer(name, values if track_running_stats else None)
        self.reset_parameters()

    def _fill(self, matrices: Tensor, shared: float, diagonal: float) -> None:
        matrices.fill_(0 if self.whiten else shared)
        if self.whiten:
            matrices[:, [0, 4, 7, 9]] = diagonal

    def reset_running_stats(self) -> None:
        if self.running_mean is not None:
            self.running_mean.zero_()
            self.num_batches_tracked.zero_()
            self._fill(self.running_var, 1, 1 / 4)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        with torch.no_grad():
            self._fill(self.gamma, self.gamma_init, self.gamma_init / 2)
            self.beta.zero_()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """Libraries give the same numbers various shapes, and some do not count batches."""
        for name, own in (*self.named_parameters(), *self.named_buffers()):
            if prefix + name in state and state[prefix + name].numel() == own.numel():
                state[prefix + name] = state[prefix + name].reshape(own.shape)
            elif name == "num_batches_tracked":
                state.setdefault(prefix + name, own)
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() != 4:
            raise ArgumentError(
                f"QuaternionBatchNorm2d takes an input with 4 axes, not {tuple(input.shape)}"
            )
        checks.require_channels(self, input, 1, self.num_features)
        measures = self.training or self.running_mean is None
        count = input.numel() // self.num_features
        if measures and count == 1:
            raise ArgumentError(
                f"batch statistics need more than one value for each channel, but the input has "
                f"shape {tuple(input.shape)}. Call .eval() first"
            )
        if measures:
            sums = blank_sums(input, self.num_features, self._matrices)
        else:
            sums = stored_sums(self.running_mean, self.running_var)
        settings = (
            f"quaternion_batch_norm_param {{ eps: {constant(self.eps)} "
            f"use_global_stats: {not measures} "
            f"mode: {'WHITEN' if self.whiten else 'SHARED_VARIANCE'} }}"
        )
        shape = [1, self.num_features, 1, 1]
        net = one_layer("QuaternionBatchNorm2d", "QuaternionBatchNorm", shape, settings)
        forms = (1, 4, *((STATISTIC,) * 3 if measures else (4, 1, 1)))
        (y,) = call(Recipe(net, (4,), forms, (4,)), [input], [self.gamma, self.beta, *sums])
        if self.training and self.track_running_stats and count > 0:
            update_statistics(
                self, sums[0].view(-1, 4).T.flatten(), sums[1] * (count / (count - 1))
            )
        return y

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, whiten={self.whiten}"
        )
