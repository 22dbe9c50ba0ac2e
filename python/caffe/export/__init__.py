"""Writes a trained model for programs that know nothing of quaternions."""

from collections.abc import Sequence
from pathlib import Path

from caffe._core import Error
from caffe.export.deployed import deploy
from caffe.export.real import as_real
from caffe.support.files import StrPath, write_all

__all__ = ["export"]


def export(
    model: StrPath,
    weights: StrPath | Sequence[StrPath],
    format: str,
    out: StrPath,
    *,
    input_shape: Sequence[int] = (),
    level: int | None = None,
    stages: Sequence[str] = (),
    overwrite: bool = False,
) -> list[Path]:
    """Write OUT.prototxt and OUT.caffemodel, or OUT.onnx, and return their paths."""
    if format == "caffe":
        from caffe.export.bvlc import files
    elif format == "onnx":
        from caffe.export.onnx_graph import files
    else:
        raise Error(f'the format must be caffe or onnx, not "{format}"')
    sources = (
        weights if isinstance(weights, Sequence) and not isinstance(weights, str) else [weights]
    )
    net = deploy(model, sources, input_shape, level, stages)
    net.layers = list(map(as_real, net.layers))
    contents = files(net)
    stem = str(Path(out).with_suffix("")) if Path(out).suffix in contents else str(out)
    if not Path(out).name or stem.endswith("/") or Path(stem).is_dir():
        raise Error(f"{out} is a folder. Give a name in it, such as {Path(out, 'model')}")
    named = {Path(stem + suffix): content for suffix, content in contents.items()}
    write_all(named, overwrite)
    return list(named)
