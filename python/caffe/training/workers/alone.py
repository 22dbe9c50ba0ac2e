"""What a solver asks of its workers, and the answers when it is the only one."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from caffe._core import Blob
from caffe.support.logs import LogStream

T = TypeVar("T")


class Workers:
    """All workers make the same calls in the same order. A `topic` lets them check that they do."""

    rank, count = 0, 1
    is_leader = True  # which logs, and reads and writes weights
    is_first_on_machine = True
    is_broken = False  # a worker has gone, perhaps in the middle of an iteration

    def describe(self, device: str) -> str:
        return device if self.count == 1 else f"{device}, in each of {self.count} workers"

    def together(self) -> AbstractContextManager[None]:
        """An error within the block is raised by every worker."""
        return nullcontext()

    def any(self, topic: str, flag: bool) -> bool:
        return flag

    def mean(self, topic: str, value: float) -> float:
        return value

    def gather(self, topic: str, value: T) -> list[T]:
        return [value]

    def broadcast(self, topic: str, value: T, source: int = 0) -> T:
        return value

    def broadcast_blobs(self, topic: str, blobs: Iterable[Blob], source: int = 0) -> None:
        """Gives every worker's blobs the data of one worker's."""

    def report(self, error: BaseException) -> None:
        """Prints the error that ends a command."""
        LogStream().write(f"caffe: {error}\n")
