"""The exports, by family. Each is a function that `exports` registers under its layer's type."""

import importlib
import pkgutil

from caffe.export.onnx.registry import EXPORTS

__all__ = ["EXPORTS"]

for family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{family.name}")
