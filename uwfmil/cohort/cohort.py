"""A labelled data set: what its table or folders say, before any pixel is read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from uwfmil.cohort import presets
from uwfmil.cohort.folders import list_images, without_suffix
from uwfmil.cohort.listing import Entry, Listing, read_listing
from uwfmil.cohort.settings import Dataset
from uwfmil.core.errors import InputError, listed
from uwfmil.core.files import Json
from uwfmil.imaging.reasons import NO_FILE, Reason, Why
from uwfmil.targets.base import Target
from uwfmil.targets.labels import Cells, identity, spelling
from uwfmil.targets.registry import TARGETS, target_of


class Sample(NamedTuple):
    name: str
    path: str
    order: str  # what splits are drawn from: the same however the table spells the path, wherever the data is
    row: int
    label: int
    patient: str
    split: str
    columns: dict[str, str]


@dataclass(frozen=True)
class Cohort:
    spec: Dataset
    classes: list[str]
    task: str
    samples: list[Sample]
    left_out: list[tuple[str, str]] = field(default_factory=list)  # image and reason
    notes: list[str] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)

    @property
    def target(self) -> Target:
        return TARGETS[self.task](self.classes)

    def labels(self, rows: Iterable[int] | None = None) -> list[int]:
        return [self.samples[row].label for row in (range(len(self.samples)) if rows is None else rows)]

    def describe(self, rows: Sequence[int] | None = None) -> str:
        labels = self.labels(rows)
        return f"{len(labels):,} images, {self.target.describe(labels)}"

    def to_json(self) -> Json:
        # Files that are not in the table must not make a study look changed.
        return {**vars(self), "spec": self.spec.model_dump(), "unlisted": []}

    @classmethod
    def from_json(cls, content: Json) -> "Cohort":
        samples = [Sample(*values) for values in content["samples"]]
        return cls(**{**content, "spec": Dataset(**content["spec"]), "samples": samples})


def read_any_listing(spec: Dataset, *, labelled: bool) -> Listing:
    return presets.read_preset(spec) if spec.preset else read_listing(spec, labelled=labelled)


def read_cohort(spec: Dataset, *, strict: bool = True) -> Cohort:
    """Unless `strict`, some rows may have no file."""
    spec = presets.with_defaults(spec)
    listing = read_any_listing(spec, labelled=True)
    entries, left_out = _relabelled(listing, spec)
    target = target_of(Cells([entry.label for entry in entries], spec.classes or [], spec.source or ""), spec.task)
    numbers = parsed_labels(listing, entries, target)
    missing = [entry for entry in entries if not entry.file]
    if missing and ((strict and "missing" not in spec.allow) or len(missing) == len(entries)):
        raise InputError(
            f"{listing.where(missing[0])}: there is no image {missing[0].name} under {listing.root} "
            f"({len(missing):,} of {len(entries):,} rows have no file); "
            "mend the rows, give --image-root, or leave them out with --allow missing."
        )
    left_out += [(entry.name, str(NO_FILE)) for entry in missing]
    samples = []
    seen: set[tuple[object, ...]] = set()
    for entry, number in sorted(zip(entries, numbers, strict=True), key=lambda pair: (pair[0].file, pair[1])):
        if (said := (entry.file, number, entry.patient, entry.split)) in seen and entry.file:
            left_out.append((entry.name, str(Reason(Why.REPEATED, "an earlier row says the same"))))
        elif entry.file:
            seen.add(said)
            samples.append(_sample(listing, entry, number))
    unlisted = [] if spec.preset else _files_without_rows(listing, bool(spec.image_root))
    return Cohort(spec, target.classes, target.task, samples, left_out, listing.notes, unlisted)


def _files_without_rows(listing: Listing, whole_root: bool) -> list[str]:
    """Images that the table does not name, under the image root or else in the folders that it draws from."""
    named = {
        entry.file for entry in listing.entries if entry.file and entry.row and not entry.file.startswith(("/", ".."))
    }
    if whole_root:
        return [file for file in list_images(listing.root) if file not in named] if named else []
    tops = sorted({file[: file.find("/") + 1] for file in named})
    return [
        top + file
        for top in tops
        for file in list_images(listing.root / top, deep=bool(top))
        if top + file not in named
    ]


def _sample(listing: Listing, entry: Entry, label: int) -> Sample:
    order = without_suffix(entry.file)
    return Sample(entry.name, listing.path(entry), order, entry.row, label, entry.patient, entry.split, entry.columns)


def _relabelled(listing: Listing, spec: Dataset) -> tuple[list[Entry], list[tuple[str, str]]]:
    kept, left_out = [], []
    for entry, label in zip(listing.entries, spec.relabelled([e.label for e in listing.entries]), strict=True):
        if label is None:
            left_out.append((entry.name, str(Reason(Why.DROPPED, f"label {spelling(entry.label) or 'empty'}"))))
        elif not label:
            raise InputError(f"{listing.where(entry)}: the label is empty; fill it in, or pass --drop ''.")
        else:
            kept.append(entry._replace(label=label))
    return kept, left_out


def parsed_labels(listing: Listing, entries: list[Entry], target: Target) -> list[int]:
    known = {text: label for text in {entry.label for entry in entries} if (label := target.parse(text)) is not None}
    if wrong := next((entry for entry in entries if entry.label not in known), None):
        raise InputError(
            f"{listing.where(wrong)}: the label {wrong.label} is not one of {listed(target.classes)}; "
            "correct it, or use --map or --drop."
        )
    return [known[entry.label] for entry in entries]


def crossed(spec: Dataset, train: Cohort, test: Cohort) -> Cohort:
    """Trains on one data set and tests on another. Where either has a given split, its sides are kept to."""
    if list(map(identity, train.classes)) != list(map(identity, test.classes)):
        raise InputError(
            f"{spec.train_on} has the classes {listed(train.classes)} and {spec.test_on} has "
            f"{listed(test.classes)}; make them the same with map and classes."
        )

    def moved(sample: Sample, source: str | None, split: str) -> Sample:
        # Two hospitals can both have a patient 1 and an image 1.jpg.
        patient = f"{source}/{sample.patient}" if sample.patient else ""
        return sample._replace(order=f"{source}/{sample.order}", patient=patient, split=split)

    samples = [moved(s, spec.train_on, s.split or "train") for s in train.samples if s.split != "test"]
    samples += [moved(s, spec.test_on, "test") for s in test.samples if s.split in ("", "test")]
    inherited = train.spec.model_dump(include={"validation", "split_seed", "group_repeats", "max_rejected", "allow"})
    spec = spec.model_copy(update={name: v for name, v in inherited.items() if name not in spec.model_fields_set})
    note = f"Trained on {spec.train_on} and tested on {spec.test_on}."
    return replace(
        train, spec=spec, samples=samples, left_out=train.left_out + test.left_out, unlisted=[], notes=[note]
    )
