"""Compile the GPU kernels for each architecture, with warnings as errors. Needs no GPU."""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import caffe
from caffe import _core, device, models
from caffe import layers as L
from caffe.logs import log
from caffe.nvrtc import INCLUDE_FOLDER, Compiler
from caffe.proto import Message, caffe_pb2
from caffe.proto.files import to_text

TARGETS = [(75, False), (80, False), (90, True)]  # architecture, and whether to use TF32


class StrictCompiler(Compiler):
    def __init__(self, architecture: int) -> None:
        super().__init__(architecture)
        self.seen: list[str] = []

    def __call__(self, sources: list[str]) -> list[bytes]:
        self.seen += sources
        return super().__call__(sources)

    def report(self, messages: str) -> None:
        if messages:
            sys.exit(messages)


def other_layers() -> Message:
    """A net with the kernels that the study's models do not use."""
    n = caffe.NetSpec()
    fillers = [{"type": name} for name in ("qhe", "positive_unitball", "bilinear")]
    n.x, n.noise, n.tent = L.DummyData(shape={"dim": [16, 3, 9, 9]}, data_filler=fillers, ntop=3)
    n.label = L.Input(shape={"dim": [16]})
    top = L.QuaternionPooling(L.ToQuaternion(n.x), kernel_size=2)
    top = L.QuaternionConvolution(top, num_output=9, kernel_size=3, stride=2, pad=1)
    top = L.ReLU(L.Concat(top, L.FQReLU(top)), negative_slope=-1, in_place=True)
    n.scores = L.Convolution(top, num_output=6, kernel_size=4, group=2)
    n.accuracy, n.by_class = L.Accuracy(n.scores, n.label, ignore_label=1, ntop=2)
    n.loss, n.prob = L.SoftmaxWithLoss(n.scores, n.label, ntop=2)
    n.distance = L.EuclideanLoss(L.Softmax(n.scores), L.Flatten(n.scores))
    net = n.to_proto()
    net.force_backward = True
    return net


def write_solvers(folder: Path) -> list[Path]:
    study = models.build("mnist/FQReLU-QFC-1-4", data="mnist-sample")
    study.solver.display = 0
    solver = caffe_pb2.SolverParameter(
        net_param=other_layers(), base_lr=0.1, lr_policy="fixed", clip_gradients=1
    )
    (folder / "other.prototxt").write_text(to_text(solver))
    return [study.write(folder), folder / "other.prototxt"]


def main() -> None:
    log.setLevel("WARNING")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CAFFE_KERNEL_DIR"] = scratch  # a cached kernel would hide its warnings
        solvers = write_solvers(Path(scratch))
        for architecture, tf32 in TARGETS:
            compiler = StrictCompiler(architecture)
            gpu = _core.GpuProperties(f"sm_{architecture}", architecture, 132, 1 << 36)
            backend = _core.cuda_backend(-1, gpu, tf32, compiler)
            with mock.patch.object(device, "backend", return_value=backend):
                for solver in solvers:
                    caffe.get_solver(solver).step(1)
            text = "".join(compiler.seen)
            for file in INCLUDE_FOLDER.rglob("*.cpp"):
                if "CAFFE_KERNEL;" in file.read_text() and file.name not in text:
                    sys.exit(f"no net here uses the kernels of {file.name}")
            print(f"sm_{architecture}: {len(compiler.seen)} kernels compiled")


if __name__ == "__main__":
    main()
