"""Reads the cells of an Excel workbook as text."""

import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

from uwfmil.core.errors import InputError

EXCEL_DIGITS = 15  # of a longer number, Excel keeps only these


class Sheet(NamedTuple):
    """One sheet of a workbook."""

    lines: list[list[str]]  # from its row 1
    hidden_rows: set[int]  # by hand or by a filter, numbered from 1
    is_visible: bool


def read_workbook(path: Path) -> dict[str, Sheet]:
    """Each sheet by name. A formula gives the value that was last computed for it."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles and drop-down lists
            book = openpyxl.load_workbook(path, data_only=True)
    except (zipfile.BadZipFile, ParseError, KeyError, ValueError):
        raise InputError(f"{path} is not a readable workbook; save it again as .xlsx, with no password.") from None
    return {sheet.title: _read_sheet(sheet) for sheet in book.worksheets}


def _read_sheet(sheet: Any) -> Sheet:
    lines = []
    for values in sheet.iter_rows(values_only=True):
        lines.append([_text(value) for value in values])
    # A merged block shows one value across all its cells, and stores it in the first alone.
    for block in sheet.merged_cells.ranges:
        shown = lines[block.min_row - 1][block.min_col - 1]
        for row, column in block.cells:
            lines[row - 1][column - 1] = shown
    hidden_rows = {number for number, row in sheet.row_dimensions.items() if row.hidden or row.height == 0}
    return Sheet(lines, hidden_rows, sheet.sheet_state == "visible")


def _text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, int | float) and abs(value) >= 10**EXCEL_DIGITS:
        return f"{value:.{EXCEL_DIGITS - 1}E}"  # in which form an id is seen to have lost digits
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)
