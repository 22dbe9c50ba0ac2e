"""This process's place among the workers that torchrun has started, as its environment tells it."""

import os
from dataclasses import dataclass

from caffe._core import Error
from caffe.support.cores import usable_cores

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    count: int = 1
    local_rank: int = 0  # these two count on this machine
    local_count: int = 1

    @property
    def cores(self) -> int:
        return max(usable_cores() // self.local_count, 1)


def launch() -> Launch:
    if not (os.environ.get("RANK") and os.environ.get("WORLD_SIZE")):
        return Launch()
    given = {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    if all(value.isdecimal() for value in given.values()):
        rank, count = int(given["RANK"]), int(given["WORLD_SIZE"])
        local_rank = int(given.get("LOCAL_RANK", 0))
        local_count = int(given.get("LOCAL_WORLD_SIZE", local_rank + 1))
        if rank < count and local_rank < local_count:
            return Launch(rank, count, local_rank, local_count)
    stated = ", ".join(f"{name}={value}" for name, value in given.items())
    raise Error(f"{stated} name no worker. Unset them, or let torchrun set them")


def work_alone() -> None:
    """From now on neither this process nor its children are workers."""
    for name in _VARIABLES:
        os.environ.pop(name, None)
