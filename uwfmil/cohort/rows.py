"""Turns a table's rows into entries: one for each row, or two where a row has both of a patient's eyes."""

from collections.abc import Sequence
from pathlib import Path

from uwfmil.cohort import given_splits, visits
from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.eyes import EYE, SIDES, eyes_in_cells, names_for_side, side_in_name, side_of
from uwfmil.cohort.folders import Finder
from uwfmil.cohort.patient_columns import read_patients
from uwfmil.cohort.patient_ids import refuse_rounded_ids
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import Table, column_key, read_table
from uwfmil.core.errors import InputError
from uwfmil.targets.labels import identity
from uwfmil.targets.wording import is_missing

NOT_FINDINGS = ("eye", "sex", "gender", "male", "female", "split")  # though they are often columns of 0 and 1
SIDE_COLUMNS = ("laterality", "eye side", "position")  # `side` alone can be that of the disease


def read_rows(path: Path, spec: Dataset, labelled: bool, optional: Sequence[str] = ()) -> Listing:
    """Unless `labelled`, the table need have no labels. `optional` are columns of labels to read if they are there."""
    image_column = spec.image_column or "image"
    label_column = spec.label_column or "label"
    target_columns = [name for target in spec.named_targets().values() for name in target.columns]
    needed = {image_column: "--image-column", **dict.fromkeys(target_columns, "--target")}
    if labelled and not target_columns and (spec.label_column or not spec.joins_columns):
        needed[label_column] = "--label-column"
    if labelled:
        needed |= dict.fromkeys(spec.covariate_columns, "--covariate")
        needed |= dict.fromkeys(spec.time_columns, "--time-column")
    needed |= dict.fromkeys(spec.grader_columns, "--grader")
    table = read_table(path, needed, spec.sheet)
    root = Path(spec.image_root).absolute() if spec.image_root else path.parent
    if not root.is_dir():
        raise InputError(f"There is no folder {root}; check --image-root.")
    if labelled and not target_columns and not table.has(label_column):
        target_columns = _finding_columns(table, spec)
    target_columns += filter(table.has, optional)

    taken = _keys_for_both_eyes([image_column, label_column, *spec.grader_columns, *target_columns])
    taken |= _keys_for_both_eyes(spec.time_columns)  # an outcome must not pass for a patient's id or a visit
    splits = [""] * len(table.rows)
    notes = list(table.notes)
    if labelled:
        splits, split_notes = given_splits.from_table(table, spec, taken)
        notes += split_notes
    patients = read_patients(table, spec, taken, labelled=labelled)
    times = visits.time_columns(table, spec, taken)
    views = visits.views(table)

    finder = Finder(root, any_extension=spec.any_extension)
    sides = list(SIDES) if EYE in image_column else [""]
    entries_by_side = [_entries(table, spec, side, target_columns, finder) for side in sides]
    entries = []
    for index, row_entries in enumerate(zip(*entries_by_side, strict=True)):
        possible = {title: cells[index] for title, cells in patients.possible.items()}
        row_times = {title: cells[index] for title, cells in times.items()}
        of_row = {"split": splits[index], "possible_patients": possible, "times": row_times, "view": views[index]}
        for entry in row_entries:
            if entry.name:  # a patient can have one eye's image alone
                entries.append(entry._replace(patient=patients.ids[index] or entry.patient, **of_row))
    return Listing(path, root, entries, notes + patients.notes)


def _keys_for_both_eyes(columns: list[str]) -> set[str]:
    keys: set[str] = set()
    for name in columns:
        for side in SIDES:
            keys.update(map(column_key, names_for_side(name, side)))
    return keys


