"""Checks the cells of a column of ids: those that are missing, spelt two ways, or rounded by a spreadsheet."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from uwfmil.cohort.id_signs import (
    TYPICAL_MAX_IMAGES,
)
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import Table
from uwfmil.cohort.workbooks import EXCEL_DIGITS
from uwfmil.core.errors import InputError
from uwfmil.targets.wording import is_missing

NO_PATIENTS = "--patient-column=''"  # how a user says that nothing in the data gives the patient
_PLACEHOLDER = re.compile(r"0+|-1|-?999+|x+|none|anon(ymous|ymi[sz]ed)?|no id", re.IGNORECASE)
# But for that between digits, since 1-23 is not 12-3, and a minus sign.
_PUNCTUATION = re.compile(r"(?<=[^\W\d_])[\W_]+|(?<=\d)[\W_]+(?=[^\W\d_]|$)|^['#]")
# R writes 100000 as 1e+05, which has lost nothing. Excel's form has a capital, a fraction or over ten digits.
_SCIENTIFIC = re.compile(r"'?\d(?:[.,](\d+)[eE]\+?|E\+|e\+(?=[1-9]\d))(\d+)")


def checked_ids(table: Table, column: str, *, may_lack_ids: bool, labelled: bool) -> list[str]:
    """The column's cells, with an empty one wherever the patient is unknown."""
    cells = table.column(column)
    refuse_rounded_ids(table, column, cells)
    counts = Counter(cells)
    _refuse_second_spellings(table, cells)

    # NA can be someone's initials. It means an unknown patient where it has more rows than any one patient.
    markers = set(filter(is_missing, counts))
    placeholders = set(filter(_PLACEHOLDER.fullmatch, counts))
    max_rows = max([2, *(counts[cell] for cell in counts.keys() - markers - placeholders if cell)])
    unknown = {"", *(marker for marker in markers if counts[marker] > max_rows)}
    # 0 and 999 are real ids far more often, so they must have many times as many rows.
    unknown.update(cell for cell in placeholders if counts[cell] > max(4 * max_rows, TYPICAL_MAX_IMAGES))
    ids = ["" if cell in unknown else cell for cell in cells]
    if "" in ids and not may_lack_ids:
        first = ids.index("")
        fault = f"{cells[first]} names no patient" if cells[first] else f"{column} is empty"
        way_on = f"ignore the column with {NO_PATIENTS}"
        if labelled:
            way_on = "count each such row as a patient of its own with --allow unidentified"
        raise InputError(
            f"{table.where(first)}: {fault} ({ids.count(''):,} of {len(ids):,} rows have no id), so one patient could "
            f"fall on both sides of a split; fill them in, or {way_on}"
        )
    return ids


def _refuse_second_spellings(table: Table, cells: list[str]) -> None:
    """7 and 7.0, or P-12 and P12, would be two patients. Case alone does no harm, since ids are compared without it."""
    first_spelling: dict[str, str] = {}
    for cell in dict.fromkeys(cells):
        bare = cell.casefold()
        if not (bare.isascii() and bare.isalnum()):
            bare = re.sub(r"^(\d+)[.,]0$", r"\1", unicodedata.normalize("NFKC", bare))
            bare = _PUNCTUATION.sub("", bare)
        first = first_spelling.setdefault(bare, cell)
        if first.casefold() != cell.casefold() and bare and not is_missing(cell):
            other_row = table.rows[cells.index(first)][0]
            raise InputError(
                f"{table.where(cells.index(cell))}: this patient is also written another way, in row {other_row}; "
                "spell them alike."
            )


def is_made_up(patient: str) -> bool:
    """Whether it is an id that we gave to a row that had none, and so means nothing in another table."""
    return bool(re.search(r"^patient of | row \d+$", patient))


def with_own_ids(table: Table, spec: Dataset, ids: list[str]) -> list[str]:
    """A row with no patient is named for its image, so that the splits do not depend on the order of rows."""
    image_column = spec.image_column or "image"
    images = zip(table.column(image_column, "left"), table.column(image_column, "right"), strict=True)
    return [patient or f"patient of {left or right}" for patient, (left, right) in zip(ids, images, strict=True)]


def refuse_rounded_ids(table: Table, column: str, cells: Sequence[str]) -> None:
    """A spreadsheet takes a long id for a number, and drops its last digits. Different ids then read as one."""
    distinct = dict.fromkeys(cells)
    rounded = list(filter(has_lost_digits, distinct))
    # Once they are shown in full again, the lost digits are zeros. One id can end so by chance, but not all of them.
    for min_length, kept_digits, min_count in ((12, 6, 2), (EXCEL_DIGITS + 1, EXCEL_DIGITS, 6)):
        long_ids = [cell for cell in distinct if re.fullmatch(rf"\d{{{min_length},}}(\.0)?", cell)]
        if len(long_ids) >= min_count and not any(cell[kept_digits:].strip("0.") for cell in long_ids):
            rounded += long_ids
    if rounded:
        raise InputError(
            f"{table.where(cells.index(rounded[0]))}: {column} has ids such as {rounded[0]}, which have lost "
            "digits to a spreadsheet's scientific notation; export the table again, with that column formatted as text."
        )


def has_lost_digits(cell: str) -> bool:
    number = _SCIENTIFIC.fullmatch(cell)
    return number is not None and len(number[1] or "") < int(number[2])
