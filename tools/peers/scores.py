"""What ends a net that gives images: its colours, and their scores."""

import torch

from peers.layers import Tensor


def colours(x: Tensor) -> Tensor:
    return x[:, 1:].contiguous()


def psnr(x: Tensor, target: Tensor) -> Tensor:
    return -10 * (x.detach() - target).square().mean((1, 2, 3)).log10().mean()


def iou(scores: Tensor, labels: Tensor) -> Tensor:
    classes = scores.shape[1]
    pairs = scores.detach().max(1).indices * classes + labels.long()
    confusion = torch.bincount(pairs.flatten(), minlength=classes**2).view(classes, classes)
    both = confusion.diagonal()
    return (both / (confusion.sum(0) + confusion.sum(1) - both)).nanmean()
