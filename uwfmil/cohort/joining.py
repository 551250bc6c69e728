"""Joins the images of one eye, or of one patient, at one visit, into one example with one label."""

from collections.abc import Hashable, Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from uwfmil.cohort.entries import Listing
from uwfmil.cohort.example import Example
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.units import owner_of
from uwfmil.core.errors import InputError, listed
from uwfmil.core.iterables import grouped
from uwfmil.core.messages import counted
from uwfmil.targets.base import Label, Target
from uwfmil.targets.labels import identity
from uwfmil.targets.wording import words_of

MIXED = "(mixed)"  # a covariate that differs among an example's images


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


def is_patients_own(column: str) -> bool:
    """Whether a column's name says that its labels are of the whole patient."""
    return "patient" in words_of(column)


def group_images(images: Sequence[Example], spec: Dataset) -> list[list[Example]]:
    """From examples of one image each, those that make each example of the unit. Both keep their order."""

    def key(image: Example) -> Hashable:
        # A patient who is in two given splits stays in both, for the audit to find.
        return owner_of(image, spec.unit), image.visit if spec.visit_column else "", image.split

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
