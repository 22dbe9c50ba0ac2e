"""Has torchrun start a worker for each of the GPUs that --gpu names."""

import logging
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from caffe._core import Error
from caffe.support.signals import FATAL


def _children() -> Iterator[int]:
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                yield int(status.parent.name)


def _pass_on(number: int, _frame: object) -> None:
    children = list(_children())
    for child in children:
        with suppress(ProcessLookupError):
            os.kill(child, number)
    if not children:
        raise SystemExit(128 + number)


def run_workers(count: int, arguments: Sequence[str]) -> None:
    """Signals go to the workers and do there what they do to one. torchrun would end the job."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # which torchrun would set, with a warning
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    flags = [f"--nproc-per-node={count}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options = run.parse_args([*flags, "--local-addr=127.0.0.1", "-m", "caffe", *arguments])
    options.signals_to_handle = "SIGQUIT"
    previous = {number: signal.signal(number, _pass_on) for number in (signal.SIGINT, *FATAL)}
    try:
        run.run(options)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            raise Error(f"worker {rank} was ended by {failure.signal_name()}") from None
        raise SystemExit(failure.exitcode) from None  # it has said why
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
