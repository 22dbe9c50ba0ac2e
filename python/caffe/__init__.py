"""Caffe for today's Python and GPUs, with quaternion layers."""

from caffe import io, proto
from caffe._core import Blob, Error
from caffe.device import set_device, set_mode_cpu, set_mode_gpu, set_num_threads
from caffe.net import TEST, TRAIN, Layer, Net, layer_type_list
from caffe.net_spec import NetSpec, layers, params, to_proto
from caffe.seeds import set_random_seed
from caffe.solver import Monitor, SGDSolver, Solver, get_solver

__version__ = "0.1.0"

__all__ = [
    "TEST",
    "TRAIN",
    "Blob",
    "Error",
    "Layer",
    "Monitor",
    "Net",
    "NetSpec",
    "SGDSolver",
    "Solver",
    "get_solver",
    "io",
    "layer_type_list",
    "layers",
    "params",
    "proto",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_num_threads",
    "set_random_seed",
    "to_proto",
]
