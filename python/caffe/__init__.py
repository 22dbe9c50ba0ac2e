"""Caffe for today's Python and GPUs, with quaternion layers.

    model = caffe.fit(net, x, y, epochs=10, validation=0.1)   # or caffe.load("best.caffemodel")
    model.predict("photos")

Beneath those lies pycaffe: Net, get_solver, NetSpec with layers, and Layer for one of your own.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from caffe import io, proto
from caffe._core import Blob, DivergedError, Error
from caffe.classifier import Classifier
from caffe.engine.compatibility import (
    NCCL,
    Detector,
    Timer,
    has_nccl,
    init_log,
    log,
    set_multiprocess,
    set_solver_count,
    set_solver_rank,
    solver_count,
    solver_rank,
)
from caffe.engine.device import has_gpu, set_device, set_mode_cpu, set_mode_gpu, set_num_threads
from caffe.engine.gradient_check import check_gradients
from caffe.engine.layer import Layer
from caffe.engine.net import TEST, TRAIN, Net, layer_type_list
from caffe.engine.plugins import load_plugin
from caffe.engine.seeds import set_random_seed
from caffe.export.torch_weights import load_torch_weights
from caffe.models.fitting import fit
from caffe.models.loading import load
from caffe.models.model import Model
from caffe.net_spec import NetSpec, layers, params, to_proto
from caffe.support.installation import VERSION
from caffe.training.monitor import Monitor
from caffe.training.solver import (
    AdaDeltaSolver,
    AdaGradSolver,
    AdamSolver,
    AdamWSolver,
    NesterovSolver,
    RMSPropSolver,
    SGDSolver,
    Solver,
    get_solver,
)

__version__ = VERSION

if not TYPE_CHECKING:  # or any misspelt name would pass

    def __getattr__(name: str) -> object:
        if name == "nn":  # which imports PyTorch
            return import_module("caffe.nn")
        raise AttributeError(f"module 'caffe' has no attribute {name!r}")


__all__ = [
    "NCCL",
    "TEST",
    "TRAIN",
    "AdaDeltaSolver",
    "AdaGradSolver",
    "AdamSolver",
    "AdamWSolver",
    "Blob",
    "Classifier",
    "Detector",
    "DivergedError",
    "Error",
    "Layer",
    "Model",
    "Monitor",
    "NesterovSolver",
    "Net",
    "NetSpec",
    "RMSPropSolver",
    "SGDSolver",
    "Solver",
    "Timer",
    "check_gradients",
    "fit",
    "get_solver",
    "has_gpu",
    "has_nccl",
    "init_log",
    "io",
    "layer_type_list",
    "layers",
    "load",
    "load_plugin",
    "load_torch_weights",
    "log",
    "params",
    "proto",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_multiprocess",
    "set_num_threads",
    "set_random_seed",
    "set_solver_count",
    "set_solver_rank",
    "solver_count",
    "solver_rank",
    "to_proto",
]
