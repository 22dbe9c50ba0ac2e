"""Caffe's learning-rate policies, cosine decay and warm-up."""

import numpy as np
from numpy.typing import NDArray

from caffe._core import Error
from caffe.proto import Message
from caffe.support.errors import suggestion

POLICIES = ("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid", "cosine")


def check_policy(param: Message) -> None:
    policy = param.lr_policy
    if policy not in POLICIES:
        hint = suggestion(policy, POLICIES) or f". The policies are {', '.join(POLICIES)}"
        raise Error(
            f'unknown lr_policy "{policy}"{hint}' if policy else f"lr_policy is missing{hint}"
        )
    if policy in ("step", "sigmoid") and param.stepsize <= 0:
        raise Error(f'lr_policy "{policy}" needs a positive stepsize')
    if policy == "poly" and param.max_iter <= 0:
        raise Error('lr_policy "poly" needs a positive max_iter')
    if policy == "cosine" and param.max_iter <= param.warmup_iter:
        raise Error('lr_policy "cosine" needs a max_iter that is greater than warmup_iter')


def steps_taken(param: Message, iterations: NDArray[np.int64]) -> NDArray[np.int64]:
    """How often the step and multistep policies have cut the rate by each iteration."""
    if param.lr_policy == "step":
        return iterations // int(param.stepsize)
    taken, last = np.zeros_like(iterations), -1
    for value in param.stepvalue if param.lr_policy == "multistep" else ():
        last = max(value, last + 1)  # Caffe takes at most one step in an iteration
        taken += iterations >= last
    return taken


def rates(param: Message, first: int, count: int) -> list[float]:
    """The rates of `count` iterations from `first` on."""
    i = np.arange(first, first + count)
    match param.lr_policy:
        case "step" | "multistep":
            factors = param.gamma ** steps_taken(param, i)
        case "exp":
            factors = param.gamma**i
        case "inv":
            factors = (1 + param.gamma * i) ** -param.power
        case "poly":
            factors = np.maximum(1 - i / param.max_iter, 0) ** param.power
        case "sigmoid":
            factors = np.exp(-np.logaddexp(0, -param.gamma * (i - param.stepsize)))
        case "cosine":
            progress = (i - param.warmup_iter) / (param.max_iter - param.warmup_iter)
            factors = (1 + np.cos(np.pi * progress.clip(0, 1))) / 2
        case _:
            factors = np.ones(count)
    if param.warmup_iter:
        factors = factors * np.minimum((i + 1) / param.warmup_iter, 1)
    return list((param.base_lr * factors).tolist())


def update_rates(param: Message, first: int, count: int) -> list[float]:
    """The four numbers of the native Rates, for each iteration."""
    table = np.ones((count, 4))
    table[:, 0] = table[:, 1] = rates(param, first, count)
    t = np.arange(first, first + count) + 1
    if param.type in ("Adam", "AdamW"):
        second = np.sqrt(1 - param.momentum2**t)
        table[:, 0] = table[:, 0] * second / (1 - param.momentum**t)
        table[:, 2] = second if param.type == "AdamW" else 1  # where PyTorch puts its epsilon
    if param.ema_decay:  # corrected for its start, as Adam's means are
        table[:, 3] = (1 - param.ema_decay) / (1 - param.ema_decay**t)
    return list(table.ravel().tolist())
