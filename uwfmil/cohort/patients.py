"""Who each image is of: from a column or a pattern, and where there is neither, what looks as if it would tell."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from uwfmil.cohort.tables import Table
from uwfmil.core.errors import InputError
from uwfmil.targets.labels import plain_flag
from uwfmil.targets.wording import is_missing

_EYE = r"(?i:left|right|od|os|le|re|l|r)(?![A-Za-z])"
# Each finds a patient in a file's name, and takes a name that it does not fit for a patient of its own.
BY_EYE = [
    rf"^(?:.*/)?(?:([^/]+?)[ _.-]+{_EYE}|(.+))",
    rf"^(?:.*/)?(?:([^/]*?\d){_EYE}|(.+))",
    rf"^(?:.*/)?(?:{_EYE}[ _.-]*([^/._-]+)|(.+))",
]
BY_PLACE = [r"^(?:(?:.*/)?([^/]+)/[^/]+$|(.+))", r"^(?:.*/)?(?:([^/]*?\d[^/]*?)[_-]|(.+))"]
_PERSON = re.compile(r"patient|subject|person|participant|\b(pid|mrn|pat|pt|subj|case|eid)(\b|id|no)")
_ID = re.compile(r"id\b|\b(no|nr|number|code|name|record)\b")
_TRAIT = re.compile(
    r"\b(age|sex|gender|race|ethnicity|date|year|time|dob|weight|height|grade|label|eye|visit|score|iop)\b"
)
FILL_IN = "fill it in, since a guess could put one patient on both sides of a split"
MOST_IMAGES = 12  # of a typical patient; values that more images share are a site's or a device's


def from_column(table: Table, named: str | None) -> list[str] | None:
    column = named or next((name for name in ("patient", "patient id") if table.has(name)), None)
    if (
        column is None
        or named == ""
        or (not named and all(not cell or is_missing(cell) for cell in table.column(column)))
    ):
        return None
    cells = table.filled(column, FILL_IN)
    known = Counter(cells)
    unknown = _placeholders(known)
    for (row, _), cell in zip(table.rows, cells, strict=True):
        if cell in unknown:
            raise InputError(f"{table.path}, row {row}: {cell} names no patient; {FILL_IN}.")
        if cell.endswith((".0", ",0")) and cell[:-2] in known:
            raise InputError(f"{table.path}, row {row}: this patient is also written without its .0; spell them alike.")
    return cells


def _placeholders(rows_of: Counter[str]) -> set[str]:
    """NA can be someone's initials. It stands for unknown patients where it has more rows than any one patient."""
    most = max([2, *(rows for patient, rows in rows_of.items() if not is_missing(patient))])
    return {patient for patient, rows in rows_of.items() if rows > most}


def matched(path: str, pattern: re.Pattern[str]) -> str:
    match = pattern.search(path.replace("\\", "/"))
    return next((found for found in match.groups() or [match[0]] if found), "") if match else ""


def _look_like_patients(values: Sequence[str]) -> bool:
    counts = Counter(values)
    shared = sum(count for count in counts.values() if count > 1)
    return len(counts) >= max(4, len(values) / MOST_IMAGES) and shared >= len(values) / 4


def column_hints(table: Table, taken: Collection[str]) -> list[str]:
    notes = []
    for name in dict.fromkeys(table.header):
        if name in taken or _TRAIT.search(name) or table.header.count(name) > 1 or "" in (cells := table.column(name)):
            continue
        repeats, flag = len(set(cells)) < len(cells), plain_flag("patient-column", table.title(name))
        is_code = not any(re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in cells) and len(set(cells)) > len(cells) / 4
        if _PERSON.search(name) or (repeats and (_ID.search(name) or is_code) and _look_like_patients(cells)):
            sign = "repeats, and may be the patient" if repeats else "may be the patient"
            notes.append(f"Warning: the column {table.title(name)} {sign}. To keep each in one fold, pass {flag}")
    return notes


def path_hints(paths: Sequence[str]) -> list[str]:
    for pattern in (*BY_EYE, *BY_PLACE):
        compiled = re.compile(pattern)
        if _look_like_patients([matched(path, compiled) for path in paths]):
            sign = "names pair up by eye" if pattern in BY_EYE else "paths fall into small groups, as patients' do"
            return [
                f"Warning: the images' {sign}. To keep each in one fold, pass {plain_flag('patient-pattern', pattern)}"
            ]
    return []
