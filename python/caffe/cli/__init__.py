"""The `caffe` command."""

import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from caffe._core import Error
from caffe.cli.arguments import parse
from caffe.engine.device import check_settings
from caffe.engine.plugins import load_plugin
from caffe.support.logs import LogStream


def _exit(number: int, _frame: object) -> None:
    sys.exit(128 + number)


@contextmanager
def _unwinding_when_killed() -> Iterator[None]:
    """So that unfinished files are removed."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if is_main and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in fatal:
        signal.signal(number, _exit)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        with _unwinding_when_killed():
            options = parse(sys.argv[1:] if arguments is None else arguments)
            check_settings()
            for plugin in getattr(options, "plugin", ()):
                load_plugin(plugin)
            options.run(options)
    except (Error, OSError) as error:
        LogStream().write(f"caffe: {error}\n")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def companion() -> int:
    """Caffe's other programs are verbs too."""
    return main([Path(sys.argv[0]).name, *sys.argv[1:]])
