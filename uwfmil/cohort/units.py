"""Joins the images of one eye, or of one patient, at one visit, into one example."""

from collections.abc import Hashable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from uwfmil.cohort.entries import Entry, Listing
from uwfmil.cohort.example import Example
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import TABLE_SUFFIXES, column_key, read_table
from uwfmil.cohort.visits import ONE_VISIT, PATHS, is_named_as_visit, signs_of_visits, visits_in_column
from uwfmil.core.errors import InputError, listed
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import counted
from uwfmil.targets.base import Label, Target
from uwfmil.targets.labels import identity, plain_flag
from uwfmil.targets.wording import is_missing, words_of

MIXED = "(mixed)"  # a covariate that differs among an example's images
PATIENT_LABELS = ("patient label", "patient grade")  # columns that give a patient's own label


class Clash(Enum):
    """The ways in which an example's labels can disagree."""

    WITHIN_EYE = "the {labels} of one eye's images disagree"
    OWN_LABEL = "the {labels} of one patient's images disagree, in a column of the patient's own"
    BETWEEN_EYES = "one patient's {labels} differ, and no label of this kind is worse than another"


class JoinedLabel(NamedTuple):
    """The label of an example of several images, under one target."""

    label: Label | None
    clash: Sequence[Example] = ()  # images whose labels should agree, and do not
    kind: Clash = Clash.WITHIN_EYE
    noun: str = "labels"  # what a message calls them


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


def is_patients_own(column: str) -> bool:
    """Whether a column's name says that its labels are of the whole patient."""
    return "patient" in words_of(column)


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
        _refuse_signs_of_visits(listing, [_owner(entry, spec.unit) for entry in listing.entries], spec.unit)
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


def _owner(image: Entry | Example, unit: str) -> tuple[str, str]:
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


def group_images(images: Sequence[Example], spec: Dataset) -> list[list[Example]]:
    """From examples of one image each, those that make each example of the unit. Both keep their order."""

    def key(image: Example) -> Hashable:
        # A patient who is in two given splits stays in both, for the audit to find.
        return _owner(image, spec.unit), image.visit if spec.visit_column else "", image.split

    return list(grouped((key(image), image) for image in images).values())


def joined_example(members: Sequence[Example], label: Label | None, unit: str) -> Example:
    """One example from those of its images. A file that is listed twice is in it once."""
    members = list({member.images[0].path or member.name: member for member in members}.values())
    first = members[0]
    each_image = [member.covariates for member in members]
    covariates = {}
    for column in first.covariates:
        if column != "eye":
            covariates[column] = _shared_cell([cells.get(column, "") for cells in each_image])
        elif unit == "eye":
            covariates[column] = first.covariates[column]
    differ = any(cells.get(name) != cell for cells in each_image for name, cell in covariates.items() if name != "eye")
    return first._replace(
        images=tuple(member.images[0] for member in members),
        label=label,
        covariates=covariates,
        image_covariates=tuple(each_image) if differ else (),
        eye=first.eye if unit == "eye" else "",
        visit=first.visit if all(member.visit == first.visit for member in members) else None,
    )


def _shared_cell(cells: list[str]) -> str:
    filled = [cell for cell in cells if cell]
    if len(set(map(identity, filled))) > 1:
        return MIXED
    return next(iter(filled), "")


def joined_label(
    members: Sequence[Example], labels: Sequence[Label | None], target: Target, column: str = ""
) -> JoinedLabel:
    """An eye's images must agree, and a patient has the worse eye's label. After a clash it is the worst, if any is.

    `column` is where the labels are from. One that is named for the patient must agree in both eyes too.
    """
    known = [(member, label) for member, label in zip(members, labels, strict=True) if label is not None]
    by_eye = grouped((member.eye, (member, label)) for member, label in known)
    if not known or by_eye.keys() != {member.eye for member in members}:  # the eye with no label may be the worse
        return JoinedLabel(None)
    first_label = known[0][1]
    if all(label == first_label for _, label in known):
        return JoinedLabel(first_label)

    worst = target.worst([label for _, label in known])
    noun = "times or events" if target.needs_time else "labels"
    if is_patients_own(column):
        return JoinedLabel(worst, [member for member, _ in known], Clash.OWN_LABEL, noun)
    for eye, of_eye in by_eye.items():
        if eye and any(label != of_eye[0][1] for _, label in of_eye):
            return JoinedLabel(worst, [member for member, _ in of_eye], Clash.WITHIN_EYE, noun)
    if worst is None:
        return JoinedLabel(None, [member for member, _ in known], Clash.BETWEEN_EYES, noun)
    return JoinedLabel(worst)


