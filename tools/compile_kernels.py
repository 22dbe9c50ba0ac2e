"""Compile a sample of GPU kernels for each card, and fail on a warning or a spilled register.

It needs no GPU. A launch that asks for more shared memory than its card has fails as it is made.
"""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Sequence

from caffe import _core
from caffe import layers as L
from caffe.engine.gpus import dotted
from caffe.engine.nvrtc import Compiler
from caffe.engine.selfcheck import FAMILIES, Gpu
from caffe.engine.selfcheck.cases import Case, record_cases
from caffe.net_spec import Top
from caffe.support.logs import log
from cards import CARDS

# These get every family, and the rest only the kernels that depend on the card.
THOROUGH = ("T4", "H100")
MAY_NOT_SPILL = re.compile(r"caffe::cuda::(multiply|map_workgroups)\w*<.*\n *[\w:<>]+")


class StrictCompiler(Compiler):
    def __init__(self, architecture: int) -> None:
        super().__init__(architecture, "--ptxas-options=--verbose")
        self.seen: set[str] = set()
        self.faults: list[str] = []

    def __call__(self, sources: Sequence[str]) -> list[bytes]:
        self.seen.update(sources)
        return super().__call__(sources)

    def report(self, source: str, messages: str) -> None:
        if "warning" in messages.lower():
            self.faults.append(messages)
        kernels = [match[0] for match in MAY_NOT_SPILL.finditer(source)]
        if kernels and (spill := re.search(r"[1-9]\d* bytes spill stores", messages)):
            self.faults.append(f"{spill[0]} in {' and '.join(kernels)}")


def _study_model(x: Top) -> object:
    x = L.FQReLU(L.QuaternionConvolution(L.ToQuaternion(x), num_output=16, kernel_size=5))
    x = L.QuaternionPooling(x, pool="AVE", kernel_size=3, stride=2)
    return L.QIP(L.FQReLU(L.QuaternionConvolution(x, num_output=16, kernel_size=5)), num_output=10)


def _residual_block(x: Top) -> object:
    inner = L.ReLU(L.Convolution(x, num_output=128, kernel_size=3, pad=1))
    return L.ReLU(L.Eltwise(x, L.Convolution(inner, num_output=256, kernel_size=1)))


def _attention(x: Top) -> object:
    return L.AxialAttention(x, heads=8)


# Real sizes decide the tiles, and so the registers.
FULL_SIZE = [
    Case("study model", _study_model, [(100, 3, 32, 32)]),
    Case("residual block", _residual_block, [(64, 256, 28, 28)]),
    Case("attention", _attention, [(64, 128, 28, 28)]),
]


def compile_for(card: _core.GpuProperties) -> list[str]:
    compiler = StrictCompiler(card.architecture)
    gpu = Gpu(-1, card, compiler)
    for family in FAMILIES:
        if card.name in THOROUGH or family.any_size or "products" in family.name:
            backend = gpu.backend(family, lambda kernels: None)
            if backend:
                family.run(backend, True)
    for case in FULL_SIZE:
        record_cases([case], _core.cuda_backend(-1, card, True, compiler))
    # Any two steps can share a launch, so no two files may define the same name.
    compiler.compile("".join(sorted(set(re.findall(r"#include .*\n", "".join(compiler.seen))))))
    count, nvrtc = len(compiler.seen), dotted(compiler.version)
    print(f"{card.name} (sm_{card.architecture}): {count} kernels by NVRTC {nvrtc}", flush=True)
    return [f"{card.name}: {fault}" for fault in compiler.faults]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    options = parser.parse_args()
    log.setLevel("ERROR")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CAFFE_KERNEL_DIR"] = scratch  # a cached kernel would hide its messages
        faults = [fault for name in options.cards for fault in compile_for(CARDS[name])]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
