"""Who each row of a table is of: from a column of patients, or from one that names each row's fellow eye."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from uwfmil.cohort.eyes import EYE
from uwfmil.cohort.fellow_columns import (
    FELLOW_EYE,
    fellow_eye_columns,
    fellow_eye_pairs,
    holds_ids_of_fellow_eyes,
    joined_ids,
    numbers_pairs,
)
from uwfmil.cohort.given_splits import FOLD_COLUMN
from uwfmil.cohort.id_signs import (
    CLINIC_NUMBER,
    MAX_IMAGES,
    TYPICAL_MAX_IMAGES,
    is_date,
    is_named_as_id,
    is_named_as_patient,
    known_cells,
    look_like_patients,
    names_a_trait,
    title_words,
)
from uwfmil.cohort.patient_ids import (
    NO_PATIENTS,
    checked_ids,
    has_lost_digits,
    with_own_ids,
)
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import Table, column_key
from uwfmil.core.errors import InputError
from uwfmil.core.messages import counted

MIN_UNNAMED_PATIENTS = 6  # in a column whose name says nothing. Fewer values are more often stages or cameras
_DECIMAL = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*")  # but not 7.0, as pandas writes an id


class RowPatients(NamedTuple):
    """What a table says of its rows' patients."""

    ids: list[str]  # for each row; all empty if no column gives them
    possible: dict[str, list[str]]  # the cells of each column that may be the patient, if none surely is
    notes: list[str]


def read_patients(table: Table, spec: Dataset, taken: Collection[str], *, labelled: bool) -> RowPatients:
    """`taken` are the columns that have another use. Without labels no score is at stake, so less is refused."""
    ids = [""] * len(table.rows)
    if spec.patient_column == "" or (spec.patient_pattern and not spec.patient_column):
        return RowPatients(ids, {}, [])
    named = (spec.fold_column, spec.split_column, spec.eye_column, spec.visit_column)
    roles = {column_key(name) for name in named if name}
    others = [name for name in table.columns_except({*taken, *roles}) if not FOLD_COLUMN.fullmatch(name)]
    notes = []
    column = spec.patient_column or _column_called_patient(table)
    may_lack_ids = "unidentified" in spec.allow
    if not column:
        column = _column_of_patient_ids(table, others)
        may_lack_ids = may_lack_ids or not labelled
        if column:
            notes.append(f"The column {column} is taken as the patient; to ignore it, pass {NO_PATIENTS}")
    if column:
        ids = checked_ids(table, column, may_lack_ids=may_lack_ids, labelled=labelled)
        if "" in ids:
            notes.append(f"{counted(ids.count(''), 'row')} with no patient id: each counts as a patient of its own.")
            ids = with_own_ids(table, spec, ids)
    elif table.has("patient") or table.has("patient id"):
        notes.append("The column of patients holds no ids. If it has formulas, save the workbook again in Excel.")

    unexplained = []
    for name in fellow_eye_columns(table, spec, others):
        pairs = fellow_eye_pairs(table, spec, name, others)
        if pairs:
            joined = joined_ids(with_own_ids(table, spec, ids), pairs)
            if joined != ids:
                notes.append(f"The column {table.title(name)} pairs fellow eyes, and each pair counts as one patient.")
            ids = joined
        elif not column and holds_ids_of_fellow_eyes(table, name):
            unexplained.append(table.title(name))
    if unexplained and labelled and not any(ids):
        raise InputError(
            f"{table.path}: the column {unexplained[0]} seems to name fellow eyes, but none of them is found among the "
            f"rows; add a column patient or, if no patient has two images, pass {NO_PATIENTS}"
        )
    if column:
        return RowPatients(ids, {}, notes)
    subgroups = {table.title(name) for name in spec.by if EYE not in name and table.has(name)}
    possible = {table.title(name): table.column(name) for name in others if _may_be_the_patient(table, name)}
    return RowPatients(ids, {title: cells for title, cells in possible.items() if title not in subgroups}, notes)


def _column_called_patient(table: Table) -> str | None:
    for name in ("patient", "patient id"):
        if table.has(name) and known_cells(table.column(name)):
            return name
    return None


def _column_of_patient_ids(table: Table, columns: list[str]) -> str | None:
    """The column whose name can only mean the patient, as MRN does. None if two such columns group rows differently."""
    found = []
    for name in columns:
        if is_named_as_patient(name):
            cells = known_cells(table.column(name))
            # With few values, `subject` or `hospital no` is more likely a topic or a site.
            if len(set(cells)) >= max(3, len(cells) / TYPICAL_MAX_IMAGES) or any(map(has_lost_digits, set(cells))):
                found.append(name)
    if not found:
        return None
    columns_of_ids = [table.column(name) for name in found]
    combinations = len(set(zip(*columns_of_ids, strict=True)))
    if any(len(set(cells)) != combinations for cells in columns_of_ids):
        return None
    return table.title(found[0])


def _may_be_the_patient(table: Table, name: str) -> bool:
    """Whether a column's name, or else its values, are those of an id that several rows share."""
    title = table.title(name)
    if FELLOW_EYE.search(name):
        return numbers_pairs(table, name)
    is_clinic_number = bool(CLINIC_NUMBER.fullmatch(title_words(table, name)))
    if names_a_trait(title) and not is_clinic_number and not is_named_as_patient(title):
        return False
    cells = known_cells(table.column(name))
    counts = Counter(cells)
    if len(counts) == len(cells):
        return False
    if is_named_as_patient(name):
        return len(counts) > 2 or len(cells) < TYPICAL_MAX_IMAGES * len(counts)
    if is_clinic_number:
        return len(counts) >= MIN_UNNAMED_PATIENTS and look_like_patients(cells)
    if is_named_as_id(title):
        if any(map(has_lost_digits, counts)):  # however few are left
            return True
        return len(counts) >= max(4, len(cells) / MAX_IMAGES) and not _is_a_small_code(counts, len(cells))

    # The name says nothing, so more is asked of the values.
    if not look_like_patients(cells) or len(counts) < max(MIN_UNNAMED_PATIENTS, len(table.rows) / 6):
        return False
    if all(map(is_date, counts)) or any(_DECIMAL.fullmatch(cell) or not re.search(r"\d", cell) for cell in counts):
        return False
    if all(len(cell.removesuffix(".0")) >= 5 or re.match(r"[^\W\d]|0\d", cell) for cell in counts):
        return True
    # Short numbers can be measurements, whose repeats fall by chance. A patient's rows mostly follow one another.
    adjacent = sum(one == other for one, other in pairwise(cells))
    return adjacent >= (len(cells) - len(counts)) / 2 or set(counts.values()) == {2}


def _is_a_small_code(counts: Counter[str], rows: int) -> bool:
    """Such as a `disease code`: a handful of values that very many rows share."""
    return len(counts) < 20 and rows / len(counts) > TYPICAL_MAX_IMAGES
