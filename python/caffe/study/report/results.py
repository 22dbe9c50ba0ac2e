"""Reads the results to analyse, from a study folder or from a CSV file as people save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from caffe._core import Error
from caffe.study import folder
from caffe.support.errors import suggestion
from caffe.support.files import read_utf8
from caffe.support.tables import from_cell

MOST_CELLS = 1000
_USUAL_RESPONSE = "test_accuracy"
_NOT_FACTORS = ("baseline", "rep", "repeat", "replicate", "run", "seed", "trial")
_COSTS = {"error", "loss", "mae", "mse", "perplexity", "rmse", "seconds"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


@dataclass
class Results:
    title: str
    runs: pd.DataFrame  # of the factorial cells, with each factor as ordered categories
    baselines: pd.DataFrame
    response: str
    factors: list[str]
    study: dict[str, Any] = field(default_factory=dict)  # the design's identity, if there is one
    folder: Path | None = None
    notes: list[str] = field(default_factory=list)
    lowest: bool = False  # is best

    @property
    def measure(self) -> str:
        """The test output that the study followed."""
        return str(self.study.get("response") or "accuracy")


def _key(name: str) -> str:
    """The same for spellings that a reader takes for one name."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).casefold().rstrip("."))


def _column(name: str, columns: Sequence[str]) -> str:
    matches = [column for column in columns if _key(column) == _key(name)]
    if len(matches) != 1:
        hint = suggestion(name, columns) or f". The columns are {', '.join(columns)}"
        raise Error(
            f'more than one column is called "{name}"'
            if matches
            else f'there is no column "{name}"{hint}'
        )
    return matches[0]


def _read_csv(path: Path, response: str) -> pd.DataFrame:
    """The table under the first row that names the response, indexed by line."""
    text, widest = read_utf8(path), list[str]()
    for delimiter in ";\t,":
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        try:
            numbered = [(reader.line_num, list(map(from_cell, row))) for row in reader]
        except csv.Error as error:
            raise Error(f"{path}:{reader.line_num}: {error}") from None
        rows = {line: row for line, row in numbered if any(row)}
        widest = max([widest, *list(rows.values())[:10]], key=lambda row: sum(map(bool, row)))
        headers = [
            n
            for n, row in rows.items()
            if sum(map(bool, row)) > 1 and _key(response) in map(_key, row)
        ]
        if not headers:
            continue
        header = rows[headers[0]]
        body = {
            line: row for line, row in rows.items() if line > headers[0] and line not in headers
        }
        for line, row in body.items():
            if any(row[len(header) :]):
                raise Error(
                    f"{path}:{line} has more cells than the header. Is a decimal comma unquoted?"
                )
        cells = [(row + [""] * len(header))[: len(header)] for row in body.values()]
        table = pd.DataFrame(cells, pd.Index(list(body)), pd.Index(header))
        return table.loc[:, table.columns != ""]
    if not widest:
        raise Error(f"{path} is empty")
    hint = (
        suggestion(response, widest)
        or f". Choose one of {', '.join(filter(None, widest))} with --response"
    )
    raise Error(f'{path} has no column "{response}"{hint}')


def _numbers(cells: "pd.Series[str]", path: Path) -> "pd.Series[float]":
    texts = cells.str.removesuffix("%").str.strip().str.replace("\N{MINUS SIGN}", "-")
    for line, text in texts.items():
        if not _NUMBER.fullmatch(text):
            raise Error(f'{path}:{line}: {cells.name} is "{text}", which is not a number')
    with_comma = texts[texts.str.contains(",")]
    if len(with_comma) and (
        texts.str.contains(".", regex=False).any()
        or with_comma.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all()
    ):
        line, text = next(with_comma.items())
        raise Error(f'{path}:{line}: the comma in "{text}" could mark decimals or thousands')
    values = texts.str.replace(",", ".").astype(float)
    return values.where(~cells.str.endswith("%"), values / 100)


