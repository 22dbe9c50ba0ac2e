"""Opens torchrun's store, in a part of it that no earlier attempt at this job has used."""

import os
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from caffe._core import Error
from caffe.engine.launch import Launch

_PATIENCE = timedelta(minutes=5)
_PAUSE_SECONDS = 0.02


def _attempt(store: Any, own: Launch) -> str:
    """The store outlives a restart, and machines may count their restarts differently. So the
    leader numbers the attempt, and tells whoever has taken a ticket. Returns when all are there."""
    attempt = str(store.add("attempts", 1)) if own.rank == 0 else ""
    ticket, answered = store.add("tickets", 1), 0
    for _ in range(int(_PATIENCE.total_seconds() / _PAUSE_SECONDS)):
        if own.rank == 0:
            for waiting in range(answered + 1, (answered := store.add("tickets", 0)) + 1):
                store.set(f"ticket/{waiting}", attempt)
        elif not attempt and store.check([f"ticket/{ticket}"]):
            attempt = str(store.get(f"ticket/{ticket}"), "ascii")
            store.add(f"{attempt}/present", 1)
        if attempt and store.add(f"{attempt}/present", 0) == own.count - 1:
            return attempt
        time.sleep(_PAUSE_SECONDS)
    raise Error(
        f"not all {own.count} workers have come within {_PATIENCE.seconds // 60} minutes. Each of "
        "them has to create the solver"
    )


def open_stores(own: Launch) -> tuple[Any, Any]:
    """Two connections, so that one is free while PyTorch waits on the other."""
    try:
        store = next(dist.rendezvous("env://", timeout=_PATIENCE))[0]
        prefix = f"qcaffe/{_attempt(dist.PrefixStore('qcaffe', store), own)}"
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        spare = dist.TCPStore(*address, timeout=_PATIENCE)
    except Error:
        raise
    except (ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise Error(
            f"worker {own.rank} of {own.count} cannot meet the others: {cause}. Start them with "
            "torchrun, or unset RANK and WORLD_SIZE to train alone"
        ) from None
    return dist.PrefixStore(prefix, store), dist.PrefixStore(prefix, spare)
