"""Reads CSV, TSV and xlsx as people save them. Every cell is text, with its row number."""

import csv
import io
import re
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from uwfmil.cohort.eyes import SIDES, forms, paired
from uwfmil.cohort.folders import IMAGE_SUFFIXES
from uwfmil.core.errors import InputError, listed
from uwfmil.core.text import read_text
from uwfmil.targets.labels import plain_flag

MAX_ROWS = 2_000_000
MAX_BYTES = 500_000_000
TITLE_ROWS = 30  # the header is looked for this far down
SEPARATORS = ",;\t|"
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm")

_SPACED = re.compile(r"^(.*?\.(?:jpe?g|png|tiff?|dcm|dicom)|\S+) +(.*)$", re.IGNORECASE | re.MULTILINE)

Lines = list[list[str]]


@dataclass(frozen=True)
class Table:
    path: Path
    titles: list[str]  # as they were written
    rows: list[tuple[int, list[str]]]  # as a spreadsheet numbers them

    @cached_property
    def header(self) -> list[str]:
        return [plain(title) for title in self.titles]

    def title(self, name: str) -> str:
        return self.titles[self.header.index(plain(name))]

    def has(self, name: str) -> bool:
        return _is_among(name, self.header)

    def column(self, name: str, side: str = "left") -> list[str]:
        """`side` is what {eye} in the name stands for."""
        found = next((form for form in map(plain, forms(name, side)) if form in self.header), None)
        if found is None:
            raise InputError(f"{self.path} has no column {name}; its columns are {listed(self.header)}.")
        if self.header.count(found) > 1:
            raise InputError(f"{self.path} has more than one column called {name}; rename all but one.")
        index = self.header.index(found)
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]

    def filled(self, name: str, remedy: str) -> list[str]:
        if "" in (cells := self.column(name)):
            raise InputError(f"{self.path}, row {self.rows[cells.index('')][0]}: {name} is empty; {remedy}.")
        return cells


def _is_among(name: str, header: Collection[str]) -> bool:
    return all(any(plain(form) in header for form in forms(name, side)) for side in SIDES)


def tidy(cell: str) -> str:
    return cell.replace("\u200b", "").replace("\ufeff", "").replace("\0", "").strip()


def plain(name: str) -> str:
    return " ".join(tidy(name).replace("_", " ").split()).casefold()


def read_table(path: Path, needed: Mapping[str, str], sheet: str | None = None) -> Table:
    """`needed` maps each column that must be there to the option that would name another."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"{path} is not a table that uwfmil reads; save it as .csv, .tsv or .xlsx.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB; remove unused columns.")
    read = _workbook_lines if path.suffix.lower().startswith(".xls") else _text_lines
    lines, first = read(path, needed, sheet)
    if len(lines) > MAX_ROWS:
        raise _too_long(path)
    start = _header_index(lines, needed) or 0
    header = [plain(cell) for cell in lines[start]]
    rows = [(n, [tidy(cell) for cell in cells]) for n, cells in enumerate(lines[start + 1 :], start + 1 + first)]
    # A repeated header is what joining two exports leaves behind.
    rows = [(n, cells) for n, cells in rows if any(cells) and not _is_header(cells, header)]
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, row {number}: more cells than the header has; quote cells that hold the separator."
            )
    return Table(path, [tidy(cell) for cell in lines[start]], rows)


def _too_long(path: Path) -> InputError:
    return InputError(f"{path} is over the limit of {MAX_ROWS:,} rows; split it.")


def _is_header(cells: Sequence[str], header: list[str]) -> bool:
    return plain(cells[0]) == header[0] and [plain(cell) for cell in cells] == header


def _header_index(lines: Lines, needed: Collection[str]) -> int | None:
    headers = (set(map(plain, cells)) for cells in lines[:TITLE_ROWS])
    return next((i for i, header in enumerate(headers) if all(_is_among(name, header) for name in needed)), None)


def _is_file(cell: str) -> bool:
    return tidy(cell).lower().endswith(IMAGE_SUFFIXES)


def _header_for(lines: Lines) -> list[str] | None:
    """Of a list that starts with its first image: image and label, or image and the other columns' numbers."""
    first = [tidy(cell) for cell in next((cells for cells in lines if any(cells)), [])]
    if sum(map(_is_file, first)) != 1:
        return None
    other = "label" if sum(map(bool, first)) == 2 else "column {}"
    return ["image" if _is_file(cell) else other.format(n) if cell else "" for n, cell in enumerate(first, 1)]


