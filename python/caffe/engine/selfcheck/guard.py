"""Checks each family of kernels before its first use on a kind of GPU."""

import hashlib
import threading
from collections.abc import Sequence

from caffe import _core
from caffe._core import Error
from caffe.engine.kernel_cache import KernelCache
from caffe.engine.selfcheck.families import FAMILIES, Family
from caffe.engine.selfcheck.judging import Gpu, Verdict, check
from caffe.support.logs import log

_checking = threading.Lock()


class Guard:
    """A pass is remembered beside the kernels, for this GPU model, driver, NVRTC and build."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._cache = gpu, KernelCache()
        self._unproven = list(FAMILIES)

    def __call__(self, kernels: Sequence[_core.Kernel]) -> None:
        with _checking:
            for family in [f for f in self._unproven if any(map(f.has, kernels))]:
                if self._cache.get(self._key(family)) != b"passed":
                    log.info("Checking the kernels of %s, once for this kind of GPU", family.name)
                    if (verdict := self.check(family)) and verdict.failure:
                        raise Error(
                            f"the GPU cannot be trusted: {verdict.failure}. Use the CPU for now, "
                            f"and report this with the output of caffe check --gpu "
                            f"{self._gpu.ordinal} ({self._gpu.describe()})"
                        )
                self._unproven.remove(family)

    def check(self, family: Family) -> Verdict | None:
        verdict = check(family, self._gpu)
        if verdict:
            self._cache.put(self._key(family), b"failed" if verdict.failure else b"passed")
        return verdict

    def _key(self, family: Family) -> str:
        subject = f"{family.name} on {self._gpu.describe()}".encode()
        return hashlib.sha256(subject + self._gpu.compiler.identity).hexdigest()
