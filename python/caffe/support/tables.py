"""CSV files whose text stays text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable

# Formulas, and names such as 1-2 that would become dates.
_RISKY = re.compile(r"[=@'\t\r]|[-+](?![\d.]+$)|\d+[-/:]\d+([-/:]\d+)?$")


def _cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _RISKY.match(value) else value


def to_csv(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    return csv_rows((header, *rows))


def csv_rows(rows: Iterable[Iterable[object]]) -> bytes:
    writer = csv.writer(text := io.StringIO())
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode(errors="surrogateescape")


def from_cell(cell: str) -> str:
    """Undo the apostrophe that to_csv adds."""
    cell = cell.strip()
    return cell[1:] if cell[:1] == "'" and _RISKY.match(cell[1:]) else cell
