"""The flags that open a trained model, which predict and export share."""

import argparse
import importlib
import math
import sys
from pathlib import Path
from typing import Any

from caffe._core import Error
from caffe.cli.flags import listed, required
from caffe.models.loading import load
from caffe.models.model import Model

_PREPROCESSING = ("mean", "scale", "std", "bgr", "resize", "classes")


def fraction(text: str) -> float:
    """A number, which may be written as 1/255."""
    above, _, below = text.partition("/")
    return float(above) / (float(below or 1) or math.nan)


def add_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--python", action="append", default=[], metavar="MODULE", help="of a Python layer"
    )
    given = command.add_argument_group("preprocessing, for weights that do not hold their own")
    given.add_argument("--mean", help="a number, one for each channel with commas, or a file")
    given.add_argument("--scale", type=fraction, help="multiplies after that, such as 1/255")
    given.add_argument("--std", help="divides after that: a number, or one for each channel")
    given.add_argument("--bgr", action="store_true", default=None, help="the net takes blue first")
    given.add_argument("--rgb", action="store_false", dest="bgr", help="the net takes red first")
    given.add_argument("--resize", type=int, metavar="SIDE", help="to this shorter side, and crop")
    given.add_argument("--classes", metavar="FILE", help="a name on each line")


def is_preprocessing_given(options: argparse.Namespace) -> bool:
    return any(getattr(options, name) is not None for name in _PREPROCESSING)


def _import_layers(module: str) -> None:
    """From PYTHONPATH, or else from the working directory."""
    sys.path.append(str(Path.cwd()))
    try:
        importlib.import_module(module.removesuffix(".py"))
    except ModuleNotFoundError as error:
        raise Error(f"cannot import {module}: {error}. Is its folder on PYTHONPATH?") from None


def _numbers(text: str | None, flag: str) -> Any:
    if text is None or (flag == "mean" and Path(text).is_file()):
        return text
    try:
        return list(map(fraction, listed(text)))
    except ValueError:
        raise Error(f'--{flag} takes numbers, such as 104,117,123, not "{text}"') from None


def open_model(options: argparse.Namespace) -> Model:
    for module in options.python:
        _import_layers(module)
    return load(
        listed(required(options, "weights")),
        options.model,
        mean=_numbers(options.mean, "mean"),
        scale=options.scale,
        std=_numbers(options.std, "std"),
        bgr=options.bgr,
        resize=options.resize,
        classes=options.classes,
    )
