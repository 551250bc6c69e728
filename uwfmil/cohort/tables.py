"""Reads CSV, TSV and xlsx as people save them. Every cell is text, with its row number."""

import csv
import io
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from uwfmil.core.errors import InputError, listed

MAX_ROWS = 2_000_000
MAX_BYTES = 500_000_000
TITLE_ROWS = 30  # the header is looked for this far down
SEPARATORS = ",;\t|"
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")

Lines = list[list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    rows: list[tuple[int, list[str]]]  # as a spreadsheet numbers them

    def has(self, name: str) -> bool:
        return plain(name) in self.header

    def column(self, name: str) -> list[str]:
        if self.header.count(plain(name)) > 1:
            raise InputError(f"{self.path} has more than one column called {name}; rename all but one.")
        if not self.has(name):
            raise InputError(f"{self.path} has no column {name}; its columns are {listed(self.header)}.")
        index = self.header.index(plain(name))
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]


def tidy(cell: str) -> str:
    return cell.replace("\u200b", "").replace("\ufeff", "").strip()


def plain(name: str) -> str:
    return " ".join(tidy(name).replace("_", " ").split()).casefold()


def read_table(path: Path, needed: Mapping[str, str], sheet: str | None = None) -> Table:
    """`needed` maps each column that must be there to the option that would name another."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"{path} is not a table that uwfmil reads; save it as .csv, .tsv or .xlsx.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB; remove unused columns.")
    read = _workbook_lines if path.suffix.lower().startswith(".xls") else _text_lines
    lines = read(path, needed, sheet)
    if len(lines) > MAX_ROWS:
        raise _too_long(path)
    start = _header_index(lines, needed) or 0
    header = [plain(cell) for cell in lines[start]]
    rows = [(number, [tidy(cell) for cell in cells]) for number, cells in enumerate(lines[start + 1 :], start + 2)]
    # A repeated header is what joining two exports leaves behind.
    rows = [(n, cells) for n, cells in rows if any(cells) and not _is_header(cells, header)]
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, row {number}: more cells than the header has; quote cells that hold the separator."
            )
    return Table(path, header, rows)


def _too_long(path: Path) -> InputError:
    return InputError(f"{path} is over the limit of {MAX_ROWS:,} rows; split it.")


def _is_header(cells: Sequence[str], header: list[str]) -> bool:
    return plain(cells[0]) == header[0] and [plain(cell) for cell in cells] == header


def _header_index(lines: Lines, needed: Iterable[str]) -> int | None:
    wanted = {plain(name) for name in needed}
    return next((i for i, cells in enumerate(lines[:TITLE_ROWS]) if wanted <= set(map(plain, cells))), None)


def _no_header(path: Path, readings: Iterable[Lines], needed: Mapping[str, str]) -> InputError:
    lines = [[plain(cell) for cell in cells if tidy(cell)] for lines in readings for cells in lines[:TITLE_ROWS]]
    if not any(lines):
        return InputError(f"{path} is empty; give a table with the columns {listed(needed)}.")
    best = max(lines, key=lambda cells: (sum(plain(name) in cells for name in needed), len(cells)))
    name = next(name for name in needed if plain(name) not in best)
    return InputError(f"{path} has no column {name} (it has {listed(best)}); name the right one with {needed[name]}.")


def _text_lines(path: Path, needed: Mapping[str, str], _sheet: str | None) -> Lines:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text; save it as "CSV UTF-8" or as .xlsx.') from None
    if text.count("\n") > MAX_ROWS:
        raise _too_long(path)
    starts = {separator: _split(path, text, separator, TITLE_ROWS) for separator in SEPARATORS}
    found = {s: lines[i] for s, lines in starts.items() if (i := _header_index(lines, needed)) is not None}
    if not found:
        raise _no_header(path, starts.values(), needed)
    return _split(path, text, max(found, key=lambda separator: len(found[separator])), None)


def _split(path: Path, text: str, separator: str, most: int | None) -> Lines:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        lines = list(islice(reader, most))
    except csv.Error:
        raise InputError(f"{path}, line {reader.line_num}: a quote is never closed; close it.") from None
    if most is None:
        _refuse_swallowed_rows(path, lines, separator)
    return lines


def _refuse_swallowed_rows(path: Path, lines: Lines, separator: str) -> None:
    """A stray quote makes one cell of the rows after it, and they would vanish unseen."""
    for number, cells in enumerate(lines, 1):
        for cell in cells:
            if "\n" in cell and (
                len(cells) == 1 or any(line.count(separator) >= max(1, len(cells) - 1) for line in cell.split("\n")[1:])
            ):
                raise InputError(
                    f"{path}, row {number}: a quote is never closed, and takes in the next rows; remove it."
                )


def _workbook_lines(path: Path, needed: Mapping[str, str], sheet: str | None) -> Lines:
    import pandas as pd

    try:
        frames = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    except (zipfile.BadZipFile, KeyError, ValueError):
        raise InputError(f"{path} is not a readable workbook; save it again as .xlsx, with no password.") from None
    sheets = {name: frame.fillna("").to_numpy().tolist() for name, frame in frames.items()}
    if sheet is not None:
        if sheet not in sheets:
            raise InputError(f"{path} has no sheet {sheet}; its sheets are {listed(sheets)}.")
        sheets = {sheet: sheets[sheet]}
    usable = [name for name, lines in sheets.items() if _header_index(lines, needed) is not None]
    if not usable:
        raise _no_header(path, sheets.values(), needed)
    if len(usable) > 1:
        raise InputError(f"{path} has more than one sheet of images ({listed(usable)}); choose one with --sheet.")
    return sheets[usable[0]]