def _no_header(path: Path, readings: Iterable[Lines], needed: Mapping[str, str]) -> InputError:
    starts = [lines[:TITLE_ROWS] for lines in readings]
    headers = [(cells, lines[i + 1 :]) for lines in starts for i, cells in enumerate(lines) if any(map(tidy, cells))]
    if not headers:
        return InputError(f"{path} is empty; give a table with the columns {listed(needed)}.")

    def fit(header: list[str]) -> tuple[int, int]:
        return sum(_is_among(name, set(map(plain, header))) for name in needed), sum(map(bool, header))

    titles, rows = max(headers, key=lambda each: fit(each[0]))
    header = list(map(plain, titles))
    name = next(name for name in needed if not _is_among(name, header))
    lacks = f"{path} has no column {name} (it has {listed(filter(None, header))})"
    files = [column for n, column in enumerate(header) if any(_is_file(cells[n]) for cells in rows if n < len(cells))]
    pairs = paired(header)
    if images := next((pair for pair in pairs if set(forms(pair, "left")) & set(files)), None):
        label = next((pair for pair in pairs if pair != images), None)
        flags = plain_flag("image-column", images) + (f" {plain_flag('label-column', label)}" if label else "")
        return InputError(f"{lacks}; it has a row for each patient, so read both eyes with {flags}")
    if name == next(iter(needed)) and len(files) == 1:
        return InputError(f"{lacks}; name the right one, as in {plain_flag(needed[name][2:], files[0])}")
    return InputError(f"{lacks}; name the right one with {needed[name]}, or add a header row if it has none.")


def _text_lines(path: Path, needed: Mapping[str, str], _sheet: str | None) -> tuple[Lines, int]:
    """Also the number of the first line, which is 0 where the header is ours."""
    text = re.sub(r"(?m)^```\w*\s*?$", "", read_text(path))  # the fence of a table that was copied from a page
    if text.count("\n") > MAX_ROWS:
        raise _too_long(path)
    start = "\n".join(text.split("\n", TITLE_ROWS)[:TITLE_ROWS])
    if not any(separator in start for separator in SEPARATORS):
        text = _SPACED.sub(lambda row: f"{row[1]}\t" + "\t".join(row[2].split()), text) if _has_cells(start) else text
    starts = {separator: _split(path, text, separator, TITLE_ROWS) for separator in SEPARATORS}
    found = {s: lines[i] for s, lines in starts.items() if (i := _header_index(lines, needed)) is not None}
    if found:
        return _split(path, text, max(found, key=lambda separator: len(found[separator])), None), 1
    widest = max(starts, key=lambda separator: max(map(len, starts[separator]), default=0))
    if not (header := _header_for(starts[widest])):
        raise _no_header(path, starts.values(), needed)
    if _header_index([header], needed) is None:
        raise _no_header(path, [[header]], needed)
    return [header, *_split(path, text, widest, None)], 0


def _has_cells(start: str) -> bool:
    """Whether spaces part its cells, as against lying in its files' names."""
    return any(_is_file(word) for line in start.splitlines() for word in line.split()[:-1])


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


def _workbook_lines(path: Path, needed: Mapping[str, str], sheet: str | None) -> tuple[Lines, int]:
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
    return sheets[usable[0]], 1
