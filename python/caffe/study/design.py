"""What a study trains."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from caffe.study.data import StudyData

# The epoch that a run is scored at.
Selection = Literal["final", "validation", "test"]


@dataclass(frozen=True)
class Response:
    """The test output that a study is about. By default it is the first accuracy."""

    output: str = ""
    lowest: bool = False  # is best

    @property
    def name(self) -> str:
        return self.output or "accuracy"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def digest_of_files(files: dict[str, bytes]) -> str:
    return digest({name: hashlib.sha256(content).hexdigest() for name, content in files.items()})


@dataclass(frozen=True)
class Cell:
    """One combination of levels, or a baseline, with its net and solver as prototxt."""

    levels: dict[str, str]
    net: str
    solver: str
    model: str = ""
    baseline: bool = False

    @property
    def name(self) -> str:
        return " ".join([self.model] * self.baseline + list(self.levels.values()))


@dataclass(frozen=True)
class Run:
    """All that a worker needs, apart from the data."""

    cell: Cell
    replicate: int
    seed: int
    epochs: int
    test_every: int
    selection: Selection
    code: dict[str, str]  # Python layers and plug-ins, by file name
    files: dict[str, bytes]  # the others that its net names, such as a mean
    response: Response = Response()

    @property
    def name(self) -> str:
        """Safe as a folder name, and distinct even where level names differ only in symbols."""
        readable = re.sub(r"[^A-Za-z0-9.-]+", "_", self.cell.name).strip("_.-")[:80]
        return f"{readable}_{digest(self.cell.name)[:6]}_r{self.replicate}"


@dataclass
class Design:
    name: str
    factors: dict[str, list[str]]
    cells: list[Cell]
    data: StudyData
    replicates: int
    epochs: int
    test_every: int = 1
    selection: Selection = "final"
    seed: int = 0
    code: dict[str, str] = field(default_factory=dict)
    preset: str | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    response: Response = Response()

    def runs(self) -> Iterator[Run]:
        """Whole replicates first, so that an unfinished study is nearly balanced."""
        for replicate in range(1, self.replicates + 1):
            for cell in self.cells:
                seed = int(digest([self.seed, cell.name, replicate])[:8], 16)
                yield Run(
                    cell,
                    replicate,
                    seed,
                    self.epochs,
                    self.test_every,
                    self.selection,
                    self.code,
                    self.files,
                    self.response,
                )

    def identity(self) -> dict[str, Any]:
        """Everything that results depend on. More replicates are still the same study."""
        settings = ("name", "preset", "factors", "epochs", "test_every", "selection", "seed")
        return {name: getattr(self, name) for name in settings} | {
            "data": self.data.name,
            "data_checksum": self.data.checksum,
            "nets": digest([cell.net for cell in self.cells]),
            "solvers": digest([cell.solver for cell in self.cells]),
            "code": digest(self.code),
            "files": digest_of_files(self.files),
            "response": self.response.output,
            "lowest": self.response.lowest,
        }
