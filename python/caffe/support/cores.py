"""How many cores a process may use. A container sees all of its machine's, but has a quota."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# A quota and its period, under version 2 of control groups and under version 1.
_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def _quotas(root: Path) -> Iterator[float]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _FILES.keys() & controllers.split(","):
            for level in (Path(group), *Path(group).parents):
                folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
                with suppress(OSError, ValueError):  # there is none, or it is "max"
                    words = " ".join((folder / name).read_text() for name in _FILES[controller])
                    quota, period = map(int, words.split())
                    if quota > 0:
                        yield quota / period


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError):
        cores = min([cores or 1, *map(math.floor, _quotas(root))])
    return cores or 1
