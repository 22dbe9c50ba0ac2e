"""Writes a trained model for programs that know nothing of quaternions."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from caffe._core import Error
from caffe.engine.net import Net
from caffe.engine.net_source import NetSource
from caffe.export import bvlc, forks, real  # noqa: F401 (two register rewrites)
from caffe.export.deployed import deploy
from caffe.export.rewrites import rewritten
from caffe.support.files import StrPath, write_all

__all__ = ["export"]

_SUFFIXES = {"caffe": (".prototxt", ".caffemodel"), "onnx": (".onnx",)}


def export(
    model: NetSource,
    weights: StrPath | Sequence[StrPath] | Net,
    format: str,
    out: StrPath,
    *,
    input_shape: Sequence[int] = (),
    level: int | None = None,
    stages: Sequence[str] = (),
    overwrite: bool = False,
    fixed_size: bool = False,
    check: bool = True,
    about: Mapping[str, str] | None = None,
) -> list[Path]:
    """Write OUT.prototxt and OUT.caffemodel, or OUT.onnx, and return their paths.

    For ONNX, `fixed_size` leaves only the batch open, and `check` compares the file with the net.
    `about` becomes its metadata.
    """
    if format not in _SUFFIXES:
        raise Error(f'the format must be caffe or onnx, not "{format}"')
    sources = [weights] if isinstance(weights, str | os.PathLike) else weights
    stem = str(Path(out).with_suffix("")) if Path(out).suffix in _SUFFIXES[format] else str(out)
    if not Path(out).name or stem.endswith("/") or Path(stem).is_dir():
        raise Error(f"{out} is a folder. Give a name in it, such as {Path(out, 'model')}")
    net = deploy(model, sources, input_shape, level, stages)
    net.about = dict(about or {})
    net.layers = list(map(rewritten, net.layers))
    if format == "onnx":
        from caffe.export import onnx

        contents = onnx.files(net, fixed_size, check)
    else:
        contents = bvlc.files(net)
    named = {Path(stem + suffix): content for suffix, content in contents.items()}
    write_all(named, overwrite)
    return list(named)
