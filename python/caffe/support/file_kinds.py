"""Names a file that has been refused for what it is. Nothing is read by these guesses."""

import re

_TORCH = "Load its arrays, and give them to caffe.load_torch_weights"

_KINDS = [
    (rb"\A\Z", "empty", ""),
    (rb'.{4}\0{4}\{\s*"', "a safetensors file", _TORCH),
    (
        rb"PK\x03\x04.{26}[^\0]*(data\.pkl|\.format_version)|\x80\x02\x8a\x0a",
        "a PyTorch file",
        _TORCH,
    ),
    (rb"PK\x03\x04", "a zip archive", "Unpack it"),
    (rb"\x1f\x8b|\xfd7zXZ|BZh\d1AY|.{257}ustar", "an archive", "Unpack it"),
    (rb"\x80[\x02-\x05]", "a pickle", ""),
    (rb"\x93NUMPY", "a NumPy array", "caffe.io.array_to_blobproto converts one"),
    (rb"\x89HDF", "an HDF5 file", ""),
    (rb"\x89PNG|\xff\xd8\xff", "an image", ""),
    (rb"\x08[\x03-\x0f](\x12.(pytorch|tf2onnx|onnx|keras|qcaffe)|:)", "an ONNX model", ""),
    (rb"\x08[\x80-\xff]*.\x12.[^\0]*\.caffemodel", "a solver state", "It goes with --snapshot"),
    (rb"\xc2\x3e\x0c|(\n.[ -~]*)?\xa2\x06", "a caffemodel", "It goes with --weights"),
    (rb"version https://git-lfs", "a Git LFS pointer", "Run git lfs pull"),
    (rb"\s*<(?i:!doctype html|html)", "a web page", "Download the raw file"),
    (rb"\xff\xfe|\xfe\xff", "UTF-16 text", ""),
    (rb"[^\0-\x08]*?\b(layers?\s*\{|base_lr\s*:)", "a prototxt", ""),
]


def not_a(expected: str, content: bytes) -> str:
    """Such as "is a zip archive, not weights. Unpack it", or nothing if the kind is unknown."""
    for pattern, kind, advice in _KINDS:
        if re.match(pattern, content[:2000], re.DOTALL) and kind != expected:
            return f"is {kind}, not {expected}" + (f". {advice}" if advice else "")
    return ""