def _entries(table: Table, spec: Dataset, side: str, target_columns: list[str], finder: Finder) -> list[Entry]:
    """One for each row. `side` is the eye to read where a row has both, and empty where a row is one image."""
    image_column = spec.image_column or "image"
    names = table.column(image_column, side or "left")
    if not side and "" in names:
        raise InputError(f"{table.where(names.index(''))}: {image_column} is empty; name its image.")

    label_column = spec.label_column or "label"
    has_label_column = bool(spec.label_column) or table.has(label_column)
    eyes = [side] * len(names) if side else _eyes(table, spec, [label_column, *target_columns])
    labels = _cells(table, label_column, eyes) if has_label_column else [""] * len(names)
    readings = {name: _cells(table, name, eyes) for name in spec.grader_columns}
    targets = {name: _cells(table, name, eyes) for name in target_columns}
    follow_up = {name: _cells(table, name, eyes) for name in filter(table.has, spec.time_columns)}
    covariates = {name: _cells(table, name, eyes) for name in (*spec.by, *filter(table.has, spec.covariate_columns))}
    if any(eyes) or table.has(spec.eye_column or "eye"):
        covariates["eye"] = eyes
    sides = eyes_in_cells(eyes if any(eyes) else _side_column(table))

    entries = []
    for index, name in enumerate(names):
        row = table.rows[index][0]
        file = finder.find(name, table.where(index)) if name else None
        namesakes = finder.namesakes(name) if name and not file else []
        entry = Entry(
            name=name,
            file=file or "",
            row=row,
            label=labels[index],
            patient=f"{table.path.stem} row {row}" if side else "",
            covariates={column: cells[index] for column, cells in covariates.items()},
            cells={column: cells[index] for column, cells in targets.items()},
            readings={column: cells[index] for column, cells in readings.items()},
            follow_up={column: cells[index] for column, cells in follow_up.items()},
            namesake=namesakes[0] if namesakes else "",
            eye=sides[index],
        )
        entries.append(entry)
    refuse_rounded_ids(table, image_column, ["" if entry.file else entry.name for entry in entries])
    return entries


def _eyes(table: Table, spec: Dataset, label_columns: list[str]) -> list[str]:
    """Each row's eye, from the eye column. To choose between a left and a right label, other signs will do too."""
    if spec.eye_column or table.has("eye"):
        return table.column(spec.eye_column or "eye")
    paired = [name for name in label_columns if EYE in name]
    if not paired:
        return [""] * len(table.rows)
    sides_in_column = _side_column(table)
    if any(sides_in_column):
        return sides_in_column
    named_sides = [side_in_name(name) for name in table.column(spec.image_column or "image")]
    if set(named_sides) == set(SIDES):  # an R in only some of the names can mean anything
        return named_sides
    filled_sides: list[set[str]] = [set() for _ in table.rows]
    for name in paired:
        for side in SIDES:
            for sides, cell in zip(filled_sides, table.column(name, side), strict=True):
                if cell and not is_missing(cell):
                    sides.add(side)
    return [sides.pop() if len(sides) == 1 else "" for sides in filled_sides]


def _side_column(table: Table) -> list[str]:
    """The cells of a column that gives each row's eye under another name. All are empty if there is none."""
    for name in filter(table.has, SIDE_COLUMNS):
        if set(map(side_of, table.column(name))) <= set(SIDES):
            return table.column(name)
    return [""] * len(table.rows)


def _cells(table: Table, name: str, eyes: list[str]) -> list[str]:
    """A column's cells. With {eye} in its name, each row's cell is from the column of that row's eye."""
    if EYE not in name:
        return table.column(name)
    columns = {side: table.column(name, side) for side in SIDES}
    cells = []
    for index, eye in enumerate(eyes):
        side = side_of(eye)
        if side in columns:
            cells.append(columns[side][index])
            continue
        filled = {column[index] for column in columns.values()} - {""}
        if len(filled) > 1:
            raise InputError(
                f"{table.where(index)}: {name} differs between the eyes, and nothing says which eye the image is of; "
                f"give --eye-column a column of L and R, or write --image-column with {EYE} in it too."
            )
        cells.append(filled.pop() if filled else "")
    return cells


def _finding_columns(table: Table, spec: Dataset) -> list[str]:
    """The columns of 0 and 1, for a multilabel task whose columns were not named."""
    roles = [spec.fold_column, spec.eye_column, spec.patient_column, given_splits.split_column(table, spec), *spec.by]
    roles += spec.covariate_columns
    taken = {*NOT_FINDINGS, *(column_key(name) for name in roles if name)}
    taken |= _keys_for_both_eyes(spec.grader_columns)
    findings = []
    for name in table.columns_except(taken):
        values = set(map(identity, set(table.column(name)))) - {""}
        if values in ({"0", "1"}, {"0"}) and not given_splits.FOLD_COLUMN.fullmatch(name):
            findings.append(table.title(name))
    if len(findings) < 2:
        raise InputError(f"{table.path} has no column label, nor columns of 0 and 1; name the labels with --target.")
    return findings
