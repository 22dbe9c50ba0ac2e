"""Chooses the device for a command, and describes GPUs."""

import argparse
from contextlib import suppress

from caffe import _core
from caffe._core import Error
from caffe.engine import device, gpus
from caffe.engine.launch import launch
from caffe.proto import Message, caffe_pb2
from caffe.support.logs import log


def _use_gpu(ordinal: int) -> str:
    device.set_device(ordinal)
    device.set_mode_gpu()
    return f"GPU {ordinal}: {device.backend().name}"


def _use_cpu() -> str:
    device.set_mode_cpu()
    return f"CPU: {device.backend().name}"


def named_gpus(options: argparse.Namespace) -> list[int]:
    if options.gpu is None:
        return []
    if options.cpu:
        raise Error("give --cpu or --gpu, not both")
    ordinals = device.parse_gpus(options.gpu)
    if len(set(ordinals)) < len(ordinals):
        raise Error(f"--gpu {options.gpu} names a GPU twice")
    return ordinals


def _usual_gpu(solver: Message) -> int:
    """A worker that sees only one GPU has been given it by its scheduler."""
    if (own := launch()).local_count == 1:
        return int(solver.device_id)
    with suppress(Error):  # which using the GPU reports
        return own.local_rank if len(gpus.visible()) > 1 else 0
    return 0


def choose_device(options: argparse.Namespace, solver: Message = None) -> str:
    """Select by the flags, then by solver_mode, and otherwise take a GPU if there is one."""
    solver, own = solver or caffe_pb2.SolverParameter(), launch()
    has_mode = solver.HasField("solver_mode")
    if ordinals := named_gpus(options):
        if own.count == 1 < len(ordinals):
            raise Error("only caffe train can use several GPUs: give --gpu a single number")
        if len(ordinals) < own.local_count:
            raise Error(
                f"--gpu {options.gpu} is too few GPUs for the {own.local_count} workers on this "
                "machine. Give one for each, or leave it out"
            )
        return _use_gpu(ordinals[own.local_rank])
    if options.cpu or (has_mode and solver.solver_mode == solver.CPU):
        return _use_cpu()
    usual = _usual_gpu(solver)
    if has_mode:
        try:
            return _use_gpu(usual)
        except Error as error:
            raise Error(
                f"{options.solver} has solver_mode: GPU, which --cpu overrides; {error}"
            ) from None
    return _use_gpu(usual) if device.has_gpu(usual) else _use_cpu()


def query_devices(options: argparse.Namespace) -> None:
    """Describe the CPU and the GPUs."""
    if options.gpu is None:
        log.info("CPU:                           %s", _core.cpu_backend().name)
        if not gpus.visible():
            log.info("No GPU is available.")
            return
    for ordinal in device.parse_gpus(options.gpu or "all"):
        gpu = device.gpu_properties(ordinal)
        for label, value in {
            "Device id": ordinal,
            "Major revision number": gpu.architecture // 10,
            "Minor revision number": gpu.architecture % 10,
            "Name": gpu.name,
            "Total global memory": gpu.memory_bytes,
            "Total shared memory per block": gpu.shared_bytes,
            "Number of multiprocessors": gpu.multiprocessors,
            "Driver": gpus.describe_driver(),
        }.items():
            log.info("%-30s %s", f"{label}:", value)
