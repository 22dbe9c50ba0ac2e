"""A study's folder, format 1.

study.json  the design's identity
data.json   where the data came from, and how it was split
files/      the Python layers, plug-ins and other files that the nets need
runs/NAME/  result.json, curve.csv, train_test.prototxt, solver.prototxt and best.caffemodel
runs.csv    a row for each run, rebuilt from the result.json files
failed.csv  the runs that could not be finished at the last attempt, if any, and why
"""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from caffe._core import Error
from caffe.data.splits import DESCRIPTION
from caffe.study.again import prototxts, stored_name
from caffe.study.design import Design, Run
from caffe.support.files import as_file_name, read_bytes, read_utf8, write_all, write_new
from caffe.support.tables import to_csv

if TYPE_CHECKING:
    from caffe.study.training import Result

FORMAT = 1

# What a folder's identity may lack, if an earlier release wrote it.
_USUAL = {"response": "", "lowest": False}

Row = dict[str, Any]


def columns(response: str = "accuracy") -> tuple[str, ...]:
    """Those of runs.csv, after the factors."""
    return (
        "model", "baseline", "weights", "replicate", f"test_{response}", f"train_{response}",
        f"validation_{response}", "epoch", f"final_test_{response}", "diverged", "seed", "device",
        "threads", "seconds", "run",
    )  # fmt: skip


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_utf8(path))
    except json.JSONDecodeError as error:
        raise Error(f"{path} is damaged: {error}") from None


def read_identity(folder: Path) -> dict[str, Any]:
    identity: dict[str, Any] = read_json(folder / "study.json")
    if identity.pop("format", None) != FORMAT:
        raise Error(f"{folder} was written by a newer qcaffe")
    return _USUAL | identity


def read_rows(folder: Path) -> list[Row]:
    rows = [read_json(path) for path in folder.glob("runs/*/result.json")]
    return sorted(rows, key=lambda row: row["run"])


class StudyFolder:
    def __init__(self, path: Path, design: Design) -> None:
        self.path, self._design = path, design
        self.rows = {row["run"]: row for row in read_rows(path)}
        # A design that never finished a run has left nothing to protect.
        if self.rows:
            identity = design.identity()
            stored = {"files": identity["files"]} | read_identity(path)  # format 1 may lack that
            if differing := [key for key in identity if stored.get(key) != identity[key]]:
                raise Error(
                    f"{path} holds a study with other {', '.join(differing)}. Choose another folder"
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not (self.path / "study.json").exists() and any(
            (self.path / n).exists() for n in ("runs", "runs.csv", "files", DESCRIPTION)
        ):
            raise Error(
                f"{self.path} has runs or files that are not from a study. Choose another folder"
            )
        if (self.path / "study.json").exists() and b'"format"' not in read_bytes(
            self.path / "study.json"
        ):
            raise Error(f"{self.path / 'study.json'} is not from a study. Choose another folder")
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Error(f"another process is running the study in {self.path}") from None
            self.rows = StudyFolder(self.path, self._design).rows
            identity = json.dumps({"format": FORMAT} | self._design.identity(), indent=2)
            write_new(self.path / "study.json", identity.encode(), overwrite=True)
            self._write_inputs()
            self._write_table()
            try:
                yield
            finally:
                shutil.rmtree(self.path / ".partial", ignore_errors=True)
                self._write_table()

    def _write_inputs(self) -> None:
        design = self._design
        contents = {stored_name(name): content for name, content in design.files.items()}
        contents |= {f"files/{n}": os.fsencode(as_file_name(x)) for n, x in design.code.items()}
        write_all({self.path / name: content for name, content in contents.items()}, overwrite=True)
        write_new(self.path / DESCRIPTION, design.data.description(), overwrite=True)

    def missing(self) -> list[Run]:
        return [run for run in self._design.runs() if run.name not in self.rows]

    def add(self, run: Run, result: "Result") -> None:
        cell, partial = run.cell, self.path / ".partial"
        about = {
            "model": cell.model,
            "baseline": cell.baseline,
            "replicate": run.replicate,
            "seed": run.seed,
        }
        row = cell.levels | about | result.row | {"run": run.name}
        shutil.rmtree(partial, ignore_errors=True)
        for name, content in {
            **prototxts(run, self._design.data),
            "best.caffemodel": result.weights,
            "curve.csv": to_csv(list(result.curve[0]), (point.values() for point in result.curve)),
            "result.json": json.dumps(row, indent=2).encode(),
        }.items():
            write_new(partial / name, content)
        (self.path / "runs").mkdir(exist_ok=True)
        partial.rename(self.path / "runs" / run.name)
        self.rows[run.name] = row
        # A study of many short runs must not spend its time rewriting the table.
        if time.monotonic() - self._table_time > len(self.rows) / 1000:
            self._write_table()

    def note_failures(self, causes: dict[str, str]) -> Path:
        file = self.path / "failed.csv"
        if causes:
            write_new(file, to_csv(["run", "cause"], sorted(causes.items())), overwrite=True)
        elif file.exists() and to_csv(["run", "cause"], []) in read_bytes(file, 100):
            file.unlink()
        return file

    def _write_table(self) -> None:
        others = sorted({name for row in self.rows.values() for name in row if name[:5] == "test_"})
        usual = columns(self._design.response.name)
        header = list(dict.fromkeys([*self._design.factors, *usual, *others]))
        self._table_time = time.monotonic()
        rows = sorted(
            self.rows.values(), key=lambda row: (row["run"].rpartition("_")[0], row["replicate"])
        )
        write_new(
            self.path / "runs.csv",
            to_csv(header, (map(row.get, header) for row in rows)),
            overwrite=True,
        )
