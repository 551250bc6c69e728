"""Reads CSV, TSV and xlsx as people save them. Every cell is text, and every row keeps its number."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from uwfmil.cohort.eyes import SIDES, names_for_side, paired_columns
from uwfmil.cohort.folders import IMAGE_SUFFIXES, has_image_suffix
from uwfmil.cohort.workbooks import read_workbook
from uwfmil.core.errors import InputError, listed
from uwfmil.core.messages import counted
from uwfmil.core.text import read_text
from uwfmil.targets.labels import plain_flag

MAX_ROWS = 2_000_000
MAX_BYTES = 500_000_000
TITLE_ROWS = 30  # the header is looked for this far down
SEPARATORS = ",;\t|"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)

# A line whose cells are parted by spaces: a file's name, which can hold spaces itself, and then the rest.
_ANY_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_SPACED_LINE = re.compile(rf"^(.*?(?:{_ANY_SUFFIX})|\S+) +(.*)$", re.IGNORECASE | re.MULTILINE)

Lines = list[list[str]]  # a file's cells, before its header is known
Needed = Mapping[str, str]  # each column that must be there, with the flag that would name another. Images come first


@dataclass(frozen=True)
class Table:
    """A header and the rows under it. Columns are asked for by name, in any case and with _ for a space."""

    path: Path
    titles: list[str]  # the header as it was written
    rows: list[tuple[int, list[str]]]  # each row's number in a spreadsheet, and its cells
    notes: list[str] = field(default_factory=list)

    @cached_property
    def header(self) -> list[str]:
        return [column_key(title) for title in self.titles]

    def title(self, name: str) -> str:
        return self.titles[self.header.index(column_key(name))]

    def has(self, name: str) -> bool:
        return _is_in_header(name, self.header)

    def columns_except(self, taken: Collection[str]) -> list[str]:
        """The other columns that have a name of their own."""
        return [name for name in self.header if name and name not in taken and self.header.count(name) == 1]

    def column(self, name: str, side: str = "left") -> list[str]:
        """A column's cells. `side` is what {eye} in its name stands for."""
        keys = [key for key in map(column_key, names_for_side(name, side)) if key in self.header]
        if not keys:
            raise InputError(f"{self.path} has no column {name}; its columns are {listed(self.header)}.")
        if self.header.count(keys[0]) > 1:
            raise InputError(f"{self.path} has more than one column called {name}; rename all but one.")
        index = self.header.index(keys[0])
        return [cells[index] if index < len(cells) else "" for _, cells in self.rows]

    def where(self, index: int) -> str:
        """The place of a column's cell, for a message."""
        return f"{self.path}, row {self.rows[index][0]}"


def column_key(title: str) -> str:
    """What columns' names are compared by."""
    return " ".join(_trimmed(title).replace("_", " ").split()).casefold()


def _trimmed(cell: str) -> str:
    """Without the spaces around it, or the invisible characters that come with pasted text."""
    return cell.replace("\u200b", "").replace("\ufeff", "").strip()


def _is_in_header(name: str, header: Collection[str]) -> bool:
    """A name with {eye} in it must be there for both eyes."""
    return all(_is_there_for_side(name, side, header) for side in SIDES)


def _is_there_for_side(name: str, side: str, header: Collection[str]) -> bool:
    return any(column_key(each) in header for each in names_for_side(name, side))


