"""Runs a family on a device and on the plain CPU path, and compares them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from caffe import _core
from caffe._core import Error
from caffe.engine import gpus
from caffe.engine.selfcheck.cases import Results
from caffe.engine.selfcheck.families import Family
from caffe.support.installation import describe_build

if TYPE_CHECKING:
    from caffe.engine.nvrtc import Compiler

FLOAT32_TOLERANCE, TF32_TOLERANCE = 1e-4, 2e-3

Admit = Callable[[Sequence[_core.Kernel]], None]  # told of the kernels that a GPU is given


class Subject(Protocol):
    """A device to check."""

    def describe(self) -> str:
        """Everything that its results could depend on."""

    def backend(self, family: Family, admit: Admit) -> _core.Backend | None:
        """None if it has no kernels of the family."""


class Cpu:
    def describe(self) -> str:
        return f"CPU ({_core.cpu_backend().name}), {describe_build()}"

    def backend(self, family: Family, admit: Admit) -> _core.Backend | None:
        return (
            None if family.tf32 or family.wide_indices or family.any_size else _core.cpu_backend()
        )


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    properties: _core.GpuProperties
    compiler: "Compiler"

    def describe(self) -> str:
        return (
            f"{self.properties.name} (sm_{self.properties.architecture}), driver "
            f"{gpus.describe_driver()}, NVRTC {gpus.dotted(self.compiler.version)}, "
            f"{describe_build()}"
        )

    def backend(self, family: Family, admit: Admit) -> _core.Backend | None:
        if family.tf32 and self.properties.architecture < 80:
            return None
        # With so few multiprocessors, small nets get the kernels that large ones otherwise do.
        shrunk = _core.GpuProperties(self.properties)
        shrunk.multiprocessors = 2
        return _core.cuda_backend(
            self.ordinal,
            shrunk,
            family.tf32,
            self.compiler,
            admit,
            family.wide_indices,
            family.any_size,
        )


@dataclass(frozen=True)
class Verdict:
    kernels: set[str]  # the names of those that ran
    error: float  # the largest
    tolerance: float
    failure: str = ""


def _errors(found: Results, expected: Results) -> dict[str, float]:
    """The worst element of each result, relative to the largest.

    A gradient that should be zero is the rounding of the others, so they set a floor for it.
    """
    largest = {what: float(np.abs(values).max(initial=0)) for what, values in expected.items()}
    floor = max([0, *(size / 10 for what, size in largest.items() if what.startswith("gradient"))])
    errors = {}
    for what, values in expected.items():
        if found[what].shape != values.shape:  # such as another count of detections
            errors[what] = np.inf
            continue
        scale = max(largest[what], floor * what.startswith("gradient"), 1e-6)
        gaps = np.nan_to_num(np.abs(found[what].astype(float) - values), nan=np.inf, posinf=np.inf)
        errors[what] = float(gaps.max(initial=0)) / scale
    return errors


def _blame(family: Family, ran: Sequence[_core.Kernel]) -> str:
    names = dict.fromkeys(f"[{kernel.name}]" for kernel in list(filter(family.has, ran)) or ran)
    return f"The kernel is {' or '.join(names) or 'unknown'}"


def check(family: Family, subject: Subject) -> Verdict | None:
    """None if the device has no kernels of the family."""
    given: list[_core.Kernel] = []
    backend = subject.backend(family, given.extend)
    if backend is None:
        return None
    tolerance = TF32_TOLERANCE if family.tf32 else FLOAT32_TOLERANCE
    expected = family.run(_core.plain_backend(), False)
    try:
        found = family.run(backend, True)
    except _core.OutOfMemoryError:
        raise
    except Error as error:
        failure = f'a kernel of "{family.name}" failed: {error}. {_blame(family, given)}'
        return Verdict({kernel.name for kernel in given}, np.inf, tolerance, failure)
    errors = {
        (case, what): error
        for case, results in expected.results.items()
        for what, error in _errors(found.results[case], results).items()
    }
    names = {kernel.name for kernels in found.kernels.values() for kernel in kernels}
    wrong = [key for key, error in errors.items() if error > tolerance]
    if not wrong:
        return Verdict(names, max(errors.values()), tolerance)

    case, what = wrong[0]  # outputs come before the gradients that depend on them
    ran = [k for k in found.kernels[case] if "gradient" in what or "backward" not in k.step]
    failure = (
        f'a kernel of "{family.name}" is wrong: in {case}, {what} is off by '
        f"{errors[case, what]:.1e}. {_blame(family, ran)}"
    )
    return Verdict(names, max(errors.values()), tolerance, failure)
