"""Reads a table or a folder as a listing, with each entry's patient, eye, visit and given split."""

from collections.abc import Sequence
from pathlib import Path

from uwfmil.cohort import patients
from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.eyes import eyes_in_paths
from uwfmil.cohort.folders import list_images
from uwfmil.cohort.given_splits import part_in, resolve_evaluation, split_depth
from uwfmil.cohort.rows import read_rows
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import TABLE_SUFFIXES
from uwfmil.cohort.visits import settle_visits
from uwfmil.core.errors import InputError, listed

IMAGE_FOLDERS = ("images", "image", "img", "imgs")  # no class is called this


def read_listing(
    spec: Dataset, *, labelled: bool, optional: Sequence[str] = (), patients_from_names: bool = True
) -> Listing:
    """Unless `labelled`, the source need have no labels. `optional` are columns of labels to read if they are there."""
    source = Path(spec.source or "").absolute()
    if not source.exists():
        raise InputError(f"There is no file or folder {spec.source}; check the path.")
    if source.is_dir():
        listing = _from_folder(source, spec, labelled)
    else:
        listing = read_rows(source, spec, labelled, optional)
    if not listing.entries:
        raise InputError(f"{spec.source} holds no images; give a table or a folder of JPEG, PNG, TIFF or DICOM files.")
    if labelled and spec.split_column is None and not listing.entries[0].split:
        _split_by_folders(listing)
    settle_owners(listing, spec, labelled=labelled, patients_from_names=patients_from_names)
    return listing


def settle_owners(listing: Listing, spec: Dataset, *, labelled: bool, patients_from_names: bool = True) -> None:
    """Gives each entry its patient, eye and visit, as far as they can be known."""
    if spec.patient_pattern:
        patients.apply_pattern(listing, spec.patient_pattern)
    elif spec.patient_column is None:
        patients.find_unnamed_patients(listing, use_names=patients_from_names, must_know=labelled)
    settle_eyes_and_visits(listing, spec)


def settle_eyes_and_visits(listing: Listing, spec: Dataset) -> None:
    """Where no column gives the eyes, the paths may."""
    entries = listing.entries
    if not any(entry.eye or entry.covariates.get("eye") for entry in entries):
        eyes = eyes_in_paths([entry.file or entry.name for entry in entries])
        listing.entries = [entry._replace(eye=eye) for entry, eye in zip(entries, eyes, strict=True)]
    settle_visits(listing, spec)


def _from_folder(root: Path, spec: Dataset, labelled: bool) -> Listing:
    files = list_images(root)
    if not labelled:
        return Listing(root, root, [Entry(file, file, 0) for file in files])
    tables = [path for path in sorted(root.iterdir()) if path.suffix.lower() in TABLE_SUFFIXES]
    split_tables = [table for table in tables if part_in(table.stem)]
    try:
        return _from_class_folders(root, files, tables, spec)
    except InputError:
        if len(split_tables) < 2:
            raise
    return _from_split_tables(root, split_tables, spec)


def _from_class_folders(root: Path, files: list[str], tables: list[Path], spec: Dataset) -> Listing:
    """CLASS/image, with the folders of a split above or below those of the classes."""
    if spec.targets or spec.patient_column:
        flag = "--target" if spec.targets else "--patient-column"
        raise InputError(f"{root} is a folder, and has no columns; give a table, or leave {flag} out.")
    tops = sorted({file.partition("/")[0] for file in files})
    split_level = split_depth(files)
    if split_level is None and sum(bool(part_in(top)) for top in tops if (root / top).is_dir()) > 1:
        stray = next((top for top in tops if not part_in(top)), tops[0])
        raise InputError(f"{root / stray} lies beside the folders of a split; move it into one, or elsewhere.")
    if split_level is None or (split_level > 0 and len(tops) > 1):
        class_level = 0
    else:
        class_level = split_level + 1

    entries = []
    for file in files:
        folders = file.split("/")[:-1]
        if len(folders) <= class_level:
            raise InputError(f"{root / file} is in no class folder; move it into one, or give a table of labels.")
        if tables and folders[class_level].casefold() in IMAGE_FOLDERS:
            raise InputError(f"{root} has no class folders; give its table of labels, such as {tables[0]}")
        entries.append(Entry(file, file, 0, label=folders[class_level]))
    if split_level is not None:
        entries = _with_split_of_folder(entries, split_level)
    return Listing(root, root, entries)


def _from_split_tables(root: Path, tables: list[Path], spec: Dataset) -> Listing:
    """A table for each split, as DDR and RFMiD are published. Their images' names can repeat between splits."""
    listing = Listing(root, root, [])
    folders = [path for path in sorted(root.iterdir()) if path.is_dir()]
    splits = resolve_evaluation([part_in(table.stem) for table in tables])
    for table, split in zip(tables, splits, strict=True):
        own_folders = [folder for folder in folders if part_in(folder.name) == part_in(table.stem)]
        own_root = own_folders[0] if len(own_folders) == 1 else root
        changes = {"image_root": spec.image_root or str(own_root), "split_column": "", "fold_column": ""}
        part = read_rows(table, spec.model_copy(update=changes), labelled=True)
        for entry in part.entries:
            file = part.path(entry).removeprefix(f"{root}/") if entry.file else ""
            listing.entries.append(entry._replace(name=file or entry.name, file=file, split=split))
        listing.notes += [note for note in part.notes if note not in listing.notes]
    listing.notes.append(f"The split is that of the tables {listed(table.name for table in tables)}.")
    return listing


def _split_by_folders(listing: Listing) -> None:
    """For a table that has no split, and whose images lie in the folders of one."""
    level = split_depth([entry.file for entry in listing.entries if entry.file])
    if level is not None:
        listing.entries = _with_split_of_folder(listing.entries, level)
        listing.notes.append("The images' folders are taken as the split; to ignore them, pass --split-column=''")


def _with_split_of_folder(entries: list[Entry], level: int) -> list[Entry]:
    parts = [part_in(entry.file.split("/")[level]) if entry.file else "train" for entry in entries]
    return [entry._replace(split=split) for entry, split in zip(entries, resolve_evaluation(parts), strict=True)]