def read_table(path: Path, needed: Needed, sheet: str | None = None) -> Table:
    """The header is the first row that has the `needed` columns. In a workbook they choose the sheet too."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"{path} is not a table that uwfmil reads; save it as .csv, .tsv or .xlsx.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB; remove unused columns.")
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_sheet(path, needed, sheet)
    return _read_delimited(path, needed)


def _table(path: Path, lines: Lines, needed: Needed, first_number: int = 1) -> Table:
    """`first_number` is the row number of the first line."""
    _require_few_enough_rows(path, len(lines))
    start = _header_index(lines, needed)
    assert start is not None
    # Where a header is two merged rows deep, the lower one has the columns' own names.
    while needed and start + 1 < len(lines) and _has_columns(lines[start + 1], needed):
        start += 1
    titles = [_trimmed(cell) for cell in lines[start]]
    header = [column_key(title) for title in titles]
    rows = []
    for number, line in enumerate(lines[start + 1 :], first_number + start + 1):
        cells = [_trimmed(cell) for cell in line]
        if not any(cells) or _repeats_header(cells, header):
            continue
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, row {number}: more cells than the header has; quote cells that hold the separator."
            )
        rows.append((number, cells))
    return Table(path, titles, rows)


def _require_few_enough_rows(path: Path, count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows; split it.")


def _repeats_header(cells: Sequence[str], header: list[str]) -> bool:
    """As joining two exports leaves behind. The first cell is tried alone, for speed."""
    return column_key(cells[0]) == header[0] and [column_key(cell) for cell in cells] == header


def _has_columns(cells: Sequence[str], needed: Needed) -> bool:
    header = set(map(column_key, cells))
    return all(_is_in_header(name, header) for name in needed)


def _header_index(lines: Lines, needed: Needed) -> int | None:
    for index, cells in enumerate(lines[:TITLE_ROWS]):
        if _has_columns(cells, needed):
            return index
    return None


def _is_file_name(cell: str) -> bool:
    return has_image_suffix(_trimmed(cell))


def _read_sheet(path: Path, needed: Needed, name: str | None) -> Table:
    sheets = read_workbook(path)
    if name is not None:
        if name not in sheets:
            raise InputError(f"{path} has no sheet {name}; its sheets are {listed(sheets)}.")
        sheets = {name: sheets[name]}
    usable = [title for title, sheet in sheets.items() if _header_index(sheet.lines, needed) is not None]
    usable = [title for title in usable if sheets[title].is_visible] or usable
    if not usable:
        raise _missing_column(path, [sheet.lines for sheet in sheets.values()], needed)
    if len(usable) > 1:
        raise InputError(f"{path} has more than one sheet of images ({listed(usable)}); choose one with --sheet.")

    sheet = sheets[usable[0]]
    table = _table(path, sheet.lines, needed)
    hidden = [number for number, _ in table.rows if number in sheet.hidden_rows]
    if not hidden:
        return table
    note = (
        f"The sheet has {counted(len(hidden), 'row')} hidden or filtered from view, from row {hidden[0]}. "
        "All rows are read; to leave those out, delete them."
    )
    return replace(table, notes=[note])


def _read_delimited(path: Path, needed: Needed) -> Table:
    text = read_text(path)
    _require_few_enough_rows(path, text.count("\n"))
    text = _with_tabs_for_spaces(text)
    # The separator is the one that gives a header with the needed columns, and of those the widest.
    starts = {separator: _split(path, text, separator, TITLE_ROWS) for separator in SEPARATORS}
    header_widths = {}
    for separator, start in starts.items():
        index = _header_index(start, needed)
        if index is not None:
            header_widths[separator] = len(start[index])
    if header_widths:
        separator = max(header_widths, key=lambda each: header_widths[each])
        return _table(path, _split_all(path, text, separator), needed)

    separator = max(starts, key=lambda each: max(map(len, starts[each]), default=0))
    header = _header_for_a_bare_list(starts[separator])
    if header is None:
        raise _missing_column(path, starts.values(), needed)
    if not _has_columns(header, needed):
        raise _missing_column(path, [[header]], needed)
    return _table(path, [header, *_split_all(path, text, separator)], needed, first_number=0)


def _with_tabs_for_spaces(text: str) -> str:
    """For a list such as `a.jpg 3`, which has no separator but spaces after its files' names."""
    start = text.split("\n", TITLE_ROWS)[:TITLE_ROWS]
    if any(separator in line for separator in SEPARATORS for line in start):
        return text
    if not any(_is_file_name(word) for line in start for word in line.split()[:-1]):
        return text
    return _SPACED_LINE.sub(lambda line: "\t".join([line[1], *line[2].split()]), text)


