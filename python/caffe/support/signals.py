"""Puts off the signals that would end the process, until its work has been put in order."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Batch systems announce the end of a job with the last three.
FATAL = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)


@contextmanager
def putting_off_death(on_signal: Callable[[], None]) -> Iterator[None]:
    """Calls `on_signal` at once, and lets the signal act when the block has ended."""
    received = []

    def note(number: int, _frame: object) -> None:
        received.append(number)
        on_signal()

    is_main = threading.current_thread() is threading.main_thread()
    unhandled = [n for n in FATAL if is_main and signal.getsignal(n) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, note)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
