"""A table or a folder as a list of images, with whatever the user says about each."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from uwfmil.cohort.folders import Finder, list_images
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import Table, read_table
from uwfmil.core.errors import InputError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Entry(NamedTuple):
    name: str  # as the table gives it, or relative to the folder
    file: str  # relative to the root; empty if there is no such file
    row: int  # 0 in a folder
    label: str = ""
    patient: str = ""
    split: str = ""
    columns: dict[str, str] = {}


@dataclass
class Listing:
    source: Path
    root: Path
    entries: list[Entry]
    notes: list[str] = field(default_factory=list)

    def path(self, entry: Entry) -> str:
        return entry.file if entry.file.startswith("/") else f"{self.root}/{entry.file}"

    def where(self, entry: Entry) -> str:
        return f"{self.source}, row {entry.row}" if entry.row else str(self.source / entry.name)


def read_listing(spec: Dataset, *, labelled: bool) -> Listing:
    source = Path(spec.source or "").absolute()
    if not source.exists():
        raise InputError(f"There is no file or folder {spec.source}; check the path.")
    listing = _from_folder(source, labelled) if source.is_dir() else _from_table(source, spec, labelled)
    if not listing.entries:
        raise InputError(f"{spec.source} holds no images; give a table or a folder of JPEG, PNG, TIFF or DICOM files.")
    if spec.patient_pattern:
        listing.entries = _with_patients(listing, spec.patient_pattern)
    return listing


def _from_folder(root: Path, labelled: bool) -> Listing:
    files = list_images(root)
    if not labelled:
        return Listing(root, root, [Entry(file, file, 0) for file in files])
    # Either CLASS/image or SPLIT/CLASS/image.
    tops = {file.partition("/")[0] for file in files}
    others = sorted(top for top in tops if top.lower() not in SPLIT_NAMES)
    if others and len(tops) - len(others) > 1:
        raise InputError(f"{root / others[0]} lies beside the folders of a split; move it into one, or elsewhere.")
    by_split = not others
    entries = []
    for file in files:
        folders = file.split("/")[:-1]
        split = SPLIT_NAMES[folders.pop(0).lower()] if by_split and folders else ""
        if not folders:
            raise InputError(f"{root / file} is in no class folder; move it into one, or give a table of labels.")
        entries.append(Entry(file, file, 0, label=folders[0], split=split))
    return Listing(root, root, entries)


def _from_table(path: Path, spec: Dataset, labelled: bool) -> Listing:
    image, label = spec.image_column or "image", spec.label_column or "label"
    needed = {image: "--image-column", **({label: "--label-column"} if labelled else {})}
    table = read_table(path, needed, spec.sheet)
    root = Path(spec.image_root).absolute() if spec.image_root else path.parent
    if not root.is_dir():
        raise InputError(f"There is no folder {root}; check --image-root.")
    finder, blank = Finder(root), [""] * len(table.rows)
    names = _filled(table, image, "name its image")
    labels = _optional(table, spec.label_column, "label") or blank
    patients = _patients(table, spec) or blank
    splits = (_splits(table, spec) if labelled else None) or blank
    others = {name: table.column(name) for name in spec.by}
    if eyes := _optional(table, spec.eye_column, "eye"):
        others["eye"] = eyes
    entries = [
        Entry(
            names[i],
            finder.find(names[i], f"{path}, row {row}") or "",
            row,
            labels[i],
            patients[i],
            splits[i],
            {name: cells[i] for name, cells in others.items()},
        )
        for i, (row, _) in enumerate(table.rows)
    ]
    return Listing(path, root, entries, _unused_columns(table, spec))


def _optional(table: Table, named: str | None, usual: str) -> list[str] | None:
    return table.column(named or usual) if named or table.has(usual) else None


def _filled(table: Table, column: str, remedy: str) -> list[str]:
    cells = table.column(column)
    if "" in cells:
        raise InputError(f"{table.path}, row {table.rows[cells.index('')][0]}: {column} is empty; {remedy}.")
    return cells


def _patients(table: Table, spec: Dataset) -> list[str] | None:
    column = spec.patient_column or next((name for name in ("patient", "patient id") if table.has(name)), None)
    if column is None or (not spec.patient_column and not any(table.column(column))):
        return None
    cells = _filled(table, column, "fill it in, since a guess could put one patient on both sides of a split")
    known = set(cells)
    for (row, _), cell in zip(table.rows, cells, strict=True):
        if cell.endswith((".0", ",0")) and cell[:-2] in known:
            raise InputError(f"{table.path}, row {row}: this patient is also written without its .0; spell them alike.")
    return cells


def _splits(table: Table, spec: Dataset) -> list[str] | None:
    cells = _optional(table, spec.split_column, "split")
    if not cells or not any(cells):
        return None
    for (row, _), cell in zip(table.rows, cells, strict=True):
        if cell.lower() not in SPLIT_NAMES:
            raise InputError(f"{table.path}, row {row}: the split is {cell!r}; write train, val or test.")
    return [SPLIT_NAMES[cell.lower()] for cell in cells]


def _unused_columns(table: Table, spec: Dataset) -> list[str]:
    if spec.patient_pattern or _patients(table, spec):
        return []
    likely = [name for name in table.header if re.search(r"patient|subject|^pid$|^mrn$", name)]
    return [
        f"The column {name} is not used; if it identifies patients, name it with --patient-column." for name in likely
    ]


def patient_in(entry: Entry, pattern: re.Pattern[str]) -> str:
    match = pattern.search(entry.file or entry.name.replace("\\", "/"))
    return (match and match.group(1 if pattern.groups else 0)) or ""


def _with_patients(listing: Listing, pattern: str) -> list[Entry]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"The patient pattern is not a regular expression: {error}; try '^([^/]+)/'.") from None
    entries = []
    for entry in listing.entries:
        if not (patient := patient_in(entry, compiled)):
            raise InputError(f"{listing.where(entry)}: the patient pattern does not match the path; widen it.")
        entries.append(entry._replace(patient=patient))
    return entries