def _header_for_a_bare_list(lines: Lines) -> list[str] | None:
    """For a list that starts with its first image: `image` and `label`, or `image` and the other columns' numbers."""
    first = next((cells for cells in lines if any(cells)), [])
    if sum(map(_is_file_name, first)) != 1:
        return None
    has_two_cells = sum(bool(_trimmed(cell)) for cell in first) == 2
    header = []
    for number, cell in enumerate(first, 1):
        if _is_file_name(cell):
            header.append("image")
        elif not _trimmed(cell):
            header.append("")
        else:
            header.append("label" if has_two_cells else f"column {number}")
    return header


def _split(path: Path, text: str, separator: str, max_rows: int | None) -> Lines:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        return list(islice(reader, max_rows))
    except csv.Error:
        raise InputError(f"{path}, line {reader.line_num}: a quote is never closed; close it.") from None


def _split_all(path: Path, text: str, separator: str) -> Lines:
    """A stray quote makes one cell of the rows after it, and they would vanish unseen. So that is refused."""
    lines = _split(path, text, separator, None)
    for number, cells in enumerate(lines, 1):
        for cell in cells:
            if "\n" in cell and _holds_rows(cell, separator, len(cells)):
                raise InputError(
                    f"{path}, row {number}: a quote is never closed, and takes in the next rows; remove it."
                )
    return lines


def _holds_rows(cell: str, separator: str, row_width: int) -> bool:
    """Whether the later lines of a cell look like rows, and not like a note of several lines."""
    return row_width == 1 or any(line.count(separator) >= row_width - 1 for line in cell.split("\n")[1:])


def _missing_column(path: Path, readings: Iterable[Lines], needed: Needed) -> InputError:
    """Names the column that the likeliest header lacks. `readings` are a file's sheets, or its ways to be split."""
    candidates = []
    for lines in readings:
        for index, cells in enumerate(lines[:TITLE_ROWS]):
            header = [column_key(cell) for cell in cells]
            if any(header):
                candidates.append((header, lines[index + 1 : TITLE_ROWS]))
    if not candidates:
        return InputError(f"{path} is empty; give a table with the columns {listed(needed)}.")

    def likeness(header: list[str]) -> tuple[int, bool, int]:
        found = sum(_is_in_header(name, header) for name in needed)
        return found, not any(map(_is_file_name, header)), len(set(header) - {""})

    header, rows = max(candidates, key=lambda candidate: likeness(candidate[0]))
    name = next(name for name in needed if not _is_in_header(name, header))
    fault = f"{path} has no column {name} (it has {listed(filter(None, header))})"
    return InputError(f"{fault}; {_way_to_name(name, header, rows, needed)}")


def _way_to_name(name: str, header: list[str], rows: Lines, needed: Needed) -> str:
    file_columns = []
    for index, column in enumerate(header):
        if any(_is_file_name(cells[index]) for cells in rows if index < len(cells)):
            file_columns.append(column)
    pairs = paired_columns(header)
    image_pairs = [pair for pair in pairs if set(names_for_side(pair, "left")).intersection(file_columns)]
    other_pairs = [pair for pair in pairs if pair not in image_pairs]
    setting = needed[name].removeprefix("--")
    if image_pairs:
        flags = plain_flag("image-column", image_pairs[0])
        if other_pairs:
            flags += f" {plain_flag('label-column', other_pairs[0])}"
        return f"it has a row for each patient, so read both eyes with {flags}"
    if name == next(iter(needed)) and len(file_columns) == 1:
        return f"name the right one, as in {plain_flag(setting, file_columns[0])}"
    if setting == "label-column" and other_pairs:
        return f"name the right one, or read each eye's own column with {plain_flag(setting, other_pairs[0])}"
    return f"name the right one with {needed[name]}, or add a header row if it has none."