def _from_csv(path: Path, response: str, factors: Sequence[str]) -> Results:
    table, notes = _read_csv(path, response), []
    response = _column(response, list(table.columns))
    if blank := [
        str(line)
        for line in table.index[table[response].str.upper().isin(["", "NA", "N/A", "NAN"])]
    ]:
        notes.append(
            f"{len(blank)} rows without {response} are left out (lines {', '.join(blank[:10])})."
        )
        table = table.drop(index=list(map(int, blank)))
    table[response] = _numbers(table[response], path)
    chosen = [_column(name, list(table.columns)) for name in factors]
    if not chosen:
        names = list(table.columns)
        is_ours = {"model", "baseline", "diverged", "run"} <= set(names)
        skipped = {_key(response), *(names[names.index("model") :] if is_ours else _NOT_FACTORS)}
        chosen = [
            name
            for name in table.columns
            if _key(name) not in skipped
            and 1 < table[name].map(_key).nunique() <= min(12, len(table) / 2)
        ]
        notes.append(
            f"The factors were taken to be {', '.join(chosen)}. Choose others with --factors."
        )
    for name in chosen:
        # A level is spelled as it first appears.
        table[name] = table[name].groupby(table[name].map(_key)).transform("first")
    table = table.rename(
        columns=lambda c: _key(c) if _key(c) in ("baseline", "model") and c not in chosen else c
    )
    if "baseline" in table and "baseline" not in chosen:
        table["baseline"] = table["baseline"].str.casefold() == "true"
    return _split(Results(path.stem, table, table[:0], response, chosen, notes=notes), str(path))


def _from_folder(path: Path, response: str | None, factors: Sequence[str]) -> Results:
    study, rows = folder.read_identity(path), folder.read_rows(path)
    if not rows:
        raise Error(f"{path} has no finished runs yet")
    table = pd.DataFrame(rows)
    response = _column(response or f"test_{study['response'] or 'accuracy'}", list(table.columns))
    if not pd.api.types.is_numeric_dtype(table[response]) or table[response].isna().any():
        raise Error(f"{response} is not a number in every run")
    chosen = [_column(name, list(table.columns)) for name in factors] or list(study["factors"])
    table[chosen] = table[chosen].fillna("").astype(str)
    return _split(
        Results(study["name"], table, table[:0], response, chosen, study, path), str(path)
    )


def _split(results: Results, place: str) -> Results:
    """Set the baselines apart, and give the factors their levels."""
    table = results.runs
    if "baseline" in table and "baseline" not in results.factors:
        results.baselines, table = table[table["baseline"]], table[~table["baseline"]].copy()
    if (
        not results.factors
        or table.empty
        or len({results.response, *results.factors}) <= len(results.factors)
    ):
        raise Error(f"{place}: there must be rows, and distinct --factors other than the response")
    cells = 1
    for name in results.factors:
        if (table[name] == "").any():
            raise Error(f"{place}:{table.index[table[name] == ''][0]}: {name} is empty")
        present = set(table[name])
        order = [
            x for x in results.study.get("factors", {}).get(name, sorted(present)) if x in present
        ]
        table[name], cells = pd.Categorical(table[name], order), cells * len(order)
    if cells > MOST_CELLS:
        raise Error(
            f"{place}: the factors cross to {cells:,} cells, over the limit of {MOST_CELLS:,}"
        )
    results.runs = table
    return results


def read_results(
    path: Path, response: str | None, factors: Sequence[str], goal: str | None = None
) -> Results:
    if goal not in (None, "highest", "lowest"):
        raise Error(f'the goal is "highest" or "lowest", not "{goal}"')
    if path.is_dir():
        results = _from_folder(path, response, factors)
    else:
        results = _from_csv(path, response or _USUAL_RESPONSE, factors)
    if goal:
        results.lowest = goal == "lowest"
    elif results.study and results.response.endswith(f"_{results.measure}"):
        results.lowest = results.study["lowest"]
    elif _COSTS.intersection(re.split(r"[\W_]+", _key(results.response))):
        results.lowest = True
        results.notes.append(f"Lower {results.response} was taken to be better. See --goal.")
    return results
