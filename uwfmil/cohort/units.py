"""Settles whose example each image belongs to: which patient, eye and visit. joining.py then makes the examples."""

from collections.abc import Hashable, Sequence
from pathlib import Path

from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.example import Example
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import TABLE_SUFFIXES, column_key, read_table
from uwfmil.cohort.visits import ONE_VISIT, PATHS, is_named_as_visit, signs_of_visits, visits_in_column
from uwfmil.core.errors import InputError
from uwfmil.targets.labels import plain_flag
from uwfmil.targets.wording import is_missing

PATIENT_LABELS = ("patient label", "patient grade")  # columns that give a patient's own label


def patient_label_column(spec: Dataset) -> str | None:
    """The column of patients' own labels, where the user has named no labels and the table has one."""
    source = Path(spec.source or "").absolute()
    is_table = source.is_file() and source.suffix.lower() in TABLE_SUFFIXES
    if spec.unit != "patient" or spec.label_column or spec.targets or spec.preset or not is_table:
        return None
    table = read_table(source, {spec.image_column or "image": "--image-column"}, spec.sheet)
    graders = set(map(column_key, spec.grader_columns))
    for name in filter(table.has, PATIENT_LABELS):
        if name in graders:
            continue
        cells = table.column(name)
        if all(cells):
            return table.title(name)
        if any(cells):
            raise InputError(
                f"{table.where(cells.index(''))}: {table.title(name)} is empty, though other rows have one; fill it "
                "in, or give every patient the worse eye's label with --label-column label"
            )
    return None


def settle_units(listing: Listing, spec: Dataset) -> Dataset:
    """Refuses a listing whose images cannot be told apart by unit. The settings come back with the visit column."""
    if spec.unit == "image":
        return spec
    _require_patients(listing, spec.unit)
    _require_eyes(listing, spec.unit)
    if spec.visit_column is not None:
        return spec

    patients = [entry.patient.casefold() for entry in listing.entries]
    column = next(filter(is_named_as_visit, signs_of_visits(listing.entries, patients)), None)
    if column is None:
        _refuse_signs_of_visits(listing, [owner_of(entry, spec.unit) for entry in listing.entries], spec.unit)
        if any(entry.visit is None for entry in listing.entries):
            listing.notes.append(
                f"Nothing tells visits apart, so all the images of each {spec.unit} are joined. "
                "If some are of later visits, name a column of those with --visit-column."
            )
        return spec

    visits = visits_in_column(listing, column)
    _refuse_signs_of_visits(listing, list(zip(patients, visits, strict=True)), "patient", column)
    listing.entries = [entry._replace(visit=visit) for entry, visit in zip(listing.entries, visits, strict=True)]
    listing.notes.append(f"The column {column} is taken as the visit; to join a patient's visits, pass {ONE_VISIT}")
    return spec.model_copy(update={"visit_column": column})


def owner_of(image: Entry | Example, unit: str) -> tuple[str, str]:
    """Its patient, and its eye where that is the unit."""
    return image.patient.casefold(), image.eye if unit == "eye" else ""


def _require_patients(listing: Listing, unit: str) -> None:
    unknown = next((entry for entry in listing.entries if not entry.patient), None)
    if unknown is None:
        return
    columns = "image, patient and eye" if unit == "eye" else "image and patient"
    remedy = f"give a table with the columns {columns}"
    if unknown.row:
        remedy = "add a column patient, or name one with --patient-column"
    raise InputError(
        f"{listing.source}: each {unit}'s images make one example, but nothing says whose each image is; "
        f"{remedy}, or find the patient in each path with --patient-pattern, as in '^([^/]+)/'"
    )


def _require_eyes(listing: Listing, unit: str) -> None:
    """A patient needs no eyes. But among known eyes, a mistyped one would escape the check that its labels agree."""
    unknown = [entry for entry in listing.entries if not entry.eye]
    if unit == "patient":
        if len(unknown) == len(listing.entries):
            return
        unknown = [entry for entry in unknown if _names_an_eye(entry.covariates.get("eye", ""))]
    if not unknown:
        return
    first = unknown[0]
    if any(entry.covariates.get("eye") for entry in listing.entries):
        cell = first.covariates.get("eye")
        fault = f"{cell} is not an eye" if cell else "the eye is empty"
        remedy = "write L or R" if unit == "eye" else "write L or R, or leave it blank"
    else:
        fault = "nothing says which eye this image is of"
        remedy = "give a table with a column eye, of L and R, or name that column with --eye-column"
    count = f"{len(unknown):,} of {len(listing.entries):,} images have no known eye"
    raise InputError(f"{listing.where(first)}: {fault} ({count}); {remedy}.")


def _names_an_eye(cell: str) -> bool:
    return bool(cell) and not is_missing(cell)


def _refuse_signs_of_visits(listing: Listing, owners: Sequence[Hashable], unit: str, visit_column: str = "") -> None:
    """`owners` are the examples as they would be. Nothing that tells of time may differ within one."""
    signs = signs_of_visits(listing.entries, owners)
    if any(is_named_as_visit(title) and cell for title, cell in listing.entries[0].times.items()):
        signs.pop(PATHS, None)  # the v1 and v2 in a name are then more likely views
    if not signs:
        return
    title, cells = next(iter(signs.items()))
    first_cell: dict[Hashable, str] = {}
    rows = zip(listing.entries, owners, cells, strict=True)
    differing = next(entry for entry, owner, cell in rows if first_cell.setdefault(owner, cell) != cell)
    if title == PATHS:
        fault = f"the paths of one {unit}'s images seem to name different visits"
        remedy = "give a table with a column visit"
    else:
        fault = f"{title} differs among one {unit}'s images, so they may be of different visits"
        remedy = f"keep those apart with {plain_flag('visit-column', title)}"
    if visit_column:
        remedy += f" or, to go by {visit_column} alone, pass {plain_flag('visit-column', visit_column)}"
    raise InputError(f"{listing.where(differing)}: {fault}; {remedy} or, to join them all, pass {ONE_VISIT}")


def identifying_columns(spec: Dataset) -> list[str]:
    """The columns that say whose example a row of predictions is. An image's name is enough for itself."""
    if spec.unit == "image":
        return []
    columns = ["patient"]
    if spec.unit == "eye":
        columns.append("eye")
    if spec.visit_column:
        columns.append("visit")
    return columns


def identifying_cells(example: Example, spec: Dataset) -> dict[str, str]:
    eye = example.covariates.get("eye") or example.eye  # as the table spells it, where it does
    cells = {"patient": example.patient, "eye": eye, "visit": example.visit or ""}
    return {column: cells[column] for column in identifying_columns(spec)}