def clash_text(listing: Listing, clashes: Sequence[JoinedLabel], unit: str) -> str:
    """What is wrong, and where it is first found. It names rows, and no patient."""
    first = clashes[0]
    rows = sorted({member.row for member in first.clash})
    place = f"{listing.source}, rows {listed(rows, 8)}"
    if not rows[0]:
        place = f"{listing.source}, {listed([member.name for member in first.clash], 4)}"
    return f"{place}: {first.kind.value.format(labels=first.noun)} ({counted(len(clashes), unit)} in all)"


def _clash_remedy(clash: JoinedLabel, spec: Dataset) -> str:
    remedies = ["correct them"]
    if clash.kind is Clash.BETWEEN_EYES:
        remedies = ["predict each eye (--unit eye)", "name a column of the patient's own label (--label-column)"]
    if not spec.visit_column:
        remedies.append("name their visits if they are of several (--visit-column)")
    outcome = "leave those out" if clash.label is None else "take the worst label"
    return f"{', or '.join(remedies)}, or {outcome} with --allow conflicts"


def joined_examples(
    listing: Listing, images: Sequence[Example], spec: Dataset, targets: Mapping[str, Target]
) -> list[Example]:
    """For training. With several `targets`, a label is a dict by their names. An example may be left with none."""
    groups = group_images(images, spec)
    labels: list[dict[str, Label | None]] = [{} for _ in groups]
    for name, target in targets.items():
        column = name if spec.targets else spec.label_column or ""
        joined = []
        for members in groups:
            own = [member.label[name] if len(targets) > 1 else member.label for member in members]
            joined.append(joined_label(members, own, target, column))
        _check_clashes(listing, [each for each in joined if each.clash], spec, name if len(targets) > 1 else "")
        for by_target, each in zip(labels, joined, strict=True):
            by_target[name] = each.label

    examples = []
    for members, by_target in zip(groups, labels, strict=True):
        label: Label | None = by_target
        if len(targets) == 1:
            (label,) = by_target.values()
        elif all(each is None for each in by_target.values()):
            label = None
        examples.append(joined_example(members, label, spec.unit))
    return examples


def joined_readings(
    listing: Listing,
    images: Sequence[Example],
    spec: Dataset,
    grader: str,
    by_image: Mapping[str, Label],
    target: Target,
) -> dict[str, Label]:
    """A grader's labels by each example's name, joined as the reference's are. Where they disagree, the worst."""
    readings = {}
    partly_read = 0
    for members in group_images(images, spec):
        labels = [by_image.get(member.name) for member in members]
        joined = joined_label(members, labels, target)
        if joined.label is not None:
            readings[joined_example(members, joined.label, spec.unit).name] = joined.label
        elif joined.clash:  # to pass over the examples that they were unsure of would flatter the grader
            fault = clash_text(listing, [joined], spec.unit).rpartition(" (")[0]
            raise InputError(f"{fault}, in the grader's column {grader}; give each {spec.unit} one label there.")
        elif any(label is not None for label in labels):
            partly_read += 1
    if partly_read:
        listing.notes.append(
            f"The grader {grader} read only one eye of {counted(partly_read, 'patient')}, who count as not read."
        )
    return readings


def _check_clashes(listing: Listing, clashes: list[JoinedLabel], spec: Dataset, target_name: str) -> None:
    if not clashes:
        return
    text = clash_text(listing, clashes, spec.unit)
    if target_name:
        text += f", for {target_name}"
    if "conflicts" not in spec.allow:
        raise InputError(f"{text}; {_clash_remedy(clashes[0], spec)}")
    outcome = "they are left out" if clashes[0].label is None else "each has its worst label"
    listing.notes.append(f"{text}; this was allowed, and {outcome}.")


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
