"""A table's rows as entries."""

from collections.abc import Sequence
from pathlib import Path

from uwfmil.cohort import given_splits, patients
from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.eyes import EYE, SIDES, forms
from uwfmil.cohort.folders import Finder
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import Table, plain, read_table
from uwfmil.core.errors import InputError
from uwfmil.targets.labels import identity

NO_LABELS = ("eye", "sex", "gender", "male", "female", "split")  # columns that are often of 0 and 1


def read_rows(path: Path, spec: Dataset, labelled: bool, optional: Sequence[str] = ()) -> Listing:
    """`optional` are columns of labels to read if they are there."""
    image, label = spec.image_column or "image", spec.label_column or "label"
    columns = [name for target in spec.named_targets().values() for name in target.columns]
    needs_label = labelled and not columns and (spec.label_column or not spec.joins_columns)
    needed = {image: "--image-column", **dict.fromkeys(columns, "--target")}
    table = read_table(path, needed | ({label: "--label-column"} if needs_label else {}), spec.sheet)
    root = Path(spec.image_root).absolute() if spec.image_root else path.parent
    if not root.is_dir():
        raise InputError(f"There is no folder {root}; check --image-root.")
    if labelled and not (columns or table.has(label)):
        columns = _flag_columns(table, spec)
    columns += filter(table.has, optional)
    taken = {plain(form) for name in (image, label, *columns) for side in SIDES for form in forms(name, side)}
    splits, notes = given_splits.from_table(table, spec, taken) if labelled else (None, [])
    people = patients.from_column(table, spec.patient_column)
    if not (people or spec.patient_pattern or spec.patient_column == ""):
        notes += patients.column_hints(table, {*taken, *map(plain, spec.by)})
    finder = Finder(root, any_extension=spec.any_extension)
    sides = SIDES if EYE in image else [""]
    each_side = [_entries(table, spec, side, columns, finder) for side in sides]
    entries = [
        entry._replace(patient=people[i] if people else entry.patient, split=splits[i] if splits else "")
        for i, row in enumerate(zip(*each_side, strict=True))
        for entry in row
        if entry.name  # a patient can have one eye's image alone
    ]
    return Listing(path, root, entries, notes)


def _entries(table: Table, spec: Dataset, side: str, columns: list[str], finder: Finder) -> list[Entry]:
    """One for each row. `side` is empty where a row is an image, and otherwise which eye is read."""

    def column(name: str) -> list[str]:
        if EYE in name and not side:
            raise InputError(f"The column {name} is one for each eye; write --image-column with {EYE} in it too.")
        return table.column(name, side or "left")

    image, label, eye = spec.image_column or "image", spec.label_column or "label", spec.eye_column or "eye"
    names = column(image) if side else table.filled(image, "name its image")
    labels = column(label) if spec.label_column or table.has(label) else [""] * len(names)
    groups, cells = {name: column(name) for name in spec.by}, {name: column(name) for name in columns}
    if side or spec.eye_column or table.has(eye):
        groups["eye"] = [side] * len(names) if side else column(eye)
    entries = []
    for i, (name, (row, _)) in enumerate(zip(names, table.rows, strict=True)):
        file = finder.find(name, f"{table.path}, row {row}") if name else None
        entry = Entry(name, file or "", row, labels[i], f"{table.path.stem} row {row}" if side else "")
        namesake = next(iter(finder.namesakes(name)), "") if name and not file else ""
        own, targets = ({key: values[i] for key, values in each.items()} for each in (groups, cells))
        entries.append(entry._replace(columns=own, cells=targets, namesake=namesake))
    return entries


def _flag_columns(table: Table, spec: Dataset) -> list[str]:
    """Those of 0s and 1s, where the labels are not named."""
    named = spec.fold_column, spec.eye_column, spec.patient_column, given_splits.split_column(table, spec)
    roles = {*NO_LABELS, *map(plain, filter(None, [*spec.by, *named]))}
    roles |= set(filter(given_splits.FOLD_COLUMN.fullmatch, table.header))
    names = [name for name in table.header if name not in roles and table.header.count(name) == 1]
    found = [
        table.title(name)
        for name in names
        if {identity(cell) for cell in table.column(name)} - {""} in ({"0", "1"}, {"0"})
    ]
    if len(found) < 2:
        raise InputError(f"{table.path} has no column label, nor columns of 0 and 1; name the labels with --target.")
    return found
