"""Log lines in glog's format, which the tools that parse Caffe's logs expect."""

import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime


class LogStream(io.TextIOBase):
    """Whatever sys.stderr is at the time. What it cannot take is lost, and the run goes on."""

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError, AttributeError):  # it is full or broken, closed, or None
            sys.stderr.write(text)
            sys.stderr.flush()
        return len(text)

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(sys.stderr, "encoding", "utf-8")

    def isatty(self) -> bool:
        return bool(sys.stderr and sys.stderr.isatty())


class GlogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).strftime("%m%d %H:%M:%S.%f")
        source = f"{threading.get_native_id():5} {record.filename}:{record.lineno}"
        return f"{record.levelname[0]}{time} {source}] {record.getMessage()}"


_LEVELS = {"1": logging.WARNING, "2": logging.ERROR, "3": logging.CRITICAL}

log = logging.getLogger("caffe")
log.propagate = False
log.setLevel(logging.INFO)

# Quiet is a setting of this handler, so that a run's own log file misses nothing.
terminal = logging.StreamHandler(LogStream())
terminal.setFormatter(GlogFormatter())
terminal.setLevel(_LEVELS.get(os.environ.get("GLOG_minloglevel", ""), logging.INFO))  # noqa: SIM112
log.addHandler(terminal)


@contextmanager
def only_warnings() -> Iterator[None]:
    level = terminal.level
    terminal.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        terminal.setLevel(level)


def describe_output(name: str, value: float, loss_weight: float) -> str:
    weighted = f" (* {loss_weight:g} = {loss_weight * value:g} loss)" if loss_weight else ""
    return f"{name} = {value:g}{weighted}"
