"""Other readers' labels, which are scored against the reference beside a model. Nothing trains on them."""

from collections.abc import Mapping

from uwfmil.cohort.entries import Listing
from uwfmil.cohort.outcomes import TargetLabels, flag_writer, targets_of
from uwfmil.cohort.settings import Dataset, TargetSettings
from uwfmil.cohort.tables import column_key
from uwfmil.core.errors import InputError, listed
from uwfmil.core.messages import counted
from uwfmil.targets.base import Label
from uwfmil.targets.labels import FlagWriter
from uwfmil.targets.wording import is_missing

Readings = dict[str, dict[str, Label]]  # by a grader's column: the label of each image that they read, by its name


def read_graders(
    listing: Listing, spec: Dataset, dataset: str, references: Mapping[str, TargetLabels]
) -> tuple[dict[str, Readings], list[str]]:
    """The readings of each target that has a grader, and notes on what was not read. A lone target has no name."""
    targets = targets_of(listing, spec)
    if spec.graders and len(targets) > 1:
        example = flag_writer(dataset, next(iter(targets)))("graders", spec.graders)
        raise InputError(
            f"A grader reads one target, and this data has {listed(targets)}; in place of --grader, pass {example}"
        )

    found: dict[str, Readings] = {}
    notes = []
    for name, settings in targets.items():
        shown_name = name if len(targets) > 1 else ""
        reference = references[name]
        labelled = {
            entry.name for entry, label in zip(listing.entries, reference.labels, strict=True) if label is not None
        }
        for column in {column_key(column): column for column in settings.graders}.values():
            _require_a_grader(listing, spec, settings, reference, column)
            labels = _read_column(listing, settings, reference, column, flag_writer(dataset, shown_name))
            found.setdefault(shown_name, {})[column] = labels
            if len(labels) < len(labelled):
                notes.append(
                    f"The grader {column} read {len(labels):,} of {counted(len(labelled), 'image')}, "
                    "and is compared with a model on those that are tested."
                )
    return found, notes


def _require_a_grader(
    listing: Listing, spec: Dataset, settings: TargetSettings, reference: TargetLabels, column: str
) -> None:
    if column not in listing.entries[0].readings:
        raise InputError(f"{spec.source} is not read as a table with columns; give its table, or leave --grader out.")
    if reference.target.needs_time:
        raise InputError("A grader gives a label, and not a time to an event; leave --grader out.")
    roles = dict.fromkeys(
        settings.columns or [spec.label_column or "label"], "reference that a grader is scored against"
    )
    roles[spec.image_column or "image"] = "image"
    roles[spec.patient_column or "patient"] = "patient"
    roles[spec.eye_column or "eye"] = "eye"
    roles[spec.split_column or spec.fold_column or "split"] = "split"
    for name, role in roles.items():
        if column_key(name) == column_key(column):
            raise InputError(f"The column {column} is the {role}; give --grader the column of another reader's labels.")


def _read_column(
    listing: Listing, settings: TargetSettings, reference: TargetLabels, column: str, flag: FlagWriter
) -> dict[str, Label]:
    """A blank is not read, even where `map` gives the reference's blanks a meaning. Nor is a label that is dropped."""
    target = reference.target
    written = [entry.readings[column] for entry in listing.entries]
    texts = settings.relabelled(written)
    label_of = {text: target.parse(text) for text in set(texts) if text}

    labels: dict[str, Label] = {}
    for entry, cell, text, truth in zip(listing.entries, written, texts, reference.labels, strict=True):
        if truth is None or not cell or not text:
            continue
        label = label_of[text]
        if label is None and is_missing(text):
            continue
        if label is None:
            raise InputError(
                f"{listing.where(entry)}: the grader {column} has {cell}, which is not {target.expected()}; "
                f"correct it, use --map, or count it as not read with a blank or {flag('drop', [cell])}"
            )
        if labels.setdefault(entry.name, label) != label:
            raise InputError(
                f"{listing.where(entry)}: the grader {column} has another label for {entry.name} in an earlier row; "
                "give each reading a column of its own."
            )
    if not labels:
        raise InputError(f"{listing.source}: the grader {column} has read no labelled image; check the column's name.")
    return labels
