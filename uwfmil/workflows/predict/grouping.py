"""Groups new images as a model's training images were grouped: by image, by eye or by patient."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from uwfmil.cohort.entries import Listing
from uwfmil.cohort.example import Example
from uwfmil.cohort.joining import clash_text, group_images, joined_example, joined_label
from uwfmil.cohort.settings import Dataset
from uwfmil.cohort.tables import TABLE_SUFFIXES, read_table
from uwfmil.cohort.units import settle_units
from uwfmil.core.errors import InputError
from uwfmil.mil.saved.label_source import GROUPING_COLUMNS, LabelSource
from uwfmil.targets.base import Target


def as_trained(source: Path, spec: Dataset, trained_on: LabelSource) -> Dataset:
    """The user's settings with the model's unit, and with those of its columns that the table has."""
    changes: dict[str, str] = {"unit": trained_on.unit}
    own_columns = {name: getattr(trained_on, name) for name in GROUPING_COLUMNS if getattr(spec, name) is None}
    if own_columns.get("visit_column") == "":  # it was trained on all of a patient's visits together
        changes["visit_column"] = ""
    if any(own_columns.values()) and source.is_file() and source.suffix.lower() in TABLE_SUFFIXES:
        table = read_table(source, {spec.image_column or "image": "--image-column"}, spec.sheet)
        changes |= {name: column for name, column in own_columns.items() if column and table.has(column)}
    return spec.model_copy(update=changes)


def with_units(listing: Listing, spec: Dataset) -> Listing:
    """The listing, with the settings that group it. One image alone needs nothing to be known of it."""
    if len(listing.entries) > 1:
        try:
            spec = settle_units(listing, spec)
        except InputError as error:
            raise InputError(f"This model makes one prediction for each {spec.unit}. {error}") from None
    return replace(listing, spec=spec)


def grouped_examples(listing: Listing, images: Sequence[Example], target: Target, label_column: str) -> list[Example]:
    """Labels that disagree do not stop a prediction. That example is not scored, and the listing gets a note."""
    unit = listing.spec.unit
    examples = []
    clashes = []
    for members in group_images(images, listing.spec):
        # In the order of their files, as in training, so that the order of the rows changes no digit.
        members = sorted(members, key=lambda member: member.order)
        joined = joined_label(members, [member.label for member in members], target, label_column)
        if joined.clash:
            clashes.append(joined)
        examples.append(joined_example(members, None if joined.clash else joined.label, unit))
    if clashes:
        listing.notes.append(f"Warning: {clash_text(listing, clashes, unit)}; those are predicted, and not scored.")
    return examples
