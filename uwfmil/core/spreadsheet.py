"""CSV files in which users' text stays text when a spreadsheet opens them."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from uwfmil.core.files import atomic_write

# Leading apostrophes count too, so that `unguarded` can undo `guarded` exactly.
_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?!\d+(?:\.\d+)?\Z))")


def guarded(text: str) -> str:
    """With an apostrophe in front, if a spreadsheet would take it for a formula."""
    return "'" + text if _FORMULA.match(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _cell(value: object) -> object:
    if isinstance(value, str):
        return guarded(value)
    # An undefined number is an empty cell. Others keep every digit, so they reproduce the metrics.
    is_nan = value != value
    return "" if is_nan else value


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    with atomic_write(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(guarded(column) for column in columns)
        for row in rows:
            writer.writerow([_cell(row.get(column)) for column in columns])


def read_csv(path: Path) -> list[dict[str, str]]:
    """Reads back a file that `write_csv` wrote."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [_unguarded_row(row) for row in csv.DictReader(file)]


def _unguarded_row(row: Mapping[str, str]) -> dict[str, str]:
    return {unguarded(name): unguarded(text) for name, text in row.items()}
