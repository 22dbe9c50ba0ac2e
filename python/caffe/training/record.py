"""A run's log, metrics and TensorBoard events, beside its snapshots."""

import logging
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf import text_format

from caffe._core import Error
from caffe.proto import Message
from caffe.support.files import read_bytes, write_new
from caffe.support.installation import VERSION
from caffe.support.logs import GlogFormatter, log
from caffe.support.tables import csv_rows
from caffe.training.monitor import Metrics

if TYPE_CHECKING:
    from caffe.training.solver import Solver

COLUMNS = ("iteration", "net", "name", "value")


def _append(path: Path, content: bytes) -> None:
    """A record that cannot be written must not cost the run."""
    with suppress(OSError), path.open("ab") as file:
        file.write(content)


class _LogFile(logging.Handler):
    """Takes the lines of one thread, since others may be training too."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.thread = path, 0
        self.setFormatter(GlogFormatter())

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self.thread:
            self.write(record)

    def write(self, record: logging.LogRecord) -> None:
        _append(self.path, f"{self.format(record)}\n".encode(errors="surrogateescape"))


def _without_nets(param: Message) -> Message:
    fields = param.ListFields()
    return type(param)(**{f.name: value for f, value in fields if not f.name.endswith("net_param")})


def events_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise Error(
            'tensorboard needs a library: run pip install ".[tensorboard]" in the qcaffe folder'
        ) from None
    return SummaryWriter


class Record(Metrics):
    """A run that starts past iteration 0 goes on with the files that it finds."""

    def __init__(self, solver: "Solver") -> None:
        super().__init__()
        prefix, iteration = solver.snapshots.prefix, solver.iter
        self.log_file, self.table = Path(f"{prefix}_run.log"), Path(f"{prefix}_metrics.csv")
        events = Path(f"{prefix}_tensorboard")
        if iteration == 0:
            solver.snapshots.keep_other_runs(self.log_file, self.table, events)
        self._lines = _LogFile(self.log_file)
        settings = text_format.MessageToString(_without_nets(solver.param), as_one_line=True)
        self._note(
            logging.INFO,
            f"qcaffe {VERSION} on {solver.workers.describe(solver.net.runner.core.backend.name)}, "
            f"from iteration {iteration}, with seed {solver.seed} and {settings}",
        )
        self._tested: set[str] = set()  # at the iteration where this run took over
        self._start, self._events = iteration, None
        with suppress(Error):
            self._cut_table()
        if solver.param.tensorboard:
            self._events = events_writer()(
                str(events), purge_step=iteration + 1 if iteration else None
            )
            weakref.finalize(self, self._events.close)

    def _cut_table(self) -> None:
        """What came after the snapshot is about to be repeated."""
        rows = read_bytes(self.table).splitlines(keepends=True) if self.table.exists() else []
        kept = [csv_rows([COLUMNS])]
        for row in rows[1:]:
            iteration, net, *_ = [*row.split(b","), b""]
            if row.endswith(b"\n") and iteration.isdigit() and int(iteration) <= self._start:
                kept.append(row)
                self._tested.update(
                    [net.decode(errors="replace")] * (int(iteration) == self._start)
                )
        write_new(self.table, b"".join(kept), overwrite=True)

    def add(self, net: str, iteration: int, values: dict[str, float]) -> None:
        if iteration == self._start and net in self._tested:
            return
        rows = ((iteration, net, name, float(f"{value:.8g}")) for name, value in values.items())
        _append(self.table, csv_rows(rows))
        for name, value in values.items() if self._events else ():
            self._events.add_scalar(f"{name}/{net}", value, iteration)  # type: ignore[union-attr]

    def _note(self, level: int, message: str) -> None:
        """For the log file alone."""
        self._lines.write(log.makeRecord(log.name, level, __file__, 1, message, (), None))

    @contextmanager
    def logging(self) -> Iterator[None]:
        self._lines.thread = threading.get_ident()
        log.addHandler(self._lines)
        try:
            yield
        except Exception as error:
            self._note(logging.ERROR, str(error))
            raise
        finally:
            log.removeHandler(self._lines)

    def close(self) -> None:
        if self._events:
            self._events.close()
