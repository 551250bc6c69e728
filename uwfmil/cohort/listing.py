"""A table or a folder as a listing."""

import re
from collections.abc import Sequence
from pathlib import Path

from uwfmil.cohort import patients
from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.folders import list_images
from uwfmil.cohort.given_splits import part_in, settled, split_depth
from uwfmil.cohort.rows import read_rows
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import TABLE_SUFFIXES
from uwfmil.core.errors import InputError, listed


def read_listing(spec: Dataset, *, labelled: bool, optional: Sequence[str] = ()) -> Listing:
    """`optional` are columns of labels to read if they are there."""
    source = Path(spec.source or "").absolute()
    if not source.exists():
        raise InputError(f"There is no file or folder {spec.source}; check the path.")
    listing = _from_folder(source, spec, labelled) if source.is_dir() else read_rows(source, spec, labelled, optional)
    if not listing.entries:
        raise InputError(f"{spec.source} holds no images; give a table or a folder of JPEG, PNG, TIFF or DICOM files.")
    if labelled and spec.split_column is None and not listing.entries[0].split:
        _split_by_folders(listing)
    if spec.patient_pattern:
        listing.entries = _with_patients(listing, spec.patient_pattern)
    elif spec.patient_column != "" and not listing.entries[0].patient:
        listing.notes += patients.path_hints([entry.file or entry.name for entry in listing.entries])
    return listing


def _from_folder(root: Path, spec: Dataset, labelled: bool) -> Listing:
    files = list_images(root)
    if not labelled:
        return Listing(root, root, [Entry(file, file, 0) for file in files])
    tables = [path for path in sorted(root.iterdir()) if path.suffix.lower() in TABLE_SUFFIXES and part_in(path.stem)]
    try:
        if spec.targets:
            raise InputError(f"{root} is a folder, and has no columns; give a table, or leave --target out.")
        return Listing(root, root, _in_class_folders(root, files))
    except InputError:
        if len(tables) < 2:
            raise
    return _from_split_tables(root, tables, spec)


def _in_class_folders(root: Path, files: list[str]) -> list[Entry]:
    """CLASS/image, with the folders of a split above or below the classes'."""
    tops, depth = sorted({file.partition("/")[0] for file in files}), split_depth(files)
    if depth is None and sum(bool(part_in(top)) for top in tops if (root / top).is_dir()) > 1:
        stray = next((top for top in tops if not part_in(top)), tops[0])
        raise InputError(f"{root / stray} lies beside the folders of a split; move it into one, or elsewhere.")
    level = 0 if depth is None or (depth > 0 and len(tops) > 1) else depth + 1
    entries = []
    for file in files:
        if len(folders := file.split("/")[:-1]) <= level:
            raise InputError(f"{root / file} is in no class folder; move it into one, or give a table of labels.")
        entries.append(Entry(file, file, 0, label=folders[level]))
    if depth is not None:
        splits = settled([part_in(file.split("/")[depth]) for file in files])
        entries = [entry._replace(split=split) for entry, split in zip(entries, splits, strict=True)]
    return entries


def _from_split_tables(root: Path, tables: list[Path], spec: Dataset) -> Listing:
    """A table for each split, as DDR and RFMiD are published. Their images' names can repeat between splits."""
    listing, folders = Listing(root, root, []), [path for path in sorted(root.iterdir()) if path.is_dir()]
    for table, split in zip(tables, settled([part_in(table.stem) for table in tables]), strict=True):
        own = [folder for folder in folders if part_in(folder.name) == part_in(table.stem)]
        images = spec.image_root or str(own[0] if len(own) == 1 else root)
        part = read_rows(
            table, spec.model_copy(update={"image_root": images, "split_column": "", "fold_column": ""}), True
        )
        for entry in part.entries:
            file = part.path(entry).removeprefix(f"{root}/") if entry.file else ""
            listing.entries.append(entry._replace(name=file or entry.name, file=file, split=split))
        listing.notes += [note for note in part.notes if note not in listing.notes]
    listing.notes.append(f"The split is that of the tables {listed(table.name for table in tables)}.")
    return listing


def _split_by_folders(listing: Listing) -> None:
    """For a table that has no split, and whose images lie in the folders of one."""
    files = [entry.file for entry in listing.entries]
    if (depth := split_depth(list(filter(None, files)))) is not None:
        splits = settled([part_in(file.split("/")[depth]) if file else "train" for file in files])
        listing.entries = [entry._replace(split=split) for entry, split in zip(listing.entries, splits, strict=True)]
        listing.notes.append("The images' folders are taken as the split; to ignore them, pass --split-column=''")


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


def patient_in(entry: Entry, pattern: re.Pattern[str]) -> str:
    return patients.matched(entry.file or entry.name, pattern)
