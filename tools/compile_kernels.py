"""Compile the GPU kernels for each architecture, with warnings as errors. Needs no GPU."""

import contextlib
import importlib
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import caffe
from caffe import _core, device, models
from caffe import layers as L
from caffe.installation import INCLUDE_FOLDER
from caffe.logs import log
from caffe.nvrtc import Compiler
from caffe.proto.files import to_text

TARGETS = [(75, False), (80, False), (90, True)]  # architecture, and whether to use TF32


class StrictCompiler(Compiler):
    def __init__(self, architecture: int) -> None:
        super().__init__(architecture)
        self.seen: list[str] = []

    def __call__(self, sources: Sequence[str]) -> list[bytes]:
        self.seen += sources
        return super().__call__(sources)

    def report(self, messages: str) -> None:
        if messages:
            sys.exit(messages)


def run_everything() -> None:
    """Record every kernel: those of the tests' layer cases and solvers, and a study model's."""
    cases, files = map(importlib.import_module, ("cases", "files"))
    files.write_files()
    for name, case in cases.names().items():
        if name.endswith("1") or case.type in ("Convolution", "QuaternionBatchNorm"):
            cases.run_layer(caffe, case)
    study_model = models.build("mnist/FQReLU-QFC-1-4", data="mnist-sample").write("model")
    for solver in (
        cases.open_solver(caffe, "Adam", "clip_gradients: 1"),
        caffe.get_solver(study_model),
    ):
        solver._core.run([0.1])  # step() would wait for an iteration to be counted
    for net in solver.test_nets:
        net.forward()

    n = caffe.NetSpec()
    fillers = [{"type": name} for name in ("qhe", "positive_unitball", "bilinear")]
    n.x, n.noise, n.tent = L.DummyData(shape={"dim": [16, 4, 9, 9]}, data_filler=fillers, ntop=3)
    n.y = L.Dropout(L.Pooling(n.x, pool="STOCHASTIC", kernel_size=2))
    n.wide = L.DummyData(shape={"dim": [64, 32, 28, 28]})
    n.z = L.Convolution(L.QuaternionDropout(n.wide), num_output=64, kernel_size=3, stride=2)
    n.loss = L.Reduction(
        L.Pooling(
            L.Convolution(n.z, num_output=64, kernel_size=1, pad=4), pool="AVE", global_pooling=True
        ),
        loss_weight=1,
    )
    n.folded = L.BatchNorm(
        L.Convolution(n.tent, num_output=4, kernel_size=1), use_global_stats=True
    )
    Path("more.prototxt").write_text(to_text(n.to_proto()))
    (net := caffe.Net("more.prototxt", caffe.TRAIN)).forward()
    net.backward()


def main() -> None:
    log.setLevel("ERROR")
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "bvlc"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CAFFE_KERNEL_DIR"] = scratch  # a cached kernel would hide its warnings
        for architecture, tf32 in TARGETS:
            compiler = StrictCompiler(architecture)
            gpu = _core.GpuProperties(
                f"sm_{architecture}",
                architecture,
                132,
                1 << 36,
                (64 if architecture < 80 else 163) << 10,
            )
            backend = _core.cuda_backend(-1, gpu, tf32, compiler)
            (folder := Path(scratch, gpu.name)).mkdir()
            with (
                contextlib.chdir(folder),
                mock.patch.object(device, "backend", return_value=backend),
            ):
                run_everything()
            text = "".join(compiler.seen)
            for file in INCLUDE_FOLDER.rglob("*.cpp"):
                if "CAFFE_KERNEL;" in file.read_text() and file.name not in text:
                    sys.exit(f"no net here uses the kernels of {file.name}")
            if architecture >= 80 and "multiply_staged" not in text:
                sys.exit("no net here uses the staged kernel")
            # Any two steps can share a launch, so no two files may define the same name.
            compiler.compile("".join(sorted(set(re.findall(r"#include .*\n", text)))))
            print(f"sm_{architecture}: {len(compiler.seen)} kernels compiled")


if __name__ == "__main__":
    main()
